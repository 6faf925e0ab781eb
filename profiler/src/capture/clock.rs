//! When a capture began, and when it drains.

use std::time::{Duration, Instant, SystemTime};

use profiler_common::config::Config;
use profiler_common::slices::Slicing;
use rustix::time::{ClockId, clock_gettime};

use super::Plan;
use super::interval::Slices;
use crate::profile::time::Span;

/// The time between drains that nobody waits for. They also notice a CPU that has come online.
const UNREAD_DRAIN: Duration = Duration::from_secs(5);
/// A smaller difference between the two clocks is taken for the time between reading them.
const LEAST_STEP: Duration = Duration::from_millis(10);

/// A stretch of time that ends at a drain.
pub struct Stretch {
    /// By the wall clock as it was set when the stretch began.
    pub span: Span,
    /// How far the wall clock was set forward or back meanwhile. To the monotonic clock a suspend looks the same.
    pub step_ns: i64,
}

/// A moment in the past as nanoseconds since 1970, by the wall clock as it is set now.
fn wall_ns(moment: Instant) -> u64 {
    let read = |_| {
        let (before, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        (before.elapsed(), wall.saturating_sub(before - moment))
    };
    // The quickest reading is one that was not interrupted.
    (0..3).map(read).min().map_or(0, |(_, wall)| wall.as_nanos() as u64)
}

/// What to add to the programs' clock to get the wall clock's time.
fn offset_ns() -> u64 {
    let read = |_| {
        let (before, wall_ns) = (Instant::now(), crate::clock_time::now_ns());
        let monotonic_ns = Duration::try_from(clock_gettime(ClockId::Monotonic)).map_or(0, |it| it.as_nanos() as u64);
        (before.elapsed(), wall_ns.wrapping_sub(monotonic_ns))
    };
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    (0..3).map(read).min().map_or(0, |(_, ns)| ns).wrapping_add_signed(namespace_offset_ns(&offsets).unwrap_or(0))
}

/// How far a time namespace has moved this process's monotonic clock from the kernel's.
fn namespace_offset_ns(timens_offsets: &str) -> Option<i64> {
    let mut numbers = timens_offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?.split_whitespace();
    let mut next = || numbers.next()?.parse::<i64>().ok();
    next()?.checked_mul(1_000_000_000)?.checked_add(next()?)
}

pub struct Clock {
    /// The wall clock, as it was set when the interval began, less the programs' clock.
    pub offset_ns: u64,
    /// When the interval began, in nanoseconds since 1970 and on the monotonic clock.
    began_ns: u64,
    began: Instant,
    pub drained: Instant,
    pub due: Instant,
    /// How old figures may be when they are read, and the time between drains when nobody reads them.
    pub fresh_for: Duration,
    pub drain_every: Duration,
    /// When unused stacks were last aged, and when spans that will never end were last looked for.
    pub swept: Instant,
    pub spans_swept: Instant,
    pub threads_swept: Instant,
    pub drains_since_sweep: u32,
}

impl Clock {
    pub fn start(plan: &Plan, config: &Config) -> Self {
        // Each drain takes the counts that wait for a sample to `[unsampled]`, so where there are any, drains are kept rare.
        let carries = config.reads_at_switch != 0 && !plan.counts_only;
        let fresh_for = plan.tuning.drain_every.unwrap_or(Duration::from_secs(if carries { 10 } else { 1 }));
        let rests = plan.on_demand && plan.tuning.drain_every.is_none();
        let drain_every = if rests { fresh_for.max(UNREAD_DRAIN) } else { fresh_for };
        let now = Instant::now();
        Self {
            offset_ns: offset_ns(),
            began_ns: wall_ns(now),
            began: now,
            drained: now,
            due: now + drain_every,
            fresh_for,
            drain_every,
            swept: now,
            spans_swept: now,
            threads_swept: now,
            drains_since_sweep: 0,
        }
    }

    /// Ends an interval's time at the last drain. Each stretch begins exactly where the last one ended, unless the wall
    /// clock has been set since.
    pub fn cut(&mut self) -> Stretch {
        let step_ns = wall_ns(self.began).wrapping_sub(self.began_ns) as i64;
        let step_ns = if u128::from(step_ns.unsigned_abs()) < LEAST_STEP.as_nanos() { 0 } else { step_ns };
        let span = self.interval_until(self.drained);
        (self.began, self.began_ns) = (self.drained, span.end_ns.wrapping_add_signed(step_ns));
        self.offset_ns = self.offset_ns.wrapping_add_signed(step_ns);
        Stretch { span, step_ns }
    }

    pub fn interval_until(&self, moment: Instant) -> Span {
        Span::new(self.began_ns, moment.saturating_duration_since(self.began).as_nanos() as u64)
    }

    /// For a drain at `now`. The kernel side's slices are `kernel_ns` long, and the interval's `slice_ns`.
    pub fn slices(&self, kernel_ns: u64, slice_ns: u64, now: Instant) -> Slices {
        let [drained_ns, now_ns] = [self.drained, now].map(|moment| self.interval_until(moment).end_ns);
        let kernel = Slicing { length_ns: kernel_ns, offset_ns: self.offset_ns };
        Slices { kernel, slice_ns, start_ns: self.began_ns, drained_ns, now_ns }
    }
}
