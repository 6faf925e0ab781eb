//! When to time waits, if that may take only a part of the time, and how to make up for the rest.
//!
//! Time is cut into *cycles* of whole seconds, and each cycle into equal parts. Waits are timed in one of those, the *window*.
//! It is chosen at random, so that nothing which recurs is met too often or missed. What a window finds is then multiplied, to
//! stand for its whole cycle.

const SECOND_NS: u64 = 1_000_000_000;
/// Opening and closing a window has a cost of its own, so cycles grow to keep windows about this long.
const WINDOW_NS: u64 = SECOND_NS / 16;

#[derive(Default)]
pub struct DutyCycle {
    /// The parts of a cycle.
    divisor: u64,
    cycle_ns: u64,
    /// The end of the cycle whose window is open or comes next.
    cycle_end_ns: u64,
    /// When that window is to close or to open.
    pub due_ns: u64,
    /// While it is open, the time since which no scale has been taken.
    unscaled_since_ns: Option<u64>,
    /// A part of the open window has had the usual scale. The rest then needs it too, since a sleeper's time for both comes at the end.
    is_scale_fixed: bool,
    /// The time that the scaled figures so far stand for ends here.
    covered_ns: u64,
    /// For how long windows have been open, up to the last scale. Its reader may set it back to 0.
    pub open_ns: u64,
}

impl DutyCycle {
    /// Begins with a pause.
    pub fn new(divisor: u32, longest_cycle_ns: u64, now_ns: u64, random: u64) -> Self {
        let mut new = Self { cycle_end_ns: now_ns.next_multiple_of(SECOND_NS), covered_ns: now_ns, ..Self::default() };
        new.set_divisor(divisor, longest_cycle_ns);
        new.plan_window(now_ns, random);
        new
    }

    /// The window that is open or planned stays, so no time is stood for twice or not at all. Cycles are a second long at least, and
    /// otherwise at most `longest_cycle_ns`.
    pub fn set_divisor(&mut self, divisor: u32, longest_cycle_ns: u64) {
        self.divisor = divisor.into();
        self.cycle_ns = ((self.divisor * WINDOW_NS).min(longest_cycle_ns) / SECOND_NS).max(1) * SECOND_NS;
    }

    pub fn is_open(&self) -> bool {
        self.unscaled_since_ns.is_some()
    }

    /// What the figures of an open window are multiplied by, until its true length is known.
    pub fn usual_scale(&self) -> u64 {
        self.divisor
    }

    pub fn open(&mut self, now_ns: u64) {
        (self.unscaled_since_ns, self.due_ns) = (Some(now_ns), now_ns + self.cycle_ns / self.divisor);
    }

    /// The scale for a drain that leaves the window as it is.
    pub fn take_scale(&mut self, now_ns: u64) -> u64 {
        if let Some(since_ns) = &mut self.unscaled_since_ns {
            let open_ns = now_ns.saturating_sub(std::mem::replace(since_ns, now_ns));
            self.is_scale_fixed = true;
            self.open_ns += open_ns;
            self.covered_ns += open_ns * self.divisor;
        }
        self.divisor
    }

    /// The scale for the drain that closes the window. It makes up for a window that was late or long, and what its rounding
    /// leaves goes to the next.
    pub fn close(&mut self, now_ns: u64, random: u64) -> u64 {
        let open_ns = now_ns.saturating_sub(self.unscaled_since_ns.take().unwrap_or(now_ns)).max(1);
        let wanted_ns = self.cycle_end_ns.saturating_sub(self.covered_ns);
        // A sliver of a window must not stand for much of a cycle.
        let fitting = ((wanted_ns + open_ns / 2) / open_ns).clamp(1, 2 * self.divisor);
        let scale = if std::mem::take(&mut self.is_scale_fixed) { self.divisor } else { fitting };
        self.open_ns += open_ns;
        self.covered_ns += open_ns * scale;
        self.plan_window(now_ns, random);
        scale
    }

    /// Moves on to the next cycle.
    pub fn plan_window(&mut self, now_ns: u64, random: u64) {
        let start_ns = self.cycle_end_ns.max(now_ns / SECOND_NS * SECOND_NS);
        // After a stall, the time that is missing is given up, so that it does not inflate the windows that follow.
        self.covered_ns = self.covered_ns.max(start_ns.saturating_sub(self.cycle_ns));
        self.cycle_end_ns = start_ns + self.cycle_ns;
        self.due_ns = start_ns + random % self.divisor * self.cycle_ns / self.divisor;
    }
}

#[cfg(test)]
mod tests {
    use profiler_common::hash;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_divisor_that_keeps_changing_adds_no_error() {
        let (mut cycle, mut scaled_ns) = (DutyCycle::new(2, 0, 0, 0), 0);
        for second in 1..1000 {
            cycle.set_divisor(2 + (hash::mix(second, 1) % 30) as u32, 0);
            let opened_ns = cycle.due_ns;
            cycle.open(opened_ns);
            let closed_ns = cycle.due_ns;
            scaled_ns += (closed_ns - opened_ns) * cycle.close(closed_ns, hash::mix(second, 2));
            assert!(scaled_ns.abs_diff(second * SECOND_NS) < SECOND_NS / 2, "{scaled_ns} after {second} s");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each window opens and closes up to 5 ms late, and some have a drain in them.
        #[test]
        fn scaled_windows_add_up_to_the_time_and_favour_no_part_of_a_second(
            divisor in 2..200u32,
            longest_cycle_ns in 0..5 * SECOND_NS,
            start_ns in 0..1u64 << 60,
            mut seed: u64,
        ) {
            let mut random = || {
                seed = hash::mix(seed, 1);
                seed
            };
            let (mut cycle, mut now_ns) = (DutyCycle::new(divisor, longest_cycle_ns, start_ns, random()), start_ns);
            let (mut open_ns, mut by_half) = (0, [0; 2]);
            for _ in 0..4000 {
                now_ns = now_ns.max(cycle.due_ns) + random() % 5_000_000;
                cycle.open(now_ns);
                let (opened_ns, closed_ns) = (now_ns, cycle.due_ns + random() % 5_000_000);
                let (mut scaled_ns, has_drain) = (0, random() % 4 == 0);
                if has_drain {
                    now_ns += random() % (closed_ns - opened_ns);
                    scaled_ns += (now_ns - opened_ns) * cycle.take_scale(now_ns);
                }
                let scale = cycle.close(closed_ns, random());
                prop_assert!(!has_drain || scale == cycle.usual_scale());
                scaled_ns += (closed_ns - now_ns) * scale;
                by_half[((opened_ns + closed_ns) / SECOND_NS % 2) as usize] += scaled_ns;
                (now_ns, open_ns) = (closed_ns, open_ns + closed_ns - opened_ns);
            }
            let (all_ns, scaled_ns) = (now_ns - start_ns, by_half[0] + by_half[1]);
            prop_assert!(scaled_ns.abs_diff(all_ns) < all_ns / 200, "{scaled_ns} of {all_ns}");
            prop_assert_eq!(cycle.open_ns, open_ns);
            prop_assert!(open_ns < all_ns / u64::from(divisor) + 4000 * 5_000_000);
            prop_assert!(divisor < 8 || by_half[0].abs_diff(by_half[1]) < all_ns / 6, "{by_half:?}");
        }
    }
}
