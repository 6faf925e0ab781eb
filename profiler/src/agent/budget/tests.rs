use proptest::prelude::*;

use super::*;

const LIMIT_BYTES: u64 = 100 << 20;

fn fresh() -> Budget {
    Budget::new(0.01, LIMIT_BYTES)
}

fn spending(programs: &[(&'static str, f64)]) -> Spending {
    Spending { programs: programs.into(), stacks: [200.0, 0.0, 0.0], can_thin_waits: true, ..Spending::default() }
}

#[test]
fn a_source_that_no_rate_helps_is_named_and_sampling_is_spared() {
    let budget = fresh().after(&spending(&[("sampling", 0.0005), ("syscall", 0.05)]));
    assert_eq!((budget.divisors, budget.culprit), ([1; 3], Some("syscall")));
    assert_eq!(budget.after(&spending(&[("syscall", 0.001)])).culprit, None);
    let budget = fresh().after(&Spending { can_thin_waits: false, ..spending(&[("scheduler", 0.05)]) });
    assert_eq!((budget.divisors, budget.culprit), ([1; 3], Some("scheduler")));
}

#[test]
fn an_idle_target_keeps_its_rate() {
    let idle = Spending { userspace: 0.5, ..Spending::default() };
    let budget = fresh().after(&idle).after(&idle);
    assert_eq!((budget.divisors, budget.culprit), ([1; 3], Some(USERSPACE)));
}

#[test]
fn what_costs_most_is_thinned() {
    let divisors = |programs: [_; 2]| fresh().after(&spending(&programs)).divisors;
    assert_eq!(divisors([("sampling", 0.004), ("wall", 0.0195)]), [1, 10, 1]);
    assert_eq!(divisors([("sampling", 0.0195), ("scheduler", 0.004)]), [10, 1, 1]);
    assert_eq!(divisors([("sampling", 0.004), ("memory", 0.0195)]), [1, 1, 16]);
}

#[test]
fn userspace_is_thinned_once_its_cost_recurs_and_not_again_while_it_catches_up() {
    let naming = |wait_stacks| Spending { userspace: 0.02, stacks: [200.0, wait_stacks, 0.0], ..spending(&[]) };
    let once = fresh().after(&naming(1800.0));
    assert_eq!((once.spent, once.divisors), (0.02, [1; 3]));
    let twice = once.after(&naming(1800.0));
    assert_eq!([twice.divisors, twice.after(&naming(360.0)).divisors], [[1, 5, 1]; 2]);
}

#[test]
fn an_interval_that_lacks_windows_is_not_taken_for_calm() {
    let thinned = fresh().after(&spending(&[("wall", 0.058)]));
    let with = |share: f64| Spending { in_windows: Some(share), ..spending(&[("wall", 0.058 * share)]) };
    assert_eq!([0.0, 0.01, 0.06, 0.1].map(|share| thinned.after(&with(share)).divisors), [[1, 10, 1]; 4]);
}

#[test]
fn memory_that_is_not_of_stacks_is_named_and_costs_no_samples() {
    let over = Spending { resident_bytes: 2 * LIMIT_BYTES, ..spending(&[]) };
    let budget = fresh().after(&over).after(&over);
    assert_eq!((budget.divisors, budget.culprit), ([1; 3], Some(RSS)));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_cost_settles_within_the_budget_and_all_comes_back(loads in [0.0..1.0, 0.0..0.08, 0.0..0.01], fixed in 0.0..0.008) {
        let step = |budget: Budget, loads: [f64; LEVERS]| {
            let cost = |lever: usize| (PROGRAMS[lever][0], loads[lever] / f64::from(budget.divisors[lever]));
            let programs = [cost(SAMPLING), cost(WAITS), cost(PAGES), ("block", fixed)];
            budget.after(&Spending { stacks: [1e5 / f64::from(budget.divisors[SAMPLING]), 0.0, 0.0], ..spending(&programs) })
        };
        let mut budget = step(fresh(), loads);
        for _ in 0..5 {
            budget = step(budget, loads);
            prop_assert!(budget.spent <= budget.limit && budget.culprit.is_none());
        }
        prop_assert_eq!((0..7).fold(budget, |budget, _| step(budget, [0.0003; LEVERS])).divisors, [1; LEVERS]);
    }

    #[test]
    fn memory_settles_within_the_budget_and_the_rate_comes_back(full_bytes in 0..LIMIT_BYTES, base in 0..LIMIT_BYTES / 2) {
        let step = |budget: Budget, full_bytes: u64| {
            let stack_bytes = full_bytes / u64::from(budget.divisors[SAMPLING]);
            let stacks = [1e5 / f64::from(budget.divisors[SAMPLING]), 0.0, 0.0];
            budget.after(&Spending { stacks, resident_bytes: base + 6 * stack_bytes, stack_bytes, ..spending(&[]) })
        };
        let mut budget = (0..5).fold(fresh(), |budget, _| step(budget, full_bytes));
        for _ in 0..5 {
            budget = step(budget, full_bytes);
            prop_assert!(!budget.is_over_memory);
        }
        prop_assert_eq!((0..5).fold(budget, |budget, _| step(budget, 0)).divisors, [1; LEVERS]);
    }
}
