//! Where each interval goes: the formats and places, and for each a [`queue`] with a thread that delivers from it.

pub mod directory;
pub mod otlp;
mod otlp_proto;
mod otlp_tables;
pub mod pyroscope;
mod queue;
pub mod receiver;
mod series;
pub mod types;

use std::time::Duration;

use anyhow::Result;

pub use queue::Export;

use crate::profile::Profile;

/// A format, and the place that takes it.
pub trait Sink: Send + Sync {
    /// Runs on the naming thread, so that only compressed bytes wait. The parts' samples add up to those of the profile.
    fn encode(&self, profile: &Profile) -> Result<Vec<Part>>;
    fn deliver(&self, body: &[u8], interval: Interval) -> Result<(), Failure>;
}

/// As much of an interval as a backend stores or refuses in one piece. So sending it again counts nothing twice.
pub struct Part {
    pub body: Vec<u8>,
    pub samples: u64,
}

#[derive(Clone, Copy)]
pub struct Interval {
    pub start_ns: u64,
    pub has_oom_kill: bool,
}

pub enum Failure {
    /// It did not get there, and nothing else would have. Another attempt may succeed.
    Down(String),
    /// The receiver has answered that it does not take it now. Another attempt may succeed, but not before this long.
    Busy(String, Duration),
    /// The receiver has broken down over it. It may have been stored, so it must not be sent again.
    Unsure(String),
    Final(String),
}

/// A version 4 UUID, by which a receiver can tell a repeated delivery.
fn random_id() -> [u8; 16] {
    let mut id = [0; 16];
    // It fails only for flags that the kernel does not know.
    let _ = rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::INSECURE);
    (id[6], id[8]) = (id[6] & 0x0f | 0x40, id[8] & 0x3f | 0x80);
    id
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}
