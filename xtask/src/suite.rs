//! Running one end-to-end suite on this machine, and saying why its tests failed.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow};

use crate::process::{Checked, as_root};
use crate::relay::Relay;
use crate::{files, tools};

pub fn run_on_host(suite: &Path, profiler: &Path, arguments: &[String], variables: &[(&str, OsString)]) -> Result<()> {
    let mut command =
        as_root(suite, &[variables, &[("PATH", tools::path()), ("PROFILER_BIN", profiler.into())]].concat());
    command.current_dir(files::checkout().join("tests")).arg("--test-threads=1").args(arguments);
    // A pipe would stay open for as long as any process that a failed test has left behind.
    let log = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
    command.stdout(log.reopen()?);
    let mut relay = Relay::new(log.path(), io::stdout(), None)?;
    let result = thread::scope(|scope| {
        let run = scope.spawn(|| command.run_as_is());
        while !run.is_finished() {
            relay.pass_on();
            thread::sleep(Duration::from_millis(100));
        }
        run.join().expect("running a command does not panic")
    });
    relay.pass_on();
    let output = files::read(log.path())?;
    result.map_err(|error| anyhow!("{error:#}{}", panics(&String::from_utf8_lossy(&output))))
}

/// Where and why each failed test panicked, with the last lines that it printed before that and the first after. The log is
/// long, and often only its end is kept.
pub fn panics(output: &str) -> String {
    let lines: Vec<_> = output.lines().collect();
    let places = (0..lines.len()).filter(|&index| lines[index].contains(" panicked at "));
    let around = |index: usize| lines.iter().skip(index.saturating_sub(4)).take(9);
    places.flat_map(around).map(|line| format!("\n{line:.400}")).collect()
}
