//! The qualified names of the functions in a source file, for the versions whose code objects have only a bare name.
//!
//! The file is not parsed. Its statements are found by following brackets and strings, and their indentation tells which
//! `class` and `def` they are in.

use std::collections::HashMap;

/// Names nest at most this deep, and are cut at this length.
const MOST_NESTED: usize = 32;
const LONGEST_NAME: usize = 256;
const MOST_LINES: usize = 100_000;

/// What each line of a file is in.
#[derive(Default)]
pub struct Scopes {
    /// Each is what a qualified name begins with, such as `Cart.total.<locals>.`.
    prefixes: Vec<String>,
    /// By line, from the first: the prefix of the statement that it is part of.
    lines: Vec<u32>,
    /// By the first line of a definition or of its decorators: its name.
    definitions: HashMap<u32, String>,
}

/// Where a line begins: inside how many brackets, inside which string, and whether after a backslash.
#[derive(Default)]
struct Continuation {
    brackets: u32,
    quote: Option<&'static str>,
    is_joined: bool,
}

impl Continuation {
    fn is_open(&self) -> bool {
        self.brackets > 0 || self.quote.is_some() || self.is_joined
    }

    fn pass(&mut self, line: &str) {
        let mut rest = line.as_bytes();
        self.is_joined = false;
        while let Some(&byte) = rest.first() {
            let opening = || ["\"\"\"", "'''", "\"", "'"].into_iter().find(|quote| rest.starts_with(quote.as_bytes()));
            let mut len = 1;
            match (self.quote, byte) {
                (_, b'\\') => (len, self.is_joined) = (2, rest.len() == 1),
                (Some(quote), _) if rest.starts_with(quote.as_bytes()) => (len, self.quote) = (quote.len(), None),
                (None, b'#') => break,
                (None, b'"' | b'\'') => (len, self.quote) = (opening().map_or(1, str::len), opening()),
                (None, b'(' | b'[' | b'{') => self.brackets += 1,
                (None, b')' | b']' | b'}') => self.brackets = self.brackets.saturating_sub(1),
                _ => {}
            }
            rest = rest.get(len..).unwrap_or_default();
        }
    }
}

/// The name that a statement defines, and what follows that in the names inside it.
fn definition(statement: &str) -> Option<(&str, &str)> {
    let mut words = statement.split(|it: char| it.is_ascii() && it != '_' && !it.is_ascii_alphanumeric());
    let mut next = || words.find(|word| !word.is_empty() && *word != "async");
    let inside = match next().filter(|_| statement.starts_with(char::is_alphabetic))? {
        "def" => ".<locals>.",
        "class" => ".",
        _ => return None,
    };
    Some((next().filter(|name| name.len() <= LONGEST_NAME)?, inside))
}

impl Scopes {
    pub fn of(source: &str) -> Self {
        let mut scopes = Self { prefixes: vec![String::new()], ..Self::default() };
        // The definitions that are open, each with its indentation and its prefix.
        let (mut open, mut continuation) = (Vec::<(usize, u32)>::new(), Continuation::default());
        let (mut prefix, mut decorated) = (0, None);
        for (number, line) in (1..).zip(source.lines().take(MOST_LINES)) {
            let statement = line.trim_start();
            if !continuation.is_open() && !statement.is_empty() && !statement.starts_with('#') {
                let indentation = line.len() - statement.len();
                open.retain(|&(own, _)| own < indentation);
                prefix = open.last().map_or(0, |&(_, prefix)| prefix);
                let first = decorated.take().unwrap_or(number);
                if statement.starts_with('@') {
                    decorated = Some(first);
                } else if let Some((name, inside)) = definition(statement) {
                    let inner = format!("{}{name}{inside}", scopes.prefixes[prefix as usize]);
                    if open.len() >= MOST_NESTED || inner.len() > LONGEST_NAME {
                        break;
                    }
                    scopes.definitions.insert(first, name.into());
                    open.push((indentation, scopes.prefixes.len() as u32));
                    scopes.prefixes.push(inner);
                }
            }
            scopes.lines.push(prefix);
            continuation.pass(line);
        }
        scopes
    }

    /// What goes before `name` for the code that starts at `line`. A function gets it only if the file still defines it there.
    pub fn prefix(&self, name: &str, line: u32) -> Option<&str> {
        let is_there = name.starts_with('<') || self.definitions.get(&line).is_some_and(|defined| defined == name);
        let prefix = self.lines.get(line.checked_sub(1)? as usize).filter(|_| is_there && name != "<module>")?;
        Some(&self.prefixes[*prefix as usize])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SOURCE: &str = r#"class Cart(
    Base,
):
    """It isn't
class Other:
    """
# def commented():
    @cached(
  "(")
    @logged
    async def total(self, sign='\''):
        def größe(): return \
1
        return [item for item in self]

def total(): pass
"#;

    #[test]
    fn names_are_qualified_as_python_does() {
        for source in [SOURCE.into(), SOURCE.replace('\n', "\r\n"), SOURCE.replace("    ", "\t")] {
            let scopes = Scopes::of(&source);
            let inner = Some("Cart.total.<locals>.");
            assert_eq!([scopes.prefix("total", 8), scopes.prefix("total", 16)], [Some("Cart."), Some("")]);
            assert_eq!([scopes.prefix("größe", 12), scopes.prefix("<listcomp>", 14)], [inner, inner]);
            assert_eq!([scopes.prefix("tax", 8), scopes.prefix("total", 9), scopes.prefix("<lambda>", 99)], [None; 3]);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_gives_short_prefixes(source in "(def é|class b|[ @\n'\"(\\\\#)]){0,200}", line in 0..30u32) {
            prop_assert!(Scopes::of(&source).prefix("<lambda>", line).is_none_or(|prefix| prefix.len() <= LONGEST_NAME));
        }
    }
}
