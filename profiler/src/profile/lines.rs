//! Inside a function: which of its source lines and instructions have a value.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::IndexMap;

use super::{Frame, Measure, Module, Place, Profile, Symbol, add};

/// Where in the source some code is, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceLine {
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

/// A value in the stacks that end at some place, and in all that pass it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub own: u64,
    pub total: u64,
    /// The part of the total that does not come back to the function. A recursive call has a large total, but is not what is slow.
    pub innermost: u64,
}

/// How one function's value is divided.
#[derive(Debug, Default)]
pub struct Positions {
    pub function: Cost,
    pub lines: BTreeMap<SourceLine, Cost>,
    /// By file, then by offset in it. An instruction's own cost includes that of functions which are inlined there.
    pub instructions: IndexMap<Arc<Module>, BTreeMap<u64, (Cost, SourceLine)>>,
    /// The processes that ran it, each with its cgroup.
    pub processes: BTreeSet<(Arc<str>, u32)>,
    /// Where its first frame lives.
    pub place: Option<Place>,
}

impl Cost {
    /// What lines and instructions are ranked by.
    pub fn rank(&self) -> (u64, u64) {
        (self.innermost, self.total)
    }

    /// Counts a stack that passes the place. With recursion it does so several times, and counts only the first.
    fn count(&mut self, value: u64, is_first: bool, is_leaf: bool) {
        add(&mut self.total, if is_first { value } else { 0 });
        add(&mut self.own, if is_leaf { value } else { 0 });
    }
}

impl SourceLine {
    fn of(symbol: Option<&Symbol>) -> Self {
        symbol.map_or_else(Self::default, |symbol| Self { file: symbol.file.clone(), line: symbol.line })
    }
}

impl Symbol {
    /// The last part of its file's path, and its line: `cart.c:12`.
    pub fn short_position(&self) -> Option<String> {
        Some(format!("{}:{}", self.file.as_ref()?.rsplit('/').next()?, self.line?))
    }

    /// Its name and, if that is known, its line: `total (cart.c:12)`.
    pub fn name_with_line(&self, place: &Place) -> String {
        // The names of Python, Ruby and JavaScript functions end in their file, and an anonymous one's in its first line.
        let has_file = matches!(place, Place::Managed(_)) && self.name.contains(" (");
        match (self.name.strip_suffix(')').filter(|_| has_file), self.line, self.short_position()) {
            (Some(open), Some(line), _) if open.rsplit_once(':').is_some_and(|(_, it)| it.parse::<u32>().is_ok()) => {
                format!("{open}, line {line})")
            }
            (Some(open), Some(line), _) => format!("{open}:{line})"),
            (None, _, Some(position)) => format!("{} ({position})", self.name),
            _ => self.name.to_string(),
        }
    }
}

impl Frame {
    /// Its [`names`](Self::names), and those with their lines too if `typed` has one, as text from a table of lines does.
    pub(super) fn names_for(&self, typed: &str) -> impl Iterator<Item = Cow<'_, str>> {
        let has_line =
            typed.split(')').any(|part| part.ends_with(|it: char| it.is_ascii_digit())) && typed.contains(':');
        let symbols = self.symbols.iter().filter(move |_| has_line);
        self.names().chain(symbols.map(|symbol| symbol.name_with_line(&self.place).into()))
    }
}

impl Profile {
    /// Makes each source line a function of its own.
    pub fn split_by_line(&mut self) {
        if self.all_frames().flat_map(|frame| &frame.symbols).all(|symbol| symbol.line.is_none()) {
            self.note("no frame has a source line; build with -g, or give the debug files with --debug-dir".into());
        }
        self.change_frames(|Frame { symbols, place, .. }| {
            for symbol in symbols {
                (symbol.name, symbol.line) = (symbol.name_with_line(place).into(), None);
            }
        });
    }

    /// Divides the `measure` of the function with exactly this name.
    pub fn positions(&self, function: &str, measure: Measure) -> Positions {
        let depths =
            |frame: &Frame| frame.names().enumerate().filter(|(_, it)| it == function).map(|it| it.0).collect();
        // For each frame, which of the functions that are inlined in each other there are this one.
        let depths: Vec<Vec<usize>> = self.all_frames().map(depths).collect();
        let mut positions = Positions::default();
        for (stack, sums) in self.stacks.iter().filter(|(_, sums)| measure.of(sums) > 0) {
            let (frames, value) = (self.without_state(stack), measure.of(sums));
            let (mut lines_passed, mut frames_passed) = (BTreeSet::new(), BTreeSet::new());
            let (mut last_line, mut last_instruction) = (None, None);
            for (index, &id) in frames.iter().enumerate() {
                let (frame, depths, is_last) = (self.frame(id), &depths[id.0 as usize], index + 1 == frames.len());
                for &depth in depths {
                    let is_leaf = is_last && depth + 1 >= frame.symbols.len();
                    let line = SourceLine::of(frame.symbols.get(depth));
                    (last_line, last_instruction) = (Some(line.clone()), None);
                    positions.function.count(value, lines_passed.is_empty(), is_leaf);
                    positions.lines.entry(line.clone()).or_default().count(value, lines_passed.insert(line), is_leaf);
                    positions.place.get_or_insert_with(|| frame.place.clone());
                }
                if let (Place::File { module, offset }, Some(&depth)) = (&frame.place, depths.last()) {
                    last_instruction = Some((module, offset));
                    let in_file = positions.instructions.entry(module.clone()).or_default();
                    let new = || (Cost::default(), SourceLine::of(frame.symbols.get(depth)));
                    in_file.entry(*offset).or_insert_with(new).0.count(value, frames_passed.insert(id), is_last);
                }
            }
            if let Some((module, offset)) = last_instruction {
                positions.instructions[module].entry(*offset).and_modify(|(cost, _)| add(&mut cost.innermost, value));
            }
            if let Some(line) = last_line {
                add(&mut positions.lines.entry(line).or_default().innermost, value);
                positions.processes.insert((stack.cgroup.clone(), stack.pid));
            }
        }
        positions
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::{Functions, Language, sum, testing};

    #[test]
    fn a_line_joins_each_kind_of_name() {
        let (native, managed) = (Place::Elsewhere, Place::Managed(Language::Node));
        for (place, name, shown) in [
            (&native, "total", "total (cart.x:12)"),
            (&native, "call(void (*)(int))", "call(void (*)(int)) (cart.x:12)"),
            (&managed, "com.shop.Cart.total", "com.shop.Cart.total (cart.x:12)"),
            (&managed, "total (shop/cart.js)", "total (shop/cart.js:12)"),
            (&managed, "<anonymous> (shop/cart.js:9)", "<anonymous> (shop/cart.js:9, line 12)"),
        ] {
            let symbol = Symbol::new(name.into(), Some("/shop/cart.x".into()), Some(12));
            assert_eq!(symbol.name_with_line(place), shown);
            assert_eq!(Symbol { line: None, ..symbol }.name_with_line(place), name);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn lines_divide_what_the_table_gives_a_function(profile in testing::arbitrary()) {
            let (functions, measure) = (Functions::of(&profile), Measure::Column(0));
            for (name, sums) in functions.names().zip(functions.sums()) {
                let Positions { function, lines, .. } = profile.positions(name, measure);
                prop_assert_eq!((function.own, function.total), (measure.of(&sums.own), measure.of(&sums.total)));
                prop_assert_eq!(sum(lines.values().map(|cost| cost.own)), function.own);
                prop_assert_eq!(sum(lines.values().map(|cost| cost.innermost)), function.total);
                prop_assert!(lines.values().all(|cost| cost.own <= cost.total && cost.total <= function.total));
            }
            let mut split = profile.clone();
            split.split_by_line();
            prop_assert_eq!(measure.total(&split), measure.total(&profile));
        }
    }
}
