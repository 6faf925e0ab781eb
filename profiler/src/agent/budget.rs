//! The budgets of CPU time and of memory: from what an interval cost to how much is thinned in the next.

use crate::profile::Profile;

/// In place of a kind of program: the CPU time of the agent's processes, and their memory.
const USERSPACE: &str = "userspace";
const RSS: &str = "rss";
/// The programs whose cost falls with the sampling rate, and those whose cost falls with the time for which waits are timed.
const OF_SAMPLING: [&str; 2] = ["sampling", "tracepoints"];
const OF_WAITS: [&str; 2] = ["scheduler", "wall"];
/// The part of the budget that a change aims for, so that noise does not undo it.
const AIM: f64 = 0.6;
/// The part of the budget that may always be spent. Cutting that would blind the agent and save next to nothing.
const SPARED: f64 = 0.1;
/// The cheaper of sampling and waits is left alone if it takes at most this part of the room for both.
const LEFT_ALONE: f64 = 0.75;
/// Samples a second, over all CPUs, below which the rate is not lowered.
const FEWEST_SAMPLES: f64 = 5.0;
const LARGEST_WAIT_DIVISOR: f64 = 256.0;
/// If an interval's stacks take less of the memory than one part in this, fewer of them would not help.
const NEGLIGIBLE_STACKS: u64 = 64;

/// What an interval has cost.
#[derive(Default)]
pub struct Spending {
    /// Shares of the watched CPUs' time: by kind of program, and of the agent's processes.
    pub programs: Vec<(&'static str, f64)>,
    pub userspace: f64,
    /// A second, the samples of events; and the stacks of waits, unless waits cannot be thinned.
    pub samples: f64,
    pub wait_stacks: Option<f64>,
    /// The memory of the agent's processes, and what the interval's stacks took.
    pub resident_bytes: u64,
    pub stack_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Budget {
    /// This and `spent` are shares of the watched CPUs' time.
    pub limit: f64,
    pub spent: f64,
    /// The part of `spent` that was in userspace, and whether what recurs of `spent` was over the limit.
    userspace: f64,
    is_over: bool,
    pub limit_bytes: u64,
    pub is_over_memory: bool,
    /// What the planned rate is divided by, and the least that memory allows for that.
    pub divisor: u32,
    divisor_for_memory: u32,
    /// What the time for which waits are timed is divided by.
    pub wait_divisor: u32,
    /// The largest cost, while thinning does not bring the total within the limit.
    pub culprit: Option<&'static str>,
}

/// A cost that can be thinned.
#[derive(Clone, Copy)]
struct Lever {
    divisor: f64,
    largest_divisor: f64,
    /// What it would cost with a divisor of 1.
    full_cost: f64,
}

impl Lever {
    fn new(divisor: u32, largest_divisor: f64, cost: f64) -> Self {
        Self { divisor: divisor.into(), largest_divisor, full_cost: cost * f64::from(divisor) }
    }

    /// The divisor with which it shares `room` with the `other`.
    fn next_divisor(self, other: Self, room: f64, is_over: bool) -> u32 {
        let own_room = match self.full_cost.min(other.full_cost) <= room * LEFT_ALONE {
            true if self.full_cost <= other.full_cost => room,
            true => room - other.full_cost,
            false => room / 2.0,
        };
        let fitting = (self.full_cost / own_room).ceil();
        if is_over {
            fitting.min(self.largest_divisor).max(self.divisor) as u32
        } else {
            // A quiet interval may be a lull, so it comes back in steps.
            fitting.max((self.divisor / 4.0).ceil()).min(self.divisor) as u32
        }
    }
}

impl Budget {
    pub fn new(limit: f64, limit_bytes: u64) -> Self {
        Self { limit, limit_bytes, divisor: 1, divisor_for_memory: 1, wait_divisor: 1, ..Self::default() }
    }

    /// The state after an interval.
    pub fn after(self, spending: &Spending) -> Self {
        let Spending { programs, samples, wait_stacks, .. } = spending;
        // Reading a new file or loading a runtime's step is done once, and no thinning makes it cheaper. So userspace counts with
        // what it has cost in two intervals in a row.
        let userspace = spending.userspace.min(self.userspace);
        let sum = |names: [&str; 2]| programs.iter().filter(|it| names.contains(&it.0)).map(|it| it.1).sum::<f64>();
        // Userspace works mostly on stacks, wherever they come from.
        let for_waits = wait_stacks.map_or(0.0, |stacks| userspace * stacks / (stacks + samples).max(1.0));
        let (of_sampling, of_waits) =
            (sum(OF_SAMPLING) + userspace - for_waits, wait_stacks.map_or(0.0, |_| sum(OF_WAITS) + for_waits));
        let in_kernel = programs.iter().map(|(_, cost)| cost).sum::<f64>();
        let (is_over, was_over) = (in_kernel + userspace > self.limit, self.is_over);
        let fixed = in_kernel + userspace - of_sampling - of_waits;

        // Rarer samples find colder caches, and some of the process's cost is fixed, so a cut can fall short.
        let aim = if is_over && was_over { AIM / 3.0 } else { AIM };
        let room = (self.limit * aim - fixed).max(self.limit * SPARED);
        let sampling = Lever::new(self.divisor, f64::from(self.divisor) * samples / FEWEST_SAMPLES, of_sampling);
        let waits = Lever::new(self.wait_divisor, LARGEST_WAIT_DIVISOR, of_waits);
        let divisor_for_memory = self.next_divisor_for_memory(spending, sampling.largest_divisor as u32);
        let divisor = sampling.next_divisor(waits, room, is_over).max(divisor_for_memory);
        let wait_divisor = waits.next_divisor(sampling, room, is_over);

        let is_hopeless = (divisor, wait_divisor) == (self.divisor, self.wait_divisor) || fixed > self.limit;
        let costs = programs.iter().copied().chain([(USERSPACE, userspace)]);
        let largest = costs.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| is_over && (is_hopeless || was_over));
        let is_over_memory = spending.resident_bytes > self.limit_bytes;
        let stays_over_memory = is_over_memory && self.is_over_memory && divisor <= self.divisor;
        let culprit = largest.map(|(name, _)| name).or(stays_over_memory.then_some(RSS));
        let (spent, userspace) = (in_kernel + spending.userspace, spending.userspace);
        Self { spent, userspace, is_over, is_over_memory, divisor, divisor_for_memory, wait_divisor, culprit, ..self }
    }

    fn next_divisor_for_memory(&self, spending: &Spending, largest: u32) -> u32 {
        let Spending { resident_bytes, stack_bytes, .. } = *spending;
        // After one interval over the limit, the agent has only let go of what it can do without.
        if resident_bytes > self.limit_bytes && self.is_over_memory && stack_bytes > self.limit_bytes / NEGLIGIBLE_STACKS {
            self.divisor.saturating_mul(2).min(largest).max(self.divisor_for_memory)
        } else if resident_bytes.saturating_add(stack_bytes.saturating_mul(8)) < self.limit_bytes {
            // Twice the stacks would fit, with those of the page's last minute.
            self.divisor_for_memory.div_ceil(2)
        } else {
            self.divisor_for_memory
        }
    }

    /// What a reader of the figures should know. The text holds still while the state does.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let flag = if self.divisor == self.divisor_for_memory { "--max-memory" } else { "--max-overhead" };
        let slowed = (self.divisor > 1)
            .then(|| format!("sampling at 1/{} of the rate, to keep within {flag}; totals hold", self.divisor));
        let thinned = (self.wait_divisor > 1).then(|| {
            let (start, divisor) = (Profile::WAITS_THINNED, self.wait_divisor);
            format!("{start}: they are timed for 1/{divisor} of the time and scaled up, to keep within --max-overhead")
        });
        let shed = self.is_over_memory.then(|| {
            "the agent is over --max-memory, so it keeps no names between intervals, and less for its page".into()
        });
        let blamed = self.culprit.filter(|&culprit| culprit != RSS).map(|culprit| {
            let (what, remedy) = match culprit {
                USERSPACE => ("the agent's own process", "scrape and export less often"),
                "sampling" | "tracepoints" => ("the events of -e", "choose rarer ones"),
                "scheduler" => ("context switches, for runq, offcpu or a group's members", "leave those out"),
                _ => ("a source of --latency", "narrow it or leave it out"),
            };
            format!(
                "a lower rate is not enough for --max-overhead: the largest cost is `{culprit}`, {what}; {remedy}, or \
                 raise the budget"
            )
        });
        [slowed, thinned, shed, blamed].into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LIMIT_BYTES: u64 = 100 << 20;

    fn fresh() -> Budget {
        Budget::new(0.01, LIMIT_BYTES)
    }

    fn spending(programs: &[(&'static str, f64)]) -> Spending {
        Spending { programs: programs.into(), samples: 200.0, wait_stacks: Some(0.0), ..Spending::default() }
    }

    #[test]
    fn a_source_that_no_rate_helps_is_named_and_sampling_is_spared() {
        let budget = fresh().after(&spending(&[("sampling", 0.0005), ("syscall", 0.05)]));
        assert_eq!((budget.divisor, budget.wait_divisor, budget.culprit), (1, 1, Some("syscall")));
        assert_eq!(budget.after(&spending(&[("syscall", 0.001)])).culprit, None);
        let budget = fresh().after(&Spending { wait_stacks: None, ..spending(&[("scheduler", 0.05)]) });
        assert_eq!((budget.wait_divisor, budget.culprit), (1, Some("scheduler")));
    }

    #[test]
    fn an_idle_target_keeps_its_rate() {
        let idle = Spending { userspace: 0.5, ..Spending::default() };
        let budget = fresh().after(&idle).after(&idle);
        assert_eq!((budget.divisor, budget.culprit), (1, Some(USERSPACE)));
    }

    #[test]
    fn what_costs_most_is_thinned() {
        let divisors = |spending: Spending| (fresh().after(&spending).divisor, fresh().after(&spending).wait_divisor);
        assert_eq!(divisors(spending(&[("sampling", 0.004), ("wall", 0.0195)])), (1, 10));
        assert_eq!(divisors(spending(&[("sampling", 0.0195), ("scheduler", 0.004)])), (10, 1));
    }

    #[test]
    fn userspace_is_thinned_once_its_cost_recurs() {
        let naming = Spending { userspace: 0.02, wait_stacks: Some(1800.0), ..spending(&[]) };
        let once = fresh().after(&naming);
        assert_eq!((once.spent, once.divisor, once.wait_divisor), (0.02, 1, 1));
        assert_eq!((once.after(&naming).divisor, once.after(&naming).wait_divisor), (1, 5));
    }

    #[test]
    fn memory_that_is_not_of_stacks_is_named_and_costs_no_samples() {
        let over = Spending { resident_bytes: 2 * LIMIT_BYTES, ..spending(&[]) };
        let budget = fresh().after(&over).after(&over);
        assert_eq!((budget.divisor, budget.culprit), (1, Some(RSS)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_rate_settles_within_the_budget_and_comes_back(load in 0.0..1.0, waits in 0.0..0.1, fixed in 0.0..0.008) {
            let step = |budget: Budget, load: f64, waits: f64| {
                let (divisor, wait_divisor) = (f64::from(budget.divisor), f64::from(budget.wait_divisor));
                let programs = [("sampling", load / divisor), ("wall", waits / wait_divisor), ("block", fixed)];
                budget.after(&Spending { samples: 1e5 / divisor, ..spending(&programs) })
            };
            let mut budget = step(fresh(), load, waits);
            for _ in 0..5 {
                budget = step(budget, load, waits);
                prop_assert!(budget.spent <= budget.limit && budget.culprit.is_none());
            }
            let calm = (0..6).fold(budget, |budget, _| step(budget, 0.0005, 0.0004));
            prop_assert_eq!((calm.divisor, calm.wait_divisor), (1, 1));
        }

        #[test]
        fn memory_settles_within_the_budget_and_the_rate_comes_back(full_bytes in 0..LIMIT_BYTES, base in 0..LIMIT_BYTES / 2) {
            let step = |budget: Budget, full_bytes: u64| {
                let stack_bytes = full_bytes / u64::from(budget.divisor);
                let samples = 1e5 / f64::from(budget.divisor);
                budget.after(&Spending { samples, resident_bytes: base + 6 * stack_bytes, stack_bytes, ..spending(&[]) })
            };
            let mut budget = (0..5).fold(fresh(), |budget, _| step(budget, full_bytes));
            for _ in 0..5 {
                budget = step(budget, full_bytes);
                prop_assert!(!budget.is_over_memory);
            }
            prop_assert_eq!((0..5).fold(budget, |budget, _| step(budget, 0)).divisor, 1);
        }
    }
}
