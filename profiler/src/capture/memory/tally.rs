//! From the events about samples and the kernel's figures to an interval's rows. Nothing here makes a system call.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use profiler_common::sources::memory::{Owner, Usage, pool, pool_of, verdict};
use profiler_common::tables::RowKey;

use super::account::{self, Account, Row, Samples, total};
use super::ledger::{Ledger, ProcessId, process_of};
use crate::bpf::MemoryEvent;
use crate::profile::{Charged, rest};

/// Processes that have ended and are listed in one interval. Past twice as many, the smallest are left out.
const MOST_ENDED: usize = 2048;
/// The same for their stacks.
const MOST_ENDED_STACKS: usize = 100_000;
/// A sample whose page is not mapped at so many checks in a row is given up. Fewer may just have met a migration.
const MOST_MISSES: u8 = 3;

/// The kernel's figures at one moment.
#[derive(Default)]
pub struct Reading {
    pub running: Vec<Usage>,
    /// By the id of the cgroup.
    pub charged: BTreeMap<u64, Charged>,
    /// The target is these cgroups, and not just some of their processes.
    pub is_of_cgroups: bool,
}

/// The figures at the end of an interval.
#[derive(Default)]
pub struct Statement {
    pub accounts: Vec<Account>,
    pub resident: Vec<Row>,
    pub peak: Vec<Row>,
    pub live: Vec<Row>,
    pub kills: Vec<Usage>,
    pub has_left_out_ended: bool,
}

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
        for event in events {
            match *event {
                MemoryEvent::Sampled(id, sample) if void.contains(&id) => self.dropped.push((id, sample.place)),
                MemoryEvent::Sampled(id, sample) => self.ledgers[pool_of(sample.place)].add(id, &sample),
                MemoryEvent::Freed(id) | MemoryEvent::Void(id) => _ = self.remove(id),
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
        if sample.misses >= MOST_MISSES || verdict == verdict::NOT_ANONYMOUS {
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

    /// Ends an interval. `gap` is the mean of the bytes between two sampled pages.
    pub fn close(&mut self, reading: &Reading, gap: u64) -> Statement {
        let running = reading.running.iter().map(|usage| (process_of(&usage.owner), (*usage, false)));
        let ended = self.ended.iter().map(|(&process, &usage)| (process, (usage, true)));
        let usages: BTreeMap<_, _> =
            running.chain(ended).filter(|(process, _)| !self.dying.contains(process)).collect();
        let (accounts, unowned) = self.settle(&usages, reading, gap);
        let rows = |account: &Account| Vec::from_iter(account.stacks.iter().copied().chain(account.named_rows()));
        let held: Vec<_> = accounts.iter().filter(|it| !it.has_ended).flat_map(rows).chain(unowned.clone()).collect();
        let resident = accounts.iter().filter(|it| it.has_ended).flat_map(rows).chain(held.clone()).collect();
        let at_start = std::mem::replace(&mut self.at_start, held.clone());
        let peaks = [at_start, self.at_sampled_peak(&accounts, &unowned, reading), held];
        let peak = peaks.into_iter().max_by_key(|rows| total(rows)).unwrap_or_default();

        // A block that was allocated before an exec has gone with it.
        let is_current =
            |owner: &Owner| usages.get(&process_of(owner)).is_none_or(|it| it.0.owner.execs == owner.execs);
        let blocks = self.ledgers[pool::BLOCKS].levels().filter(|(level, _)| is_current(&level.owner));
        let live = blocks.map(|(it, _)| Row { key: it.owner.key, marker: None, bytes: it.now + it.at_exit }).collect();

        self.ledgers.iter_mut().for_each(Ledger::restart);
        self.ended.clear();
        self.dying = self.kills.iter().map(|usage| process_of(&usage.owner)).collect();
        let (kills, has_left_out_ended) =
            (std::mem::take(&mut self.kills), std::mem::take(&mut self.has_left_out_ended));
        Statement { accounts, resident, peak, live, kills, has_left_out_ended }
    }

    /// An account for each process, and the rows that are in none.
    fn settle(
        &mut self,
        usages: &BTreeMap<ProcessId, (Usage, bool)>,
        reading: &Reading,
        gap: u64,
    ) -> (Vec<Account>, Vec<Row>) {
        #[derive(Default)]
        struct OfCgroup {
            accounts: Vec<Account>,
            /// Pages that their process no longer has, and those whose process is gone or has left the target.
            surplus: Vec<Row>,
            orphans: Vec<Row>,
            held_for_ended: u64,
        }
        let (mut cgroups, mut stacks) = (BTreeMap::<u64, OfCgroup>::new(), HashMap::<ProcessId, Samples>::default());
        cgroups.extend(reading.charged.keys().map(|&id| (id, OfCgroup::default())));
        for (level, _) in
            self.ledgers[pool::PAGES].levels().filter(|(level, _)| level.now + level.at_exit + level.contested > 0)
        {
            let (process, key) = (process_of(&level.owner), level.owner.key);
            let row = Row { key, marker: None, bytes: level.now + level.at_exit };
            match usages.get(&process) {
                Some((usage, has_ended)) => {
                    // The kernel's count for a process is under the cgroup that it is in now, so its stacks go there too.
                    let cgroup = usage.owner.key.cgroup;
                    let (own, key) = (stacks.entry(process).or_default(), RowKey { cgroup, ..key });
                    own.stacks.push(Row { key, ..row });
                    own.contested.extend((level.contested > 0).then_some(Row { key, bytes: level.contested, ..row }));
                    cgroups.entry(cgroup).or_default().held_for_ended += if *has_ended { level.now } else { 0 };
                }
                None if self.dying.contains(&process) => {}
                None => cgroups.entry(key.cgroup).or_default().orphans.push(row),
            }
        }
        let known = std::mem::take(&mut self.before);
        let forks = usages
            .values()
            .filter(|(it, has_ended)| it.is_fork != 0 && it.owner.started_ns > self.began_ns && !has_ended);
        let with_forks: HashSet<_> = forks.map(|(usage, _)| usage.owner.key.cgroup).collect();
        for (process, &(usage, has_ended)) in usages {
            let before = known.get(process).copied().unwrap_or(if process.1 < self.began_ns { u64::MAX } else { 0 });
            let (account, surplus) =
                Account::new(usage, has_ended, stacks.remove(process).unwrap_or_default(), before, gap);
            // Its samples may be of pages that only its children have now, and then say nothing of how much old memory it has left.
            let is_unsure = known.contains_key(process) && with_forks.contains(&usage.owner.key.cgroup);
            self.before.insert(*process, if is_unsure { before } else { account.before });
            let cgroup = cgroups.entry(usage.owner.key.cgroup).or_default();
            cgroup.accounts.push(account);
            cgroup.surplus.extend(surplus);
        }
        // What has not turned out to be resident is not carried into the next interval.
        let contested =
            cgroups.values().flat_map(|it| &it.accounts).map(|it| (process_of(&it.usage.owner), total(&it.contested)));
        let (won, mut all_lost): (HashMap<_, _>, HashMap<_, u64>) = (contested.collect(), HashMap::default());
        self.ledgers[pool::PAGES]
            .levels()
            .for_each(|(it, _)| *all_lost.entry(process_of(&it.owner)).or_default() += it.contested);
        self.ledgers[pool::PAGES].revise_contested(|owner, bytes| {
            let process = process_of(owner);
            (u128::from(bytes) * u128::from(won.get(&process).copied().unwrap_or(0)) / u128::from(all_lost[&process]))
                as u64
        });
        let (mut all, mut unowned) = (Vec::new(), Vec::new());
        for (id, OfCgroup { mut accounts, mut surplus, mut orphans, held_for_ended }) in cgroups {
            for account in &mut accounts {
                account.adopt(&mut surplus);
                account.adopt(&mut orphans);
            }
            if let Some(charged) = reading.charged.get(&id).filter(|_| reading.is_of_cgroups) {
                unowned.extend(account::fit_to_cgroup(id, charged, &mut accounts, held_for_ended + total(&orphans)));
            }
            unowned.extend(orphans);
            all.extend(accounts);
        }
        (all, unowned)
    }

    /// The stacks at the moment when they held most. The kernel's figures for that moment are not known, so the processes that were
    /// running then bring the named rows that they have at their end.
    fn at_sampled_peak(&self, accounts: &[Account], unowned: &[Row], reading: &Reading) -> Vec<Row> {
        let pages = &self.ledgers[pool::PAGES];
        let mut stacks = HashMap::<ProcessId, Vec<Row>>::default();
        for (level, bytes) in
            pages.levels().filter(|&(it, bytes)| bytes > 0 && !self.dying.contains(&process_of(&it.owner)))
        {
            stacks.entry(process_of(&level.owner)).or_default().push(Row { key: level.owner.key, marker: None, bytes });
        }
        let mut rows = Vec::from_iter(unowned.iter().copied().filter(|row| row.marker.is_some()));
        // A process that has touched too little for a sample has its only figure at its end.
        let last_end = accounts.iter().filter(|it| it.has_ended).map(|it| it.usage.read_ns).max();
        let moment = if pages.peak_ns == 0 && stacks.is_empty() { last_end.unwrap_or(0) } else { pages.peak_ns };
        for account in accounts {
            let Usage { owner, read_ns, .. } = account.usage;
            if (moment == 0 || owner.started_ns <= moment) && (moment <= read_ns || !account.has_ended) {
                // Pages that it shared are in the rows of its parent, or of its cgroup if that has a figure of its own.
                let is_charged = reading.is_of_cgroups && reading.charged.contains_key(&owner.key.cgroup);
                let is_elsewhere =
                    |marker| marker == rest::INHERITED || is_charged && [rest::FILE, rest::SHARED].contains(&marker);
                rows.extend(
                    account.named_rows().filter(|row| !(account.has_ended && row.marker.is_some_and(is_elsewhere))),
                );
                rows.extend(&account.contested);
                // The error that fitting found in its samples was in those at the peak too.
                let own = stacks.entry(process_of(&owner)).or_default();
                let in_stacks = total(&account.stacks).saturating_sub(total(&account.contested));
                if total(own) >= account.sampled && account.sampled.abs_diff(in_stacks) <= account.sampled / 7 {
                    let fitted = total(own) - account.sampled + in_stacks;
                    account::scale(own, fitted);
                }
            }
        }
        rows.extend(stacks.into_values().flatten());
        rows
    }
}

#[cfg(test)]
mod tests {
    use profiler_common::sources::memory::Sample;

    use super::*;

    const MB: u64 = 1 << 20;

    fn owner(stack: u64) -> Owner {
        Owner { key: RowKey { pid: 7, user: stack, ..RowKey::default() }, started_ns: 5, execs: 0 }
    }

    fn sampled(id: u64, stack: u64) -> MemoryEvent {
        MemoryEvent::Sampled(id, Sample { owner: owner(stack), place: !id, bytes: MB, taken_ns: 10 + id })
    }

    fn usage(megabytes: u64) -> Usage {
        Usage { owner: owner(0), read_ns: 1000, anonymous: megabytes * MB, is_counted: 1, ..Usage::default() }
    }

    fn by_stack(rows: &[Row]) -> Vec<(u64, u64)> {
        Vec::from_iter(BTreeMap::from_iter(rows.iter().map(|row| (row.key.user, row.bytes / MB))))
    }

    #[test]
    fn pages_of_files_make_no_peak_and_a_lost_free_is_made_up_for() {
        let mut tally = Tally::new(1);
        let events = [sampled(1, 1), sampled(2, 1), MemoryEvent::Freed(2), sampled(3, 2), sampled(4, 2), sampled(5, 2)];
        tally.replay(
            &[&events[..], &[MemoryEvent::Void(3), MemoryEvent::Void(4)]].concat(),
            &[(5, verdict::NOT_ANONYMOUS)],
        );
        (0..2).for_each(|_| tally.replay(&[], &[(1, verdict::ABSENT)]));
        let statement = tally.close(&Reading { running: vec![usage(0)], ..Reading::default() }, MB);
        assert_eq!((total(&statement.resident), by_stack(&statement.peak)), (0, vec![(1, 2)]));
    }

    #[test]
    fn a_victim_is_reported_once_with_all_that_it_held() {
        let mut tally = Tally::new(1);
        let killed = MemoryEvent::Killed(usage(2));
        tally.replay(&[sampled(1, 1), sampled(2, 2), killed, killed, MemoryEvent::Freed(1)], &[]);
        let first = tally.close(&Reading { running: vec![usage(1)], ..Reading::default() }, MB);
        assert_eq!((first.kills.len(), by_stack(&first.resident)), (1, vec![(1, 1), (2, 1)]));
        tally.replay(&[MemoryEvent::Ended(usage(1)), MemoryEvent::Freed(2)], &[]);
        let second = tally.close(&Reading::default(), MB);
        assert_eq!((second.kills.len(), total(&second.resident), total(&second.peak)), (0, 0, 0));
    }

    #[test]
    fn samples_that_lost_a_race_get_what_the_kernel_counts_beyond_the_others() {
        let (mut tally, mut events) = (Tally::new(1), vec![sampled(1, 1)]);
        events.extend((2..10).flat_map(|id| [sampled(id, 2), MemoryEvent::LostRace(id)]));
        tally.replay(&events, &[]);
        let mut close =
            |size| by_stack(&tally.close(&Reading { running: vec![usage(size)], ..Reading::default() }, MB).resident);
        assert_eq!(
            [close(5), close(3), close(5)],
            [vec![(1, 1), (2, 4)], vec![(1, 1), (2, 2)], vec![(0, 2), (1, 1), (2, 2)]]
        );
    }

    #[test]
    fn only_the_largest_of_very_many_ended_processes_are_kept() {
        let mut tally = Tally::new(1);
        let ended = |size| MemoryEvent::Ended(Usage { owner: Owner { started_ns: size, ..owner(0) }, ..usage(size) });
        tally.replay(&Vec::from_iter((1..=10_000).map(ended)), &[]);
        let statement = tally.close(&Reading::default(), MB);
        assert!(statement.has_left_out_ended && statement.accounts.len() == MOST_ENDED);
        assert!(statement.accounts.iter().all(|account| account.usage.anonymous > 7000 * MB));
    }
}
