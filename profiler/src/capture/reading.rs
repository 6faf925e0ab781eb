//! Telling when a thread is stuck in a read of a target's memory, which a container's file system can hold up for ever.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// A process that holds a thread up for this long is left alone from then on, and another thread takes over, so many times.
pub const STUCK: Duration = Duration::from_secs(10);
pub const MOST_STUCK: usize = 4;

/// The process that one thread is reading, and since when. Its clones share that.
#[derive(Clone, Default)]
pub struct Reading(Arc<Mutex<Option<(u32, Instant)>>>);

impl Reading {
    /// Runs `read`, which reads the memory of the process `pid`.
    pub fn of_process<T>(&self, pid: u32, read: impl FnOnce() -> T) -> T {
        *lock(&self.0) = Some((pid, Instant::now()));
        let result = read();
        *lock(&self.0) = None;
        result
    }

    /// The process that has held the thread up for too long, if one has.
    pub fn stuck_process(&self, now: Instant) -> Option<u32> {
        lock(&self.0).filter(|&(_, since)| now > since + STUCK).map(|(pid, _)| pid)
    }
}
