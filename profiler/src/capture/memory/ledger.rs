//! Who holds how much, from the events about samples: now, at the peak, and just before a process ended.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use profiler_common::sources::memory::{Owner, Sample};

/// A PID, and the time at which that process started.
pub type ProcessId = (u32, u64);

pub fn process_of(owner: &Owner) -> ProcessId {
    (owner.key.pid, owner.started_ns)
}

/// A sample that the kernel side follows.
pub struct Followed {
    /// The key of its [`Level`].
    owner: u64,
    pub place: u64,
    bytes: u64,
    /// Its bytes count. They do not while its page is mapped by no process.
    is_counted: bool,
    /// It has been seen to be mapped, and nothing has spoken against that since.
    pub is_confirmed: bool,
    /// The checks in a row that did not find it mapped.
    pub misses: u8,
    /// The numbers of the peaks that it was part of before it first stopped counting.
    peaks: Range<u64>,
}

/// The bytes of one owner.
#[derive(Clone, Copy, Default)]
pub struct Level {
    pub owner: Owner,
    pub now: u64,
    /// What it gave back as its process ended.
    pub at_exit: u64,
    /// What its samples stood for that lost the race for a page. Taking the stack makes a thread lose more often than it would otherwise,
    /// so some of these bytes may be resident, in the winners' pages.
    pub contested: u64,
    /// What it held at the peak with this number. If there has been a later peak, it has not changed since that.
    at_peak: u64,
    peak_number: u64,
    samples: u32,
}

#[derive(Default)]
pub struct Ledger {
    /// By id.
    pub samples: HashMap<u64, Followed>,
    /// By the hash of their owner. No process can aim at another's, since a stack's id is itself a hash with a secret seed.
    levels: HashMap<u64, Level>,
    total: u64,
    peak: u64,
    peak_number: u64,
    /// When the total was highest, or 0 if that was at the last [`Self::restart`].
    pub peak_ns: u64,
}

impl Ledger {
    pub fn add(&mut self, id: u64, sample: &Sample) {
        let Sample { owner, place, bytes, taken_ns } = *sample;
        let key = FixedState::default().hash_one(owner);
        self.levels.entry(key).or_insert_with(|| Level { owner, ..Level::default() }).samples += 1;
        let peaks = self.peak_number + 1..u64::MAX;
        self.samples
            .insert(id, Followed { owner: key, place, bytes, is_counted: true, is_confirmed: false, misses: 0, peaks });
        self.change(key, bytes, 0);
        if self.total > self.peak {
            (self.peak, self.peak_ns) = (self.total, taken_ns);
            self.peak_number += 1;
        }
    }

    fn change(&mut self, key: u64, more: u64, less: u64) -> Option<&mut Level> {
        let level = self.levels.get_mut(&key)?;
        if level.peak_number != self.peak_number {
            (level.at_peak, level.peak_number) = (level.now, self.peak_number);
        }
        level.now = level.now + more - less;
        self.total = self.total + more - less;
        Some(level)
    }

    /// Has a sample count or not. If it stops counting and its process `has_ended`, it stays in that process's last figure.
    pub fn count(&mut self, id: u64, counts: bool, has_ended: impl Fn(ProcessId) -> bool) {
        let Some(sample) = self.samples.get_mut(&id).filter(|sample| sample.is_counted != counts) else { return };
        sample.is_counted = counts;
        sample.peaks.end = sample.peaks.end.min(self.peak_number + 1);
        let (key, [more, less]) = (sample.owner, if counts { [sample.bytes, 0] } else { [0, sample.bytes] });
        if let Some(level) = self.change(key, more, less).filter(|level| has_ended(process_of(&level.owner))) {
            level.at_exit = (level.at_exit + less).saturating_sub(more);
        }
    }

    /// Gives the sample's place, if it was here.
    pub fn remove(&mut self, id: u64, has_ended: impl Fn(ProcessId) -> bool) -> Option<u64> {
        self.count(id, false, has_ended);
        let sample = self.samples.remove(&id)?;
        self.levels.get_mut(&sample.owner)?.samples -= 1;
        Some(sample.place)
    }

    /// Like [`Self::remove`], for a sample that should never have counted. It comes out of the peak too.
    pub fn remove_void(&mut self, id: u64) -> Option<u64> {
        let sample = self.samples.get(&id)?;
        let (key, in_peak) = (sample.owner, if sample.peaks.contains(&self.peak_number) { sample.bytes } else { 0 });
        let level = self.change(key, 0, 0)?;
        level.at_peak = level.at_peak.saturating_sub(in_peak);
        self.peak = self.peak.saturating_sub(in_peak);
        self.remove(id, |_| false)
    }

    /// Like [`Self::remove`], for a sample that has lost the race for its page.
    pub fn remove_loser(&mut self, id: u64) {
        if let Some((sample, level)) = self.samples.get(&id).and_then(|it| Some((it, self.levels.get_mut(&it.owner)?)))
        {
            level.contested += sample.bytes;
        }
        self.remove(id, |_| false);
    }

    /// Scales the contested bytes of each process down to those that were `won`, and so are resident.
    pub fn keep_contested(&mut self, won: &HashMap<ProcessId, u64>) {
        let mut all = HashMap::<ProcessId, u128>::default();
        self.levels.values().for_each(|it| *all.entry(process_of(&it.owner)).or_default() += u128::from(it.contested));
        for level in self.levels.values_mut().filter(|level| level.contested > 0) {
            let process = process_of(&level.owner);
            let won = u128::from(won.get(&process).copied().unwrap_or(0));
            level.contested = (u128::from(level.contested) * won / all[&process]) as u64;
        }
    }

    /// The ids of the samples whose owner is `wanted`.
    pub fn owned_by(&self, wanted: impl Fn(&Owner) -> bool) -> Vec<u64> {
        self.samples.iter().filter(|(_, sample)| wanted(&self.levels[&sample.owner].owner)).map(|(&id, _)| id).collect()
    }

    /// Keeps only so many samples that each stands for at least `gap` bytes, and gives the ids and places of the others. `start` is
    /// random. Each owner's bytes stay right on average, and change by less than `gap`.
    pub fn thin(&mut self, gap: u64, start: u64) -> Vec<(u64, u64)> {
        let light = self.samples.iter().filter(|(_, sample)| sample.bytes < gap);
        let mut light: Vec<_> = light.map(|(&id, sample)| (sample.is_counted, sample.owner, id)).collect();
        // Samples that were taken one after the other tend to be freed together, so every other one of those is a fair choice.
        light.sort_unstable();
        let (mut carried, mut dropped) = (start % gap, Vec::new());
        for (is_counted, key, id) in light {
            let Some(sample) = self.samples.get_mut(&id) else { continue };
            carried += sample.bytes;
            if carried < gap {
                dropped.extend(self.remove(id, |_| false).map(|place| (id, place)));
                continue;
            }
            carried -= gap;
            let before = std::mem::replace(&mut sample.bytes, gap);
            if is_counted {
                self.change(key, gap, before);
            }
        }
        dropped
    }

    /// Each level, with its bytes at the peak.
    pub fn levels(&self) -> impl Iterator<Item = (&Level, u64)> {
        self.levels.values().map(|it| (it, if it.peak_number == self.peak_number { it.at_peak } else { it.now }))
    }

    /// Forgets the owners of whom nothing is left to tell, and the last figures of those processes that are not `listed`.
    pub fn tidy(&mut self, listed: impl Fn(ProcessId) -> bool) {
        self.levels.retain(|_, level| {
            if level.at_exit > 0 && !listed(process_of(&level.owner)) {
                level.at_exit = 0;
            }
            level.samples > 0
                || level.at_exit + level.contested > 0
                || level.peak_number == self.peak_number && level.at_peak > 0
        });
    }

    /// Begins a new interval.
    pub fn restart(&mut self) {
        (self.peak, self.peak_ns, self.peak_number) = (self.total, 0, self.peak_number + 1);
        self.tidy(|_| false);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample(process: u64, bytes: u64) -> Sample {
        Sample { owner: Owner { started_ns: process, ..Owner::default() }, bytes, ..Sample::default() }
    }

    /// For each of four processes: what it holds now, at the peak, and what it gave back as it ended.
    fn figures(ledger: &Ledger) -> [[u64; 4]; 3] {
        let mut all = [[0; 4]; 3];
        for (level, at_peak) in ledger.levels() {
            let process = level.owner.started_ns as usize;
            [all[0][process], all[1][process], all[2][process]] = [level.now, at_peak, level.at_exit];
        }
        all
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_figures_are_those_of_a_plain_replay(steps in prop::collection::vec((0..4usize, 0..12u64), 0..200)) {
            let (mut ledger, mut held) = (Ledger::default(), Vec::new());
            let [mut now, mut at_peak, mut at_exit] = [[0u64; 4]; 3];
            for (id, (process, bytes)) in (1..).zip(steps) {
                if bytes < 7 {
                    ledger.add(id, &sample(process as u64, bytes));
                    held.push((id, process, bytes));
                    now[process] += bytes;
                } else if !held.is_empty() {
                    let (id, process, bytes) = held.remove(process % held.len());
                    ledger.remove(id, |(_, process)| process == 3);
                    now[process] -= bytes;
                    at_exit[process] += if process == 3 { bytes } else { 0 };
                }
                if now.iter().sum::<u64>() > at_peak.iter().sum() {
                    at_peak = now;
                }
                ledger.tidy(|_| true);
                prop_assert_eq!(figures(&ledger), [now, at_peak, at_exit]);
            }
            ledger.restart();
            prop_assert_eq!(figures(&ledger), [now, now, [0; 4]]);
        }

        #[test]
        fn thinning_keeps_each_owners_bytes_on_average(sizes in prop::collection::vec((0..4u64, 1..24u64), 1..60)) {
            const GAP: u64 = 16;
            let (mut sums, mut before) = ([0; 4], [0; 4]);
            for start in 0..GAP {
                let mut ledger = Ledger::default();
                (1..).zip(&sizes).for_each(|(id, &(process, bytes))| ledger.add(id, &sample(process, bytes)));
                before = figures(&ledger)[0];
                let dropped = ledger.thin(GAP, start);
                prop_assert_eq!(dropped.len() + ledger.samples.len(), sizes.len());
                prop_assert!(ledger.samples.values().all(|sample| sample.bytes >= GAP));
                for (process, after) in figures(&ledger)[0].into_iter().enumerate() {
                    prop_assert!(after.abs_diff(before[process]) < GAP);
                    sums[process] += after;
                }
            }
            prop_assert_eq!(sums, before.map(|bytes| bytes * GAP));
        }
    }
}
