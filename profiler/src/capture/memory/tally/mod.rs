//! Replaying the events about samples and processes. Nothing here makes a system call.

mod close;
#[cfg(test)]
mod tests;

use foldhash::{HashMap, HashSet};
use profiler_common::sources::memory::{Usage, pool, pool_of, verdict};
use profiler_common::tables::RowKey;

use super::account::Row;
use super::ledger::{Ledger, ProcessId, process_of};
use crate::bpf::MemoryEvent;
pub use close::Reading;

/// Processes that have ended and are listed in one interval. Past twice as many, the smallest are left out.
const MOST_ENDED: usize = 2048;
/// The same for their stacks.
const MOST_ENDED_STACKS: usize = 100_000;
/// A sample whose page is not mapped at so many checks in a row is given up. Fewer may just have met a migration.
const MOST_MISSES: u8 = 3;

#[derive(Default)]
pub struct Tally {
    /// By pool.
    pub ledgers: [Ledger; 2],
    /// The ids and places of the samples that the kernel side should stop following.
    pub dropped: Vec<(u64, u64)>,
    began_ns: u64,
    /// By process: how much of its memory may still be from before the capture.
    before: HashMap<ProcessId, u64>,
    /// The processes that have ended in this interval, and those of them that were killed for memory.
    ended: HashMap<ProcessId, Usage>,
    kills: Vec<Usage>,
    has_left_out_ended: bool,
    /// The victims of the last interval. They have been reported, though they may take a while to die.
    dying: HashSet<ProcessId>,
    /// What the running processes held when the interval began.
    at_start: Vec<Row>,
}

impl Tally {
    pub fn new(began_ns: u64) -> Self {
        Self { began_ns, ..Self::default() }
    }

    /// Takes in `events`, and then the `verdicts` of checks that were made meanwhile, each with the id of its sample.
    pub fn replay(&mut self, events: &[MemoryEvent], verdicts: &[(u64, u64)]) {
        // A page of a file must not count even for a moment, or it could make a peak.
        let of_files = verdicts.iter().filter(|&&(_, verdict)| verdict == verdict::NOT_ANONYMOUS).map(|&(id, _)| id);
        let found_void =
            events.iter().filter_map(|event| if let MemoryEvent::Void(id) = event { Some(*id) } else { None });
        let void: HashSet<u64> = of_files.chain(found_void).collect();
        // Those that an earlier drain took after its last check have counted so far.
        self.dropped.extend(void.iter().filter_map(|&id| Some((id, self.ledgers[pool::PAGES].remove_void(id)?))));
        for event in events {
            match *event {
                MemoryEvent::Sampled(id, sample) if void.contains(&id) => self.dropped.push((id, sample.place)),
                MemoryEvent::Sampled(id, sample) => self.ledgers[pool_of(sample.place)].add(id, &sample),
                MemoryEvent::Freed(id) => _ = self.remove(id),
                MemoryEvent::Void(_) => {}
                MemoryEvent::LostRace(id) => self.ledgers[pool::PAGES].remove_loser(id),
                MemoryEvent::Moved(id, place) => {
                    self.ledgers[pool::PAGES].samples.entry(id).and_modify(|sample| sample.place = place);
                }
                MemoryEvent::Ended(usage) => self.end(usage),
                MemoryEvent::Killed(usage) => {
                    let process = process_of(&usage.owner);
                    if !self.dying.contains(&process) && self.kills.iter().all(|it| process_of(&it.owner) != process) {
                        self.kills.extend((self.kills.len() < MOST_ENDED).then_some(usage));
                    }
                    self.end(usage);
                }
            }
        }
        verdicts.iter().for_each(|&(id, verdict)| self.heed(id, verdict));
        // No program sees the blocks of a process go with it.
        for id in self.ledgers[pool::BLOCKS].owned_by(|owner| self.ended.contains_key(&process_of(owner))) {
            self.give_up(id);
        }
        self.limit_ended();
        self.ledgers.iter_mut().for_each(|ledger| ledger.tidy(|process| self.ended.contains_key(&process)));
    }

    fn remove(&mut self, id: u64) -> Option<u64> {
        self.ledgers.iter_mut().find_map(|ledger| ledger.remove(id, |process| self.ended.contains_key(&process)))
    }

    fn give_up(&mut self, id: u64) {
        let place = self.remove(id);
        self.dropped.extend(place.map(|place| (id, place)));
    }

    /// The first figures count, since they are from before any page went.
    fn end(&mut self, usage: Usage) {
        let process = process_of(&usage.owner);
        if !self.dying.contains(&process) && self.ended.get(&process).is_none_or(|known| known.is_counted == 0) {
            self.ended.insert(process, usage);
        }
    }

    fn heed(&mut self, id: u64, verdict: u64) {
        let Some(ledger) = self.ledgers.iter_mut().find(|ledger| ledger.samples.contains_key(&id)) else { return };
        let Some(sample) = ledger.samples.get_mut(&id) else { return };
        let is_mapped = verdict == verdict::MAPPED;
        (sample.is_confirmed, sample.misses) = (is_mapped, if is_mapped { 0 } else { sample.misses + 1 });
        if sample.misses >= MOST_MISSES {
            return self.give_up(id);
        }
        // One that is absent may have been moved since the question was put. The next check has its new place.
        if verdict != verdict::ABSENT || sample.misses > 1 {
            ledger.count(id, is_mapped, |process| self.ended.contains_key(&process));
        }
    }

    fn limit_ended(&mut self) {
        let stacks = self.ledgers.iter().flat_map(Ledger::levels).filter(|(level, _)| level.at_exit > 0).count();
        if self.ended.len() > 2 * MOST_ENDED || stacks > MOST_ENDED_STACKS && self.ended.len() > 1 {
            let kept = MOST_ENDED.min(self.ended.len() / 2);
            let victims: HashSet<_> = self.kills.iter().map(|usage| process_of(&usage.owner)).collect();
            let mut all = Vec::from_iter(self.ended.drain());
            all.sort_unstable_by_key(|(process, usage)| {
                std::cmp::Reverse((victims.contains(process), usage.anonymous))
            });
            self.ended.extend(all.into_iter().take(kept));
            self.has_left_out_ended = true;
        }
    }

    /// The keys of all rows that a later statement may have.
    pub fn keys(&self) -> impl Iterator<Item = &RowKey> {
        let of_samples = self.ledgers.iter().flat_map(Ledger::levels).map(|(level, _)| &level.owner.key);
        of_samples
            .chain(self.ended.values().map(|usage| &usage.owner.key))
            .chain(self.at_start.iter().map(|row| &row.key))
    }
}
