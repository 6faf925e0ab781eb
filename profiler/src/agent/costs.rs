//! Measuring what each interval costs, for the [budget](super::budget).

use std::time::{Duration, Instant};

use super::budget::{LEVERS, PAGES, SAMPLING, Spending, WAITS};
use super::usage;
use crate::capture::{Capture, Health, RawInterval};

/// What the kernel spends on calling a program, which that cannot time. At a switch or a page it is as much as the program's own time.
/// This is what an empty program costs on a CPU whose mitigations make calls slow, so it errs on the safe side elsewhere.
const CALL_NS: u64 = 100;

/// The running totals when an interval began, and what its pieces have held.
pub struct Costs {
    began: Instant,
    program_ns: Vec<(&'static str, u64)>,
    userspace: Duration,
    /// By lever.
    stacks: [u64; LEVERS],
    stack_bytes: u64,
}

impl Costs {
    pub fn begin(capture: &Capture) -> Self {
        let (Health { program_ns, program_runs, .. }, userspace) = (capture.health(), usage::budgeted_cpu());
        let with_calls = program_ns.into_iter().zip(program_runs).map(|((name, ns), runs)| (name, ns + runs * CALL_NS));
        let program_ns = with_calls.collect();
        Self { began: Instant::now(), program_ns, userspace, stacks: [0; LEVERS], stack_bytes: 0 }
    }

    pub fn add(&mut self, piece: &RawInterval) {
        let figures = piece.figures();
        let of_events = figures.columns.iter().filter(|column| figures.event(&column.key).is_some());
        self.stacks[SAMPLING] += of_events.map(|column| column.samples).max().unwrap_or(0);
        self.stacks[WAITS] += piece.wait_stacks;
        self.stacks[PAGES] += piece.memory_stacks;
        self.stack_bytes += piece.bytes() as u64;
    }

    /// Ends the interval, in which so many `cpus` were watched, and begins the next.
    pub fn close(&mut self, capture: &mut Capture, cpus: usize) -> Spending {
        let before = std::mem::replace(self, Self::begin(capture));
        let seconds = (self.began - before.began).as_secs_f64();
        let share = |time: Duration| time.as_secs_f64() / (seconds * cpus.max(1) as f64);
        let programs = (self.program_ns.iter().zip(&before.program_ns)).map(|(&(name, now_ns), &(_, then_ns))| {
            (name, share(Duration::from_nanos(now_ns.saturating_sub(then_ns))))
        });
        Spending {
            programs: programs.collect(),
            userspace: share(self.userspace.saturating_sub(before.userspace)),
            stacks: before.stacks.map(|stacks| stacks as f64 / seconds),
            can_thin_waits: capture.can_thin_waits(),
            in_windows: capture.take_time_in_windows().map(|time| time.as_secs_f64() / seconds),
            resident_bytes: usage::resident_bytes(),
            stack_bytes: before.stack_bytes,
        }
    }
}
