//! When a capture began, and when it drains.

use std::time::{Duration, Instant, SystemTime};

use profiler_common::config::Config;

use super::Plan;

/// The time between drains that nobody waits for. They also notice a CPU that has come online.
const UNREAD_DRAIN: Duration = Duration::from_secs(5);
/// A smaller difference between the two clocks is taken for the time between reading them.
const LEAST_STEP: Duration = Duration::from_millis(10);

/// A stretch of time that ends at a drain.
pub struct Stretch {
    pub start_ns: u64,
    pub duration_ns: u64,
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

pub struct Clock {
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
        let (start_ns, duration_ns) =
            (self.began_ns.wrapping_add_signed(step_ns), (self.drained - self.began).as_nanos() as u64);
        (self.began, self.began_ns) = (self.drained, start_ns + duration_ns);
        Stretch { start_ns, duration_ns, step_ns }
    }
}
