//! Events whose right answer is known, from the replay to the rows.

use std::collections::BTreeMap;

use profiler_common::sources::memory::{Owner, Sample};

use super::*;
use crate::capture::memory::account::total;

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
    tally
        .replay(&[&events[..], &[MemoryEvent::Void(3), MemoryEvent::Void(4)]].concat(), &[(5, verdict::NOT_ANONYMOUS)]);
    (0..2).for_each(|_| tally.replay(&[], &[(1, verdict::ABSENT)]));
    let statement = tally.close(&Reading { running: vec![usage(0)], ..Reading::default() }, MB);
    assert_eq!((total(&statement.resident), by_stack(&statement.peak)), (0, vec![(1, 2)]));
}

#[test]
fn pages_of_files_leave_the_peak_when_a_later_drain_finds_them_out() {
    let mut tally = Tally::new(1);
    // 3 is not mapped yet at its first check, and 4 and 5 come after the last one. 6 is in no peak.
    tally.replay(
        &[sampled(1, 1), sampled(2, 1), sampled(3, 2), sampled(4, 2), sampled(5, 2)],
        &[(3, verdict::UNMAPPED)],
    );
    tally.replay(&[MemoryEvent::Freed(2), sampled(6, 1)], &[]);
    tally.replay(&[MemoryEvent::Void(4)], &[3, 5, 6].map(|id| (id, verdict::NOT_ANONYMOUS)));
    assert_eq!(tally.dropped.len(), 4);
    let statement = tally.close(&Reading { running: vec![usage(1)], ..Reading::default() }, MB);
    assert_eq!([by_stack(&statement.resident), by_stack(&statement.peak)], [[(1, 1)], [(1, 2)]]);
}

#[test]
fn a_true_peak_is_not_hidden_by_an_earlier_one_of_file_pages() {
    let mut tally = Tally::new(1);
    tally.replay(&[sampled(1, 2), sampled(2, 2), sampled(3, 2)], &[]);
    let spike = [sampled(4, 1), sampled(5, 1), MemoryEvent::Freed(4), MemoryEvent::Freed(5)];
    tally.replay(&spike, &[1, 2, 3].map(|id| (id, verdict::NOT_ANONYMOUS)));
    let statement = tally.close(&Reading { running: vec![usage(0)], ..Reading::default() }, MB);
    assert_eq!(by_stack(&statement.peak), [(1, 2)]);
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
