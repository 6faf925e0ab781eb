//! Finding the one function that a user means by a name, who seldom types its class, its file or its parameters.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use super::{Frame, Frames, Origin, Place, Profile};

/// How many other functions a message lists.
const LISTED: usize = 8;

/// What follows a function's own name: its file, parameters or type arguments, or a suffix such as `_[k]`.
static DETAILS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r" \(.*\)$|\b\([^*].*$|\b<.*>|\b\[.*\]|_\[\w\]$").expect("the pattern is valid"));

/// How well a name fits what was typed, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Whole,
    /// But for its file, parameters or suffix: `total` for `total (cart.js)`.
    Start,
    /// But for its class or module too: `total` for `Cart.total (cart.py)`.
    Member,
    /// In its last words alone: `Cart.total()` for `Shop::Cart#total (cart.rb)`.
    Words,
}

/// The words of a name without its details: `main`, `Pool` and `Get` for `main.(*Pool).Get[int]`.
fn words(name: &str) -> Vec<String> {
    let bare = DETAILS.replace_all(name, "");
    let words = bare.split(['.', ':', '#', '\\', '/', '(', ')', '*']).filter(|word| !word.is_empty());
    words.map(String::from).collect()
}

fn fit(name: &str, typed: &str, typed_words: &[String]) -> Option<Fit> {
    let fit_at = |(at, _): (usize, &str)| {
        let (before, after) = (&name[..at], &name[at + typed.len()..]);
        let ends = ["(", " (", "<", "[", " [", "_["].iter().any(|ending| after.starts_with(ending));
        match (before, after) {
            ("", "") => Some(Fit::Whole),
            _ if !after.is_empty() && !ends => None,
            ("", _) => Some(Fit::Start),
            // Ruby names a block after its method: `block in Cart#total`.
            _ => (before.ends_with(['.', ':', '#', '\\', '/', ' ']) && !before.contains(" in ")).then_some(Fit::Member),
        }
    };
    // A file that was typed must not be passed over.
    let has_words = || {
        let file = typed.rsplit_once(" (").map_or("", |(_, file)| file);
        typed_words.last().is_some_and(|last| name.contains(last))
            && name.ends_with(file)
            && words(name).ends_with(typed_words)
    };
    name.match_indices(typed).filter_map(fit_at).min().or_else(|| has_words().then_some(Fit::Words))
}

fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = if names.len() > LISTED { ", and more" } else { "" };
    Vec::from_iter(names.take(LISTED).map(|name| format!("`{name}`"))).join(", ") + more
}

/// What the stacks say of one name.
#[derive(Default)]
struct Known {
    samples: u64,
    /// Some program has it outside a runtime.
    is_own: bool,
    /// `--frames app` hides it wherever its stack has frames of the language.
    is_hidden: bool,
    /// It was typed with one of its lines.
    has_line: bool,
}

/// The end of the message for a name that fits none.
fn hint(names: &BTreeMap<String, Known>, typed: &str) -> String {
    let word = words(&typed.to_lowercase()).pop().unwrap_or_else(|| typed.into());
    let mut alike = Vec::from_iter(names.iter().filter(|(name, _)| name.to_lowercase().contains(&word)));
    alike.sort_by_key(|(_, known)| Reverse(known.samples));
    match names.keys().min_by_key(|name| strsim::levenshtein(name, typed)) {
        _ if !alike.is_empty() => format!("; try {}", listed(alike.iter().map(|(name, _)| name.as_str()))),
        Some(nearest) => format!("; the nearest is `{nearest}`"),
        None => String::new(),
    }
}

impl Profile {
    fn known_names(&self, typed: &str, frames: Frames) -> BTreeMap<String, Known> {
        let mut samples = vec![0u64; self.frames.len()];
        for (stack, sums) in &self.stacks {
            // A row of memory, or of an imported file, may have no samples.
            stack.frames.iter().for_each(|id| super::add(&mut samples[id.0 as usize], sums.samples.max(1)));
        }
        let is_shown = |frame: &Frame| frames != Frames::Native || !matches!(frame.place, Place::Managed(_));
        let mut names = BTreeMap::new();
        for (frame, samples) in
            self.all_frames().zip(samples).filter(|&(frame, samples)| samples > 0 && is_shown(frame))
        {
            for (depth, (name, origin)) in frame.names().zip(frame.origins()).enumerate() {
                let known = names.entry(name.into_owned()).or_insert(Known { is_hidden: true, ..Known::default() });
                super::add(&mut known.samples, samples);
                known.is_own |= origin != Origin::Runtime;
                known.is_hidden &= frame.is_runtime;
                let symbol = frame.symbols.get(depth).filter(|it| it.line.is_some() && typed.ends_with(')'));
                known.has_line |= symbol.is_some_and(|it| it.name_with_line(&frame.place) == typed);
            }
        }
        names
    }

    /// The whole name of the function that `typed` means, and the `frames` to show it with: all, if it is a runtime's own.
    /// If it could mean others less well, a note lists them.
    pub fn find_function(&mut self, typed: &str, frames: Frames) -> Result<(String, Frames)> {
        let (names, lower) = (self.known_names(typed, frames), typed.to_lowercase());
        let (typed_words, lower_words) = (words(typed), words(&lower));
        let ranked = names.iter().filter_map(|(name, known)| {
            let same_case = if known.has_line { Some(Fit::Whole) } else { fit(name, typed, &typed_words) };
            let fit = same_case.or_else(|| fit(&name.to_lowercase(), &lower, &lower_words))?;
            // An interpreter has a `main` too, but whoever types that means their own.
            Some(((!known.is_own, same_case.is_none(), fit), Reverse(known.samples), name.as_str()))
        });
        let mut ranked = Vec::from_iter(ranked);
        ranked.sort_unstable();
        let Some(&(best, _, found)) = ranked.first() else {
            bail!("no stack has a function `{typed}`{}", hint(&names, typed));
        };
        let equals = ranked.partition_point(|&(rank, ..)| rank == best);
        if equals > 1 {
            bail!("`{typed}` could mean {}; give more of its name", listed(ranked[..equals].iter().map(|it| it.2)));
        }
        if ranked.len() > 1 {
            self.note(format!("`{typed}` could also mean {}", listed(ranked[1..].iter().map(|it| it.2))));
        }
        Ok((found.into(), if frames == Frames::App && names[found].is_hidden { Frames::All } else { frames }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(typed: &str) -> Result<String> {
        let mut profile = Profile::with_events(&["cycles"]);
        for stack in [
            "main;main (app.py);Cart.total (shop/cart.py);subtotal;read;vfs_read_[k]",
            "Cart#tax (cart.rb);block in Cart#tax (cart.rb)",
            "shop::Order::add(int);shop::List<int>::add(int);main.(*Pool).Get;main.Sum[go.shape.int];work",
            "java/util/HashMap.get_[j];<module> (shop/run.py);<module> (bisect.py);__memcpy_avx;memcpy@plt;eval",
        ] {
            profile.add_row("/", stack, 1, &[1]);
        }
        profile.change_frames(|frame| frame.is_runtime = frame.is_marker("main") || frame.is_marker("eval"));
        let (name, frames) = profile.find_function(typed, Frames::App)?;
        assert_eq!(frames == Frames::All, name == "eval");
        Ok(name)
    }

    #[test]
    fn a_name_needs_only_what_tells_it_from_others() {
        for (typed, name) in [
            ("Cart.total (shop/cart.py)", "Cart.total (shop/cart.py)"),
            ("total", "Cart.total (shop/cart.py)"),
            ("CART.TOTAL", "Cart.total (shop/cart.py)"),
            ("main", "main (app.py)"),
            ("read", "read"),
            ("vfs_read", "vfs_read_[k]"),
            ("Cart#tax", "Cart#tax (cart.rb)"),
            ("Order::add", "shop::Order::add(int)"),
            ("Get", "main.(*Pool).Get"),
            ("Pool.Get", "main.(*Pool).Get"),
            ("Sum", "main.Sum[go.shape.int]"),
            ("tax", "Cart#tax (cart.rb)"),
            ("Cart.tax()", "Cart#tax (cart.rb)"),
            ("work(int)", "work"),
            ("HashMap.get", "java/util/HashMap.get_[j]"),
            ("<module> (run.py)", "<module> (shop/run.py)"),
            ("eval", "eval"),
        ] {
            assert_eq!(found(typed).unwrap(), name);
        }
        assert!(found("add").unwrap_err().to_string().contains("could mean `shop::List<int>::add(int)`, `shop::Order"));
        assert!(found("subtotel").unwrap_err().to_string().ends_with("the nearest is `subtotal`"));
        assert!(found("memcpy").unwrap_err().to_string().ends_with("try `__memcpy_avx`, `memcpy@plt`"));
    }
}
