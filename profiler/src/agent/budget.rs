//! The overhead budget: from what an interval cost to the sampling rate of the next.

/// In place of a kind of program: the agent's processes.
pub const USERSPACE: &str = "userspace";
/// The costs that fall with the sampling rate. Every wait and every switch is handled, whatever the rate.
const FOLLOW_RATE: [&str; 3] = ["sampling", "tracepoints", USERSPACE];
/// The part of the budget that a change of rate aims for, so that noise does not undo it.
const AIM: f64 = 0.6;
/// The part of the budget that sampling may always have. Cutting that would blind the agent and save next to nothing.
const SPARED: f64 = 0.1;
/// Samples a second, over all CPUs, below which the rate is not lowered.
const FEWEST_SAMPLES: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    /// This and `spent` are shares of the watched CPUs' time.
    pub limit: f64,
    pub spent: f64,
    /// What the planned rate is divided by.
    pub divisor: u32,
    /// The largest cost, while a lower rate does not bring the total within the limit.
    pub culprit: Option<&'static str>,
}

impl Budget {
    pub fn new(limit: f64) -> Self {
        Self { limit, spent: 0.0, divisor: 1, culprit: None }
    }

    /// The state after an interval with these costs.
    pub fn after(self, costs: &[(&'static str, f64)], samples_per_second: f64) -> Self {
        let spent: f64 = costs.iter().map(|(_, cost)| cost).sum();
        let variable: f64 = costs.iter().filter(|(name, _)| FOLLOW_RATE.contains(name)).map(|(_, cost)| cost).sum();
        let (over, now) = (spent > self.limit, f64::from(self.divisor));
        // Rarer samples find colder caches, and some of the process's cost is fixed, so a cut can fall short.
        let aim = if over && self.spent > self.limit { AIM / 3.0 } else { AIM };
        let room = (self.limit * aim - (spent - variable)).max(self.limit * SPARED);
        let fitting = (now * variable / room).ceil();
        let divisor = if over {
            fitting.min(now * samples_per_second / FEWEST_SAMPLES).max(now)
        } else {
            // A quiet interval may be a lull, so the rate comes back in steps.
            fitting.max((now / 4.0).ceil()).min(now)
        } as u32;
        let hopeless = divisor == self.divisor || spent - variable > self.limit;
        let largest = costs.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|&(name, _)| name);
        Self { spent, divisor, culprit: largest.filter(|_| over && (hopeless || self.spent > self.limit)), ..self }
    }

    /// What a reader of the figures should know. The text holds still while the state does.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let slowed = (self.divisor > 1)
            .then(|| format!("sampling at 1/{} of the rate, to keep within --max-overhead; totals hold", self.divisor));
        let blamed = self.culprit.map(|culprit| {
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
        slowed.into_iter().chain(blamed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_source_that_no_rate_helps_is_named_and_sampling_is_spared() {
        let budget = Budget::new(0.01).after(&[("sampling", 0.0005), ("syscall", 0.05)], 200.0);
        assert_eq!((budget.divisor, budget.culprit), (1, Some("syscall")));
        assert_eq!(budget.after(&[("syscall", 0.001)], 200.0).culprit, None);
    }

    #[test]
    fn an_idle_target_keeps_its_rate() {
        let budget = Budget::new(0.01).after(&[(USERSPACE, 0.5)], 0.0);
        assert_eq!((budget.divisor, budget.culprit), (1, Some(USERSPACE)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_rate_settles_within_the_budget_and_comes_back(load in 0.0..1.0, fixed in 0.0..0.008) {
            let step = |budget: Budget, load: f64| {
                let divisor = f64::from(budget.divisor);
                budget.after(&[("sampling", load / divisor), ("scheduler", fixed)], 1e5 / divisor)
            };
            let mut budget = step(Budget::new(0.01), load);
            for _ in 0..5 {
                budget = step(budget, load);
                prop_assert!(budget.spent <= budget.limit && budget.culprit.is_none());
            }
            prop_assert_eq!((0..6).fold(budget, |budget, _| step(budget, 0.0005)).divisor, 1);
        }
    }
}
