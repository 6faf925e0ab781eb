//! The budgets of CPU time and of memory: from what an interval cost to how much is thinned in the next.
//!
//! There are three *levers*, each with a divisor: the sampling rate, the time for which waits are timed, and the rate at which pages
//! are sampled.

#[cfg(test)]
mod tests;

use crate::profile::Profile;

pub const SAMPLING: usize = 0;
pub const WAITS: usize = 1;
pub const PAGES: usize = 2;
pub const LEVERS: usize = 3;
/// By lever, the kinds of program whose cost it lowers.
const PROGRAMS: [&[&str]; LEVERS] = [&["sampling", "tracepoints"], &["scheduler", "wall"], &["memory"]];

/// In place of a kind of program: the CPU time of the agent's processes, and their memory.
const USERSPACE: &str = "userspace";
const RSS: &str = "rss";
/// The part of the budget that a change aims for, so that noise does not undo it.
const AIM: f64 = 0.6;
/// The part of the budget that may always be spent. Cutting that would blind the agent and save next to nothing.
const SPARED: f64 = 0.1;
/// A lever is left alone if it takes at most this part of the room that it shares with dearer ones.
const LEFT_ALONE: f64 = 0.75;
/// An interval with less than this part of its windows does not tell what waits cost.
const LEAST_TELLING: f64 = 0.5;
/// Samples a second, over all CPUs, below which the rate is not lowered.
const FEWEST_SAMPLES: f64 = 5.0;
const LARGEST_WAIT_DIVISOR: f64 = 256.0;
const LARGEST_PAGE_DIVISOR: f64 = 32.0;
/// If an interval's stacks take less of the memory than one part in this, fewer of them would not help.
const NEGLIGIBLE_STACKS: u64 = 64;

/// What an interval has cost.
#[derive(Default)]
pub struct Spending {
    /// Shares of the watched CPUs' time: by kind of program, and of the agent's processes.
    pub programs: Vec<(&'static str, f64)>,
    pub userspace: f64,
    /// By lever, the stacks in a second.
    pub stacks: [f64; LEVERS],
    pub can_thin_waits: bool,
    /// If they are thinned, the share of the interval for which they were timed.
    pub in_windows: Option<f64>,
    /// The memory of the agent's processes, and what the interval's stacks took.
    pub resident_bytes: u64,
    pub stack_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Budget {
    /// This and `spent` are shares of the watched CPUs' time.
    pub limit: f64,
    pub spent: f64,
    /// The part of `spent` that was in userspace, and the stacks in a second.
    userspace: f64,
    stacks: f64,
    /// What is likely to recur of `spent` was over the limit.
    is_over: bool,
    pub limit_bytes: u64,
    pub is_over_memory: bool,
    /// By lever.
    pub divisors: [u32; LEVERS],
    /// The least divisor of the sampling rate that `limit_bytes` allows.
    divisor_for_memory: u32,
    /// The largest cost, while thinning does not bring the total within the limit.
    pub culprit: Option<&'static str>,
}

impl Budget {
    pub fn new(limit: f64, limit_bytes: u64) -> Self {
        Self { limit, limit_bytes, divisors: [1; LEVERS], divisor_for_memory: 1, ..Self::default() }
    }

    /// The state after an interval.
    pub fn after(self, spending: &Spending) -> Self {
        let stacks = spending.stacks.iter().sum::<f64>();
        let in_kernel = spending.programs.iter().map(|(_, cost)| cost).sum::<f64>();
        let userspace = self.recurring_userspace(spending.userspace, stacks);
        let is_over = in_kernel + userspace > self.limit;
        // Only what recurs is a reason to thin, but all that was spent is a reason not to stop.
        let counted = if is_over { userspace } else { spending.userspace };
        let costs = costs_by_lever(spending, counted);
        let fixed = in_kernel + counted - costs.iter().sum::<f64>();

        let for_sampling = f64::from(self.divisors[SAMPLING]) * spending.stacks[SAMPLING] / FEWEST_SAMPLES;
        let mut divisors = match is_over {
            true => self.raised(costs, fixed, [for_sampling, LARGEST_WAIT_DIVISOR, LARGEST_PAGE_DIVISOR]),
            false => self.lowered(costs, fixed, spending.in_windows),
        };
        let divisor_for_memory = self.next_divisor_for_memory(spending, for_sampling as u32);
        divisors[SAMPLING] = divisors[SAMPLING].max(divisor_for_memory);
        divisors[PAGES] = divisors[PAGES].next_power_of_two();

        let is_hopeless = divisors == self.divisors || fixed > self.limit || self.is_over;
        let all = spending.programs.iter().copied().chain([(USERSPACE, userspace)]);
        let largest = all.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| is_over && is_hopeless);
        let is_over_memory = spending.resident_bytes > self.limit_bytes;
        let stays_over_memory = is_over_memory && self.is_over_memory && divisors[SAMPLING] <= self.divisors[SAMPLING];
        let culprit = largest.map(|(name, _)| name).or(stays_over_memory.then_some(RSS));
        let (spent, userspace) = (in_kernel + spending.userspace, spending.userspace);
        Self { spent, userspace, stacks, is_over, is_over_memory, divisors, divisor_for_memory, culprit, ..self }
    }

    /// What userspace is likely to cost in the next interval, if it has cost so much in this one, which had so many `stacks`.
    fn recurring_userspace(&self, cost: f64, stacks: f64) -> f64 {
        // Reading a new file or loading a runtime's step is done once, and no thinning makes it cheaper.
        let twice = cost.min(self.userspace);
        // The stacks that were named in this interval are those of the last.
        if stacks < self.stacks { twice * stacks / self.stacks } else { twice }
    }

    /// The levers, cheapest first, each with what it would cost if it were not thinned.
    fn by_full_cost(&self, costs: [f64; LEVERS]) -> [(usize, f64); LEVERS] {
        let mut levers = std::array::from_fn(|lever| (lever, costs[lever] * f64::from(self.divisors[lever])));
        levers.sort_by(|a: &(usize, f64), b| a.1.total_cmp(&b.1));
        levers
    }

    /// The divisors with which the levers fit beside the `fixed` cost. The dearest are thinned most.
    fn raised(&self, costs: [f64; LEVERS], fixed: f64, largest: [f64; LEVERS]) -> [u32; LEVERS] {
        // Rarer samples find colder caches, and some of the process's cost is fixed, so a cut can fall short.
        let aim = if self.is_over { AIM / 2.0 } else { AIM };
        let (mut room, mut divisors) = ((self.limit * aim - fixed).max(self.limit * SPARED), self.divisors);
        for (done, (lever, full_cost)) in self.by_full_cost(costs).into_iter().enumerate() {
            let share = if full_cost <= room * LEFT_ALONE { room } else { room / (LEVERS - done) as f64 };
            divisors[lever] = divisors[lever].max((full_cost / share).ceil().min(largest[lever]) as u32);
            room -= (full_cost / f64::from(divisors[lever])).min(share);
        }
        divisors
    }

    /// The divisors with which the levers take up the room that there is, the cheapest first.
    fn lowered(&self, mut costs: [f64; LEVERS], fixed: f64, in_windows: Option<f64>) -> [u32; LEVERS] {
        let mut divisors = self.divisors;
        // Windows fall at random, so an interval may have less than its share of them, and then seems cheap.
        let of_its_share = in_windows.map_or(1.0, |share| share * f64::from(divisors[WAITS])).min(1.0);
        if of_its_share < LEAST_TELLING {
            return divisors;
        }
        costs[WAITS] /= of_its_share;
        for (lever, full_cost) in self.by_full_cost(costs) {
            let others = fixed + costs.iter().sum::<f64>() - costs[lever];
            let fitting = full_cost / (self.limit * AIM - others).max(self.limit * SPARED / LEVERS as f64);
            // A quiet interval may be a lull, so it comes back in steps.
            divisors[lever] = (fitting.ceil() as u32).clamp(divisors[lever].div_ceil(4), divisors[lever]);
            costs[lever] = full_cost / f64::from(divisors[lever]);
        }
        divisors
    }

    fn next_divisor_for_memory(&self, spending: &Spending, largest: u32) -> u32 {
        let Spending { resident_bytes, stack_bytes, .. } = *spending;
        // After one interval over the limit, the agent has only let go of what it can do without.
        if resident_bytes > self.limit_bytes
            && self.is_over_memory
            && stack_bytes > self.limit_bytes / NEGLIGIBLE_STACKS
        {
            self.divisors[SAMPLING].saturating_mul(2).min(largest).max(self.divisor_for_memory)
        } else if resident_bytes.saturating_add(stack_bytes.saturating_mul(8)) < self.limit_bytes {
            // Twice the stacks would fit, with those of the page's last minute.
            self.divisor_for_memory.div_ceil(2)
        } else {
            self.divisor_for_memory
        }
    }

    /// What a reader of the figures should know. The text holds still while the state does.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let [rate, waits, pages] = self.divisors;
        let flag = if rate == self.divisor_for_memory { "--max-memory" } else { "--max-overhead" };
        let slowed =
            (rate > 1).then(|| format!("sampling at 1/{rate} of the rate, to keep within {flag}; totals hold"));
        let thinned = (waits > 1).then(|| {
            let start = Profile::WAITS_THINNED;
            format!("{start}: they are timed for 1/{waits} of the time and scaled up, to keep within --max-overhead")
        });
        let spaced = (pages > 1)
            .then(|| format!("sampling memory at 1/{pages} of the rate, to keep within --max-overhead; totals hold"));
        let shed = self.is_over_memory.then(|| {
            "the agent is over --max-memory, so it keeps no names between intervals, and less for its page".into()
        });
        let blamed = self.culprit.filter(|&culprit| culprit != RSS).map(|culprit| {
            let (what, remedy) = match culprit {
                USERSPACE => ("the agent's own process", "scrape and export less often"),
                "sampling" | "tracepoints" => ("the events of -e", "choose rarer ones"),
                "scheduler" => ("context switches, for runq, offcpu or a group's members", "leave those out"),
                "memory" | "pages" => ("the pages that the host hands out, for --memory", "leave that out"),
                _ => ("a source of --latency", "narrow it or leave it out"),
            };
            format!(
                "a lower rate is not enough for --max-overhead: the largest cost is `{culprit}`, {what}; {remedy}, or \
                 raise the budget"
            )
        });
        [slowed, thinned, spaced, shed, blamed].into_iter().flatten()
    }
}

/// What each lever has cost. Userspace works mostly on stacks, so its cost is shared by their number.
fn costs_by_lever(spending: &Spending, userspace: f64) -> [f64; LEVERS] {
    let stacks = spending.stacks.iter().sum::<f64>().max(1.0);
    std::array::from_fn(|lever| {
        let programs = spending.programs.iter().filter(|(name, _)| PROGRAMS[lever].contains(name));
        let cost = programs.map(|(_, cost)| cost).sum::<f64>() + userspace * spending.stacks[lever] / stacks;
        if lever == WAITS && !spending.can_thin_waits { 0.0 } else { cost }
    })
}
