//! When a capture began, and when it drains.

use std::time::{Duration, Instant, SystemTime};

use super::Plan;

/// The time between drains that nobody waits for. They also notice a CPU that has come online.
const UNREAD_DRAIN: Duration = Duration::from_secs(5);

pub struct Clock {
    /// When the ledger began, in nanoseconds since 1970 and on the monotonic clock.
    pub began_ns: u64,
    pub began: Instant,
    pub drained: Instant,
    pub due: Instant,
    /// How old figures may be when they are read, and the time between drains when nobody reads them.
    pub fresh_for: Duration,
    pub drain_every: Duration,
    pub swept: Instant,
    pub drains_since_sweep: u32,
}

impl Clock {
    /// `carries` says that counts wait for a sample. Each drain takes those to `[unsampled]`, so drains are kept rare.
    pub fn start(plan: &Plan, carries: bool) -> Self {
        let fresh_for = plan.tuning.drain_every.unwrap_or(Duration::from_secs(if carries { 10 } else { 1 }));
        let rests = plan.on_demand && plan.tuning.drain_every.is_none();
        let drain_every = if rests { fresh_for.max(UNREAD_DRAIN) } else { fresh_for };
        let (now, began_ns) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64);
        Self {
            began_ns,
            began: now,
            drained: now,
            due: now + drain_every,
            fresh_for,
            drain_every,
            swept: now,
            drains_since_sweep: 0,
        }
    }
}
