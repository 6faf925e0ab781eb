//! What the agent itself uses, with the child process that names code.

use std::time::Duration;

/// CPU time so far: of this process, of the children it has reaped, and of the one that it has not.
pub fn cpu(worker: Option<u32>) -> Duration {
    let of_worker = worker.and_then(|pid| {
        let mut clock = 0;
        // SAFETY: the pointer is to a live local.
        (unsafe { libc::clock_getcpuclockid(pid as libc::pid_t, &raw mut clock) } == 0).then(|| read(clock))
    });
    // SAFETY: all zeroes are a valid `rusage`, and the pointer is to a live local.
    let reaped = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        [usage.ru_utime, usage.ru_stime]
    };
    let reaped = reaped.map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000));
    read(libc::CLOCK_PROCESS_CPUTIME_ID) + of_worker.unwrap_or_default() + reaped[0] + reaped[1]
}

fn read(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live local, which a failure leaves at zero.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn resident_bytes(worker: Option<u32>) -> u64 {
    let pages = |process: String| {
        std::fs::read_to_string(format!("/proc/{process}/statm")).ok()?.split(' ').nth(1)?.parse::<u64>().ok()
    };
    let processes = worker.map(|pid| pid.to_string()).into_iter().chain(["self".into()]);
    processes.filter_map(pages).sum::<u64>() * rustix::param::page_size() as u64
}
