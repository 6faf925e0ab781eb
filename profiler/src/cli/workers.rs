//! The hidden subcommands by which the profiler runs itself as a confined child.
//!
//! They are recognised before the command line is parsed, since the first sample waits for two of them to start.

use std::process::ExitCode;

use anyhow::Result;

use crate::binaries::{self, summary};
use crate::runtimes;

/// Runs the child that the first argument names, if it names one.
pub fn run_if_asked() -> Option<Result<ExitCode>> {
    let serve = match std::env::args_os().nth(1)?.to_str()? {
        binaries::WORKER_SUBCOMMAND => binaries::run_worker,
        runtimes::WORKER_SUBCOMMAND => runtimes::run_worker,
        summary::SUBCOMMAND => summary::serve,
        _ => return None,
    };
    Some(serve().map(|()| ExitCode::SUCCESS))
}

/// In unit tests `/proc/self/exe` is the test program, which this turns into a child before its `main` runs.
#[cfg(test)]
#[used]
#[unsafe(link_section = ".init_array")]
static BECOME_WORKER: extern "C" fn() = {
    extern "C" fn enter() {
        if let Some(served) = run_if_asked() {
            std::process::exit(i32::from(served.is_err()));
        }
    }
    enter
};
