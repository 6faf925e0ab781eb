//! The suite `engines`: the release binary, its image and its unit, beside real container engines under systemd.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::suite::panics;
use crate::vm::{Guest, Machine, debian, disk};
use crate::{cargo, dist, files};

/// What the containers' image holds. The guest itself has no Python.
const PYTHON: [&str; 5] = ["libc6", "libexpat1", "libpython3.11-minimal", "python3.11-minimal", "zlib1g"];

/// Runs the suite `repeat` times, with these `arguments` for a shell.
pub fn run(arguments: &str, repeat: u32, timeout: Duration) -> Result<()> {
    let built = cargo::build_with_suites(Arch::HOST, &["engines"])?;
    let mut machine = Machine::new(&Guest::X86_6_1)?;
    (machine.disk, machine.timeout, machine.label) = (Some(disk::with_engines()?), timeout, Some("engines".into()));

    // The guest's /suites stands for a checkout in which `cargo xtask dist` has run.
    let (image, release) = (&machine.image, dist::folder(Arch::HOST)?);
    image.add_tree(&release, &format!("/suites/target/dist/{}", dist::name(Arch::HOST)))?;
    for folder in ["deploy", "docs"] {
        image.add_tree(&files::checkout().join(folder), &format!("/suites/{folder}"))?;
    }
    image.add_tree(&debian::unpacked("python", Arch::HOST, &PYTHON.map(String::from))?, "/suites/container")?;
    image.add_as(&release.join("profiler"), Path::new("/suites/profiler"))?;
    image.add_as(built.executable("engines")?, Path::new("/suites/engines"))?;

    let run = format!("./engines --test-threads=1 {arguments} || status=1\n").repeat(repeat as usize);
    let script = format!("cd /suites\nexport PROFILER_BIN=/suites/profiler\nstatus=0\n{run}exit $status");
    ensure!(machine.run(&script, &[])? == 0, "tests failed{}", panics(&machine.stdout()?));
    Ok(())
}
