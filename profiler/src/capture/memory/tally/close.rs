//! The end of an interval: from the levels and the kernel's figures to its rows.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use profiler_common::sources::memory::{Owner, Usage, pool};
use profiler_common::tables::RowKey;

use super::Tally;
use crate::capture::memory::account::{self, Account, Row, Samples, total};
use crate::capture::memory::ledger::{Ledger, ProcessId, process_of};
use crate::profile::{Charged, rest};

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

impl Tally {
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
        let accounts = cgroups.values().flat_map(|cgroup| &cgroup.accounts);
        self.ledgers[pool::PAGES]
            .keep_contested(&accounts.map(|it| (process_of(&it.usage.owner), total(&it.contested))).collect());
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
