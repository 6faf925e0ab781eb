//! What the agent itself uses, with the child processes that parse files.

use std::sync::Mutex;
use std::time::Duration;

use crate::binaries::worker::with_children;
use crate::sync::lock;

/// CPU time so far: of this process, of the children it has reaped, and of those that it has not.
pub fn cpu() -> Duration {
    let of_children = with_children(|pids| pids.iter().copied().filter_map(cpu_of).sum::<Duration>() + cpu_of_reaped());
    read(libc::CLOCK_PROCESS_CPUTIME_ID) + of_children
}

/// The time that has gone into answers for the page. One is made at a time.
struct Readers {
    spent: Duration,
    /// The clock of the thread that is making one, and what that read at the start.
    working: Option<(libc::clockid_t, Duration)>,
}

impl Readers {
    fn spent(&self) -> Duration {
        self.spent + self.working.map_or(Duration::ZERO, |(clock, before)| read(clock).saturating_sub(before))
    }
}

static READERS: Mutex<Readers> = Mutex::new(Readers { spent: Duration::ZERO, working: None });

/// Does `work` for a reader of the page. Its time is no reason to sample less, least of all while someone looks into an incident.
pub fn for_reader<T>(work: impl FnOnce() -> T) -> T {
    let mut clock = 0;
    // SAFETY: the thread is this one, and the pointer is to a live local.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) };
    lock(&READERS).working = Some((clock, read(clock)));
    let _done = Done;
    work()
}

struct Done;

impl Drop for Done {
    fn drop(&mut self) {
        let mut readers = lock(&READERS);
        *readers = Readers { spent: readers.spent(), working: None };
    }
}

/// The part of [`cpu`] that counts against the overhead budget.
pub fn budgeted_cpu() -> Duration {
    cpu().saturating_sub(lock(&READERS).spent())
}

fn cpu_of(pid: u32) -> Option<Duration> {
    let mut clock = 0;
    // SAFETY: the pointer is to a live local.
    (unsafe { libc::clock_getcpuclockid(pid as libc::pid_t, &raw mut clock) } == 0).then(|| read(clock))
}

fn cpu_of_reaped() -> Duration {
    // SAFETY: all zeroes are a valid `rusage`, and the pointer is to a live local.
    let reaped = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        [usage.ru_utime, usage.ru_stime]
    };
    reaped.iter().map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000)).sum()
}

fn read(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live local, which a failure leaves at zero.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn resident_bytes() -> u64 {
    let pages = |process: String| {
        std::fs::read_to_string(format!("/proc/{process}/statm")).ok()?.split(' ').nth(1)?.parse::<u64>().ok()
    };
    let processes = with_children(<[u32]>::to_vec).into_iter().map(|pid| pid.to_string()).chain(["self".into()]);
    processes.filter_map(pages).sum::<u64>() * rustix::param::page_size() as u64
}
