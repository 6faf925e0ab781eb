//! LLVM's sample profile as text, which `clang -fprofile-sample-use` reads.
//!
//! It has counts by function and line, with inlined calls nested. LLVM takes a count for how often its line ran. Without branch
//! records that is an estimate: a line gets the samples of its busiest instruction, and a call the mean of those in its callee.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Result, bail};
use indexmap::IndexMap;
use profiler_common::threads::state;

use crate::binaries::image::Position;
use crate::naming::CodeFiles;
use crate::profile::{Measure, Module, Place, Profile, add, sum};
use crate::text::printable;
use crate::units::share;
use crate::views::View;

const ADVICE: &str =
    "build it with -g -fdebug-info-for-profiling, and if it has moved, give its folder to `report --debug-dir`";
/// What one sample counts as. LLVM adds 1 to each function's entry, which must not make that as hot as a line with a sample.
const SCALE: u64 = 1000;
/// A file that is left out gets a note if it has one in this many of the samples.
const NOTED_PART: u64 = 20;

/// The samples in one file, by the offset of their instruction and then by that of the call which led there.
type Samples = BTreeMap<u64, BTreeMap<Option<u64>, u64>>;
/// Each with its cgroup.
type Processes = BTreeSet<(Arc<str>, u32)>;
/// From the function's first line, and the block on that line.
type Line = (u16, u64);

/// One function, or one inlined copy of it.
#[derive(Debug, Default)]
struct Body {
    counts: BTreeMap<Line, u64>,
    calls: BTreeMap<Line, BTreeMap<String, u64>>,
    inlined: BTreeMap<(Line, String), Body>,
}

/// LLVM packs the block's number and the number of copies that an optimisation has made of it into a discriminator. Each is
/// one bit if it is 0, and else 7 or 14.
fn block_and_copies(discriminator: u64) -> (u64, u64) {
    let next = |bits: u64| match (bits & 1, bits & 0x40) {
        (1, _) => (0, bits >> 1),
        (_, 0) => (bits >> 1 & 0x1f, bits >> 7),
        _ => (bits >> 1 & 0x1f | bits >> 2 & 0xfe0, bits >> 14),
    };
    let (block, rest) = next(discriminator);
    (block, next(rest).0.max(1))
}

fn line(position: &Position) -> Line {
    (position.line_offset, block_and_copies(position.discriminator).0)
}

impl Body {
    /// The innermost of the copies that `positions` lead through, which begin in this function.
    fn at(&mut self, positions: &[Position]) -> &mut Self {
        let mut body = self;
        for call in positions.windows(2) {
            body = body.inlined.entry((line(&call[0]), call[1].function.clone())).or_default();
        }
        body
    }

    fn raise(&mut self, line: Line, count: u64) {
        let own = self.counts.entry(line).or_default();
        *own = count.max(*own);
    }

    fn total(&self) -> u64 {
        sum(self.counts.values().copied().chain(self.inlined.values().map(Self::total)))
    }

    fn lines(&self) -> u64 {
        self.counts.len() as u64 + self.inlined.values().map(Self::lines).sum::<u64>()
    }

    fn write(&self, depth: usize, out: &mut dyn Write) -> io::Result<()> {
        let place = |&(offset, block): &Line| match block {
            0 => format!("{:depth$}{offset}", ""),
            _ => format!("{:depth$}{offset}.{block}", ""),
        };
        for (line, count) in &self.counts {
            let calls = self.calls.get(line).into_iter().flatten().map(|(callee, calls)| format!(" {callee}:{calls}"));
            writeln!(out, "{}: {count}{}", place(line), String::from_iter(calls))?;
        }
        for ((line, function), body) in &self.inlined {
            writeln!(out, "{}: {function}:{}", place(line), body.total())?;
            body.write(depth + 1, out)?;
        }
        Ok(())
    }
}

/// The functions of one file, each with how often it was called.
fn functions(samples: &Samples, positions: &BTreeMap<u64, Vec<Position>>) -> BTreeMap<String, (Body, u64)> {
    let (mut all, mut calls) = (BTreeMap::<_, (Body, u64)>::new(), BTreeMap::<_, u64>::new());
    for (offset, by_caller) in samples {
        let Some(at @ [outermost, ..]) = positions.get(offset).map(Vec::as_slice) else { continue };
        let innermost = &at[at.len() - 1];
        let count =
            sum(by_caller.values().copied()).saturating_mul(SCALE * block_and_copies(innermost.discriminator).1);
        all.entry(outermost.function.clone()).or_default().0.at(at).raise(line(innermost), count);
        for (caller, &count) in by_caller {
            caller.iter().for_each(|&caller| add(calls.entry((caller, &outermost.function)).or_default(), count));
        }
    }
    let mut called = BTreeMap::<_, u64>::new();
    calls.iter().for_each(|(&(_, callee), &samples)| add(called.entry(callee).or_default(), samples));
    let means = BTreeMap::from_iter(all.iter().map(|(name, (body, _))| (name.clone(), body.total() / body.lines())));
    for (&(caller, callee), &samples) in &calls {
        let Some(at @ [outermost, ..]) = positions.get(&caller).map(Vec::as_slice) else { continue };
        let count = (u128::from(means[callee]) * u128::from(samples)).div_ceil(called[callee].into()) as u64;
        let (body, line) = (all.entry(outermost.function.clone()).or_default().0.at(at), line(&at[at.len() - 1]));
        let callees = body.calls.entry(line).or_default();
        add(callees.entry(callee.clone()).or_default(), count);
        let together = sum(callees.values().copied());
        body.raise(line, together);
        add(&mut all.entry(callee.clone()).or_default().1, count);
    }
    // LLVM guesses a count for a line that is left out, and takes a function's first count for how often that was entered.
    for at in positions.values() {
        all.get_mut(&at[0].function).into_iter().for_each(|(body, _)| body.at(at).raise(line(&at[at.len() - 1]), 0));
    }
    all
}

fn total(samples: &Samples) -> u64 {
    sum(samples.values().flat_map(BTreeMap::values).copied())
}

/// By file, with the processes that ran it. Time in the kernel, and time off the CPU, say nothing of how often a line ran.
fn samples_by_file(profile: &Profile, measure: Measure) -> IndexMap<&Module, (Samples, Processes)> {
    let mut files = IndexMap::<_, (Samples, BTreeSet<_>)>::new();
    for (stack, sums) in profile.stacks.iter().filter(|(_, sums)| sums.samples > 0 && measure.of(sums) > 0) {
        let mut places = profile.without_state(stack).iter().rev().map(|&id| &profile.frame(id).place);
        let is_running = profile.state(stack).is_none_or(|own| own == state::RUNNING as usize);
        let Some(Place::File { module, offset }) = places.next().filter(|_| is_running) else { continue };
        let caller = match places.next() {
            Some(Place::File { module: callers, offset }) if callers == module => Some(*offset),
            _ => None,
        };
        let (samples, processes) = files.entry(&**module).or_default();
        add(samples.entry(*offset).or_default().entry(caller).or_default(), sums.samples);
        processes.insert((stack.cgroup.clone(), stack.pid));
    }
    files.sort_by_cached_key(|_, (samples, _)| Reverse(total(samples)));
    files
}

/// The format has no escapes, and a line that begins with one of these means something else.
fn is_plain(Position { function, .. }: &Position) -> bool {
    function.starts_with(|first: char| !"0123456789#![".contains(first))
        && function.bytes().all(|it| it.is_ascii_graphic())
}

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    // Wall time has no samples of its own while a thread runs.
    let first_event =
        profile.events.first().filter(|_| view.value.is_none()).and_then(|it| profile.measure(Some(&it.key)));
    let (files, mut all) =
        (samples_by_file(profile, first_event.map_or_else(|| view.measure(profile), Ok)?), BTreeMap::new());
    let whole = sum(files.values().map(|(samples, _)| total(samples)));
    for (module, (samples, processes)) in &files {
        let mut by_offset = BTreeMap::new();
        for (offset, (caller, &count)) in
            samples.iter().flat_map(|(offset, calls)| calls.iter().map(move |it| (offset, it)))
        {
            caller.iter().chain([offset]).for_each(|&offset| add(by_offset.entry(offset).or_default(), count));
        }
        let found = CodeFiles::new(profile, processes, &[], &view.debug_dirs)?.positions(module, &by_offset);
        let Some(mut positions) = found else {
            if total(samples) >= whole / NOTED_PART {
                let (path, share) = (printable(&module.path), share(total(samples), whole));
                let why = "no DWARF was found that has its functions' names and first lines";
                // The output matters more than the note.
                let _ =
                    writeln!(io::stderr(), "note: {path} has {share} of the samples, and is left out: {why}; {ADVICE}");
            }
            continue;
        };
        positions.retain(|_, at| at.iter().all(is_plain));
        // Programs may have functions of one name. The busiest file's stays.
        functions(samples, &positions).into_iter().for_each(|(name, function)| _ = all.entry(name).or_insert(function));
    }
    if all.is_empty() {
        bail!("no sample is in native code whose DWARF was found, so there is nothing for a compiler");
    }
    for (name, (body, calls)) in &all {
        writeln!(out, "{name}:{}:{calls}", body.total())?;
        body.write(1, out)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_line_has_its_busiest_instruction_and_a_call_its_share_of_the_callee() {
        let at = |places: &[(&str, u16, u64)]| {
            let position = |&(function, line_offset, discriminator): &(&str, _, _)| Position {
                function: function.into(),
                line_offset,
                discriminator,
            };
            Vec::from_iter(places.iter().map(position))
        };
        let positions = BTreeMap::from([
            (1, at(&[("main", 2, 4)])),
            (2, at(&[("main", 3, 0), ("step", 1, 0)])),
            (10, at(&[("work", 1, 0)])),
            (11, at(&[("work", 1, 0)])),
            (12, at(&[("work", 2, 0)])),
            (13, at(&[("work", 3, 0)])),
        ]);
        let from = |first, second| BTreeMap::from([(Some(1), first), (Some(2), second)]);
        let samples = Samples::from([(10, from(60, 20)), (11, from(6, 2)), (12, from(30, 10))]);
        let (all, mut text) = (functions(&samples, &positions), Vec::new());
        all.values().for_each(|(body, _)| body.write(1, &mut text).unwrap());
        assert_eq!(
            String::from_utf8(text).unwrap(),
            " 2.2: 45000 work:45000\n 3: step:15000\n  1: 15000 work:15000\n 1: 80000\n 2: 40000\n 3: 0\n"
        );
        assert_eq!(all["work"].1, 60_000);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_discriminator_gives_its_parts_back(block in 0..4096u64, copies in 1..4096u64) {
            let packed = |part: u64| match part {
                0 => (1, 1),
                1..32 => (part << 1, 7),
                _ => ((part >> 5 << 6 | 0x20 | part & 0x1f) << 1, 14),
            };
            let (first, bits) = packed(block);
            prop_assert_eq!(block_and_copies(first | packed(copies).0 << bits), (block, copies));
            prop_assert_eq!(block_and_copies(first), (block, 1));
        }
    }
}
