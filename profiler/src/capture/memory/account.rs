//! Making the sampled stacks add up to the kernel's own figures, with named rows for the rest.

use std::collections::BTreeMap;

use profiler_common::sources::memory::{IN_HUGE_PAGE, Usage};
use profiler_common::tables::RowKey;

use crate::profile::{Charged, rest};
use crate::proportion::divide;

/// Bytes of a stack or, with a `marker`, of the rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub key: RowKey,
    pub marker: Option<&'static str>,
    pub bytes: u64,
}

pub fn total(rows: &[Row]) -> u64 {
    rows.iter().map(|row| row.bytes).sum()
}

/// Scales `rows` so that they sum to `wanted`, unless they sum to nothing.
pub fn scale(rows: &mut [Row], wanted: u64) {
    let all = total(rows);
    if all > 0 {
        let parts = Vec::from_iter(divide(wanted, all, rows.iter().map(|row| row.bytes)));
        rows.iter_mut().zip(parts).for_each(|(row, part)| row.bytes = part);
    }
}

/// How far samples that stand for `bytes` may be off by chance: three standard errors, but at most a seventh.
fn sampling_error(bytes: u64, gap: u64) -> u64 {
    ((3.0 * (bytes as f64 * gap as f64).sqrt()) as u64).min(bytes / 7)
}

/// What the samples of one process stand for. See [`super::ledger::Level`].
#[derive(Default)]
pub struct Samples {
    pub stacks: Vec<Row>,
    pub contested: Vec<Row>,
}

/// The resident bytes of one process.
#[derive(Debug)]
pub struct Account {
    pub usage: Usage,
    pub has_ended: bool,
    /// What its samples stand for, and its stacks once they have been fitted to the kernel's count.
    pub sampled: u64,
    pub stacks: Vec<Row>,
    /// The part of its stacks that comes from samples which lost the race for their pages.
    pub contested: Vec<Row>,
    /// Its other anonymous memory.
    pub before: u64,
    inherited: u64,
    unattributed: u64,
    file: u64,
    shared: u64,
}

impl Account {
    /// At most `before` of the process's bytes were resident before the capture. Samples are `gap` bytes apart.
    ///
    /// It also gives the stacks of the pages that the process has touched and no longer has. After a fork, a child may have them.
    pub fn new(usage: Usage, has_ended: bool, samples: Samples, before: u64, gap: u64) -> (Self, Vec<Row>) {
        let (Samples { mut stacks, mut contested }, mut surplus) = (samples, Vec::new());
        let raw = total(&stacks);
        let anonymous = if usage.is_counted == 0 { raw } else { usage.anonymous };
        // Only the kernel's count tells how much the winners of races have mapped.
        let won = total(&contested).min(anonymous.saturating_sub(before).saturating_sub(raw));
        scale(&mut contested, won);
        stacks.extend(&contested);
        let sampled = raw + won;
        // The kernel knows exactly how much the process has grown, and samples only estimate that. Unless the two differ by more than
        // chance explains, the exact figure is the one to divide among the stacks.
        let (grown, error) = (anonymous.saturating_sub(before), sampling_error(sampled, gap));
        let in_stacks = if sampled.abs_diff(grown) <= error { grown } else { sampled.min(anonymous) };
        if sampled > anonymous + error && !has_ended {
            surplus.clone_from(&stacks);
            scale(&mut surplus, sampled - anonymous);
        }
        if sampled > anonymous + error && has_ended {
            // It may have given back parts of huge pages since the last check.
            stacks.sort_unstable_by_key(|row| row.key.page == IN_HUGE_PAGE);
            let first_huge = stacks.partition_point(|row| row.key.page != IN_HUGE_PAGE);
            let (small, huge) = stacks.split_at_mut(first_huge);
            scale(huge, anonymous.saturating_sub(total(small)));
        }
        scale(&mut stacks, in_stacks);
        let before = before.min(anonymous - in_stacks);
        let other = anonymous - in_stacks - before;
        let (inherited, unattributed) = if usage.is_fork != 0 { (other, 0) } else { (0, other) };
        let (file, shared) = (usage.file, usage.shared);
        (
            Self { usage, has_ended, sampled: raw, stacks, contested, before, inherited, unattributed, file, shared },
            surplus,
        )
    }

    /// Takes stacks from `surplus` in place of what it has inherited, as far as that goes.
    pub fn adopt(&mut self, surplus: &mut Vec<Row>) {
        let RowKey { pid, comm, process, .. } = self.usage.owner.key;
        // Nothing says which child has which page. Whole rows are taken, since a share of each for each child would be very many.
        while self.inherited > 0
            && !self.has_ended
            && let Some(row) = surplus.pop()
        {
            let bytes = row.bytes.min(self.inherited);
            surplus.extend((bytes < row.bytes).then(|| Row { bytes: row.bytes - bytes, ..row }));
            self.stacks.push(Row { key: RowKey { pid, comm, process, ..row.key }, bytes, ..row });
            self.inherited -= bytes;
        }
    }

    pub fn named_rows(&self) -> impl Iterator<Item = Row> {
        let key = RowKey { comm: self.usage.owner.key.process, ..self.usage.owner.key };
        let all = [
            (rest::BEFORE, self.before),
            (rest::INHERITED, self.inherited),
            (rest::UNATTRIBUTED, self.unattributed),
            (rest::FILE, self.file),
            (rest::SHARED, self.shared),
        ];
        all.into_iter().filter(|&(_, bytes)| bytes > 0).map(move |(marker, bytes)| Row {
            key,
            marker: Some(marker),
            bytes,
        })
    }
}

/// Has the running processes of a cgroup add up to what is `charged` to it, and gives the rows that belong to no process.
/// `in_other_stacks` is what the stacks of processes that have ended still hold there.
///
/// A page that several processes map is in the count of each, and is charged only once, perhaps to another cgroup. So their named
/// rows are cut down where they exceed the cgroup's figure.
pub fn fit_to_cgroup(id: u64, charged: &Charged, accounts: &mut [Account], in_other_stacks: u64) -> Vec<Row> {
    let mut running: Vec<_> = accounts.iter_mut().filter(|account| !account.has_ended).collect();
    let in_stacks = in_other_stacks + running.iter().map(|account| total(&account.stacks)).sum::<u64>();
    // Gives what is left of `room` once these parts fit in it.
    let mut fit = |room: u64, part: fn(&mut Account) -> &mut u64| {
        let parts: Vec<_> = running.iter_mut().map(|account| *part(account)).collect();
        let all = parts.iter().sum();
        if all > room {
            running.iter_mut().zip(divide(room, all, parts.into_iter())).for_each(|(it, bytes)| *part(it) = bytes);
        }
        room.saturating_sub(all)
    };
    let room = fit(charged.anonymous.saturating_sub(in_stacks), |account| &mut account.before);
    let room = fit(room, |account| &mut account.unattributed);
    fit(room, |account| &mut account.inherited);
    let mut rows = BTreeMap::from([
        (rest::FILE, fit(charged.file, |account| &mut account.file)),
        (rest::SHARED, fit(charged.shared, |account| &mut account.shared)),
        (rest::KERNEL, charged.kernel),
    ]);
    let named: u64 = running.iter().flat_map(|account| account.named_rows()).map(|row| row.bytes).sum();
    rows.insert(rest::UNATTRIBUTED, charged.total.saturating_sub(in_stacks + named + rows.values().sum::<u64>()));
    let key = RowKey { cgroup: id, ..RowKey::default() };
    rows.into_iter()
        .filter(|&(_, bytes)| bytes > 0)
        .map(|(marker, bytes)| Row { key, marker: Some(marker), bytes })
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const GAP: u64 = 128 << 10;

    fn account(anonymous: u64, file: u64, stacks: &[u64], before: u64, is_fork: bool) -> (Account, Vec<Row>) {
        let usage = Usage { anonymous, file, is_counted: 1, is_fork: is_fork.into(), ..Usage::default() };
        let row = |&bytes| Row { key: RowKey::default(), marker: None, bytes };
        Account::new(
            usage,
            false,
            Samples { stacks: stacks.iter().map(row).collect(), contested: Vec::new() },
            before,
            GAP,
        )
    }

    fn whole(account: &Account) -> u64 {
        total(&account.stacks) + account.named_rows().map(|row| row.bytes).sum::<u64>()
    }

    #[test]
    fn samples_are_fitted_to_the_kernels_count_only_within_chance() {
        let in_stacks =
            |anonymous: u64| total(&account(anonymous << 20, 0, &[100 << 20], 50 << 20, false).0.stacks) >> 20;
        assert_eq!([155, 145, 200, 120, 60].map(in_stacks), [105, 95, 100, 100, 60]);
    }

    #[test]
    fn a_child_gets_the_stacks_of_the_pages_that_its_parent_has_replaced() {
        let (parent, mut surplus) = account(100 << 20, 0, &[100 << 20, 100 << 20], 0, false);
        let (mut child, _) = account(100 << 20, 0, &[], 0, true);
        child.adopt(&mut surplus);
        assert_eq!([&parent, &child].map(|it| total(&it.stacks) >> 20), [100, 100]);
        assert_eq!((child.named_rows().count(), surplus.len()), (0, 0));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_rows_of_a_process_and_of_a_cgroup_add_up(
            processes in prop::collection::vec((any::<[u32; 3]>(), prop::collection::vec(0..1u64 << 30, 0..5), any::<bool>()), 1..5),
            parts: [u32; 4],
        ) {
            let (mut accounts, mut surplus) = (Vec::new(), Vec::new());
            for ([anonymous, file, before], stacks, is_fork) in processes {
                let (mut own, more) = account(anonymous.into(), file.into(), &stacks, before.into(), is_fork);
                own.adopt(&mut surplus);
                prop_assert_eq!(whole(&own), u64::from(anonymous) + u64::from(file));
                surplus.extend(more);
                accounts.push(own);
            }
            let [more, file, kernel, other] = parts.map(u64::from);
            let anonymous = more + accounts.iter().map(|it| total(&it.stacks)).sum::<u64>();
            let charged = Charged { total: anonymous + file + kernel + other, anonymous, file, kernel, ..Charged::default() };
            let rows = fit_to_cgroup(1, &charged, &mut accounts, 0);
            prop_assert_eq!(total(&rows) + accounts.iter().map(whole).sum::<u64>(), charged.total);
        }
    }
}
