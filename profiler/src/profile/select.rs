//! Choosing stacks by their functions, their process or their thread's name.

use std::borrow::Cow;

use anyhow::{Result, anyhow};
use regex::{Regex, RegexBuilder};

use super::{Frame, Measure, Place, Profile, Stack};
use crate::units::share;

/// How many values the note on what was kept names.
const NOTED_VALUES: usize = 3;

/// What a stack must be like to stay. The patterns are as the user typed them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub focus: Option<String>,
    pub ignore: Option<String>,
    pub pids: Vec<u32>,
    pub comm: Option<String>,
}

/// What `typed` means among `names`.
///
/// Text that is copied from a table often has brackets: as an expression, `[unknown]` would match most names. So it is plain
/// text if a name contains it, or if it looks like a marker. Letter case is ignored only if nothing matches otherwise.
fn pattern(flag: &str, typed: &str, names: &[Cow<'_, str>]) -> Result<Regex> {
    let is_plain = |text: &str| {
        let marker = text.trim_start_matches('_').strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        marker.is_some_and(|words| words.chars().all(|it| it.is_ascii_alphabetic() || it == ' '))
            || names.iter().any(|name| name.eq_ignore_ascii_case(text))
    };
    let alternative = |text| if is_plain(text) { regex::escape(text) } else { String::from(text) };
    let expression = match names.iter().any(|name| name.contains(typed)) {
        true => regex::escape(typed),
        false => Vec::from_iter(typed.split('|').map(alternative)).join("|"),
    };
    let build = |any_case| {
        let built = RegexBuilder::new(&expression).case_insensitive(any_case).build();
        built.map_err(|error| anyhow!("{flag} is neither a name in the profile nor a regular expression: {error}"))
    };
    let exact = build(false)?;
    if names.iter().any(|name| exact.is_match(name)) { Ok(exact) } else { build(true) }
}

/// The paths of a frame's source files, and of its executable or library.
fn files(frame: &Frame) -> impl Iterator<Item = &str> {
    let module = if let Place::File { module, .. } = &frame.place { Some(&*module.path) } else { None };
    frame.symbols.iter().filter_map(|symbol| symbol.file.as_deref()).chain(module)
}

impl Profile {
    /// Keeps the stacks that pass `selection`, with a note on how much of `measure` they have.
    pub fn select(&mut self, selection: &Selection, measure: Measure) -> Result<()> {
        let Selection { focus, ignore, pids, comm } = selection;
        let pid_list = (!pids.is_empty()).then(|| Vec::from_iter(pids.iter().map(u32::to_string)).join(","));
        let flags = [("--focus", focus), ("--ignore", ignore), ("--pid", &pid_list), ("--comm", comm)];
        let flags: Vec<_> =
            flags.iter().filter_map(|(flag, text)| Some(format!("{flag} {}", text.as_ref()?))).collect();
        if flags.is_empty() {
            return Ok(());
        }
        if [focus, ignore].into_iter().flatten().any(|typed| typed.contains(Frame::IDLE)) {
            *self = self.folding_idle().into_owned();
        }
        let focused = focus.as_ref().map(|typed| self.matching_frames("--focus", typed)).transpose()?;
        let ignored = ignore.as_ref().map(|typed| self.matching_frames("--ignore", typed)).transpose()?;
        let comms = || Vec::from_iter(self.stacks.keys().map(|stack| Cow::from(&*stack.comm)));
        let comm = comm.as_ref().map(|typed| pattern("--comm", typed, &comms())).transpose()?;

        let had_histograms = self.cgroups.values().any(|cgroup| !cgroup.histograms.is_empty());
        let others = (0..self.columns.len()).map(Measure::Column).filter(|&other| other != measure);
        let totals = [measure].into_iter().chain(others).map(|each| (each, each.total(self)));
        let before = Vec::from_iter(totals.filter(|&(each, total)| each == measure || total > 0).take(NOTED_VALUES));
        let passes = |stack: &Stack, frames: &Vec<bool>| stack.frames.iter().any(|id| frames[id.0 as usize]);
        self.retain_stacks(|stack| {
            (pids.is_empty() || pids.contains(&stack.pid))
                && comm.as_ref().is_none_or(|comm| comm.is_match(&stack.comm))
                && focused.as_ref().is_none_or(|frames| passes(stack, frames))
                && !ignored.as_ref().is_some_and(|frames| passes(stack, frames))
        });
        let kept =
            before.iter().map(|&(each, total)| format!("{} of {}", share(each.total(self), total), each.key(self)));
        self.note(format!("{} kept {}", flags.join(" "), Vec::from_iter(kept).join(", ")));
        if had_histograms {
            self.note("the filter left out histograms, since they cannot be divided among stacks".into());
        }
        Ok(())
    }

    /// Keeps the stacks that have the function with exactly this name.
    pub fn retain_through(&mut self, function: &str) {
        let frames = Vec::from_iter(self.all_frames().map(|frame| frame.names().any(|name| name == function)));
        self.retain_stacks(|stack| stack.frames.iter().any(|id| frames[id.0 as usize]));
        self.note(format!("only the stacks that have {function}"));
    }

    /// For each frame, whether `typed` matches a function's name or, as in pprof, a file's. The latter can match far more than
    /// was meant, so it gets a note.
    fn matching_frames(&mut self, flag: &str, typed: &str) -> Result<Vec<bool>> {
        let names = self.all_frames().flat_map(|frame| frame.names_for(typed).chain(files(frame).map(Cow::from)));
        let pattern = pattern(flag, typed, &Vec::from_iter(names))?;
        let mut first_file = None;
        let is_match = |frame: &Frame| {
            frame.names_for(typed).any(|name| pattern.is_match(&name))
                || files(frame)
                    .find(|file| pattern.is_match(file))
                    .inspect(|&file| _ = first_file.get_or_insert_with(|| file.to_owned()))
                    .is_some()
        };
        let frames: Vec<_> = self.all_frames().map(is_match).collect();
        if let Some(file) = first_file {
            self.note(format!("{flag} {typed} matches the name of a file, {file}, and so all the code in that"));
        } else if !frames.contains(&true) {
            self.note(format!("{flag} {typed} matches no function or file"));
        }
        Ok(frames)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::{sum, testing};

    fn focused(typed: &str) -> Result<u64> {
        let mut profile = Profile::with_events(&["cycles"]);
        let leaves = ["parse", "parse_all", "Parser::new", "[unknown]", "total (shop/cart.py)", "operator()(int"];
        for (bit, leaf) in leaves.iter().enumerate() {
            profile.add_row("/", &format!("main;{leaf}"), 1, &[1 << bit]);
        }
        profile.select(&Selection { focus: Some(typed.into()), ..Selection::default() }, Measure::Column(0))?;
        Ok(profile.events[0].total)
    }

    #[test]
    fn patterns_as_people_type_them() {
        let cases = [
            ("parse", 0b11),
            ("^parse$", 0b1),
            ("Parse", 0b100),
            ("PARSE", 0b111),
            ("_all|new", 0b110),
            ("[unknown]", 0b1000),
            ("total (shop/cart.py)", 0b1_0000),
            ("operator()(int", 0b10_0000),
            ("(shop/cart.py)", 0b1_0000),
            ("total (shop/cart.py)|_all", 0b1_0010),
            ("[truncated]", 0),
            ("absent", 0),
        ];
        for (typed, leaves) in cases {
            assert_eq!(focused(typed).unwrap(), leaves, "{typed}");
        }
        assert!(focused("parse(").unwrap_err().to_string().starts_with("--focus is neither"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn focus_and_ignore_divide_every_total(profile in testing::arbitrary(), typed in "main|f|lib|a\\.c") {
            let parts = [(Some(typed.clone()), None), (None, Some(typed))].map(|(focus, ignore)| {
                let mut part = profile.clone();
                part.select(&Selection { focus, ignore, ..Selection::default() }, Measure::Samples).unwrap();
                part
            });
            prop_assert_eq!(sum(parts.iter().map(|part| part.samples.seen)), profile.samples.seen);
            for (index, event) in profile.events.iter().enumerate() {
                prop_assert_eq!(sum(parts.iter().map(|part| part.events[index].total)), event.total);
                for part in &parts {
                    let own = &part.events[index];
                    prop_assert_eq!(own.total + own.outside, own.read);
                    prop_assert_eq!(Measure::Column(index).total(part), own.total);
                    prop_assert_eq!(sum(part.cgroups.values().map(|it| it.values[&own.key])), own.total);
                }
            }
        }
    }
}
