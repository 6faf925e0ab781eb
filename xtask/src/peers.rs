//! The programs of others that take our output or give us input, for the tests that only `--wide` runs.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::process::Checked;
use crate::vm::debian;
use crate::{files, tools};

const VIEWERS: &[&str] = &["@firefox-devtools/profiler-cli@0.10.0", "speedscope@1.25.0"];
const COLLECTOR_BUILDER: &str = "go.opentelemetry.io/collector/cmd/builder@v0.166.0";

/// Installs them, and gives the variables that tell the tests where they are.
pub fn on_host() -> Result<Vec<(&'static str, OsString)>> {
    tools::debian(&["clang-14"])?;
    let go = tools::conda_program("go-nocgo=1.26", "go")?;
    Ok(vec![
        ("PROFILER_VIEWERS", tools::npm("viewers", VIEWERS)?.into()),
        ("PROFILER_VIEWER_NODE", tools::conda_program("nodejs=24", "node")?.into()),
        ("PROFILER_COLLECTOR", collector(&go)?.into()),
        ("PROFILER_GO", go.into()),
    ])
}

fn collector(go: &Path) -> Result<PathBuf> {
    let (folder, _lock) = (files::cache().join("collector"), files::lock_cache()?);
    let wanted = files::read(&files::checkout().join("tests/workloads/collector/builder.yaml"))?;
    if files::update(&folder.join("builder.yaml"), wanted)? || !folder.join("otelcol").exists() {
        eprintln!("building the OpenTelemetry collector in {}", folder.display());
        // A failed build must not leave an older one.
        let _ = fs::remove_file(folder.join("otelcol"));
        let path = std::env::join_paths([go.with_file_name(""), "/usr/bin".into()])?;
        let mut build = Command::new(go);
        build.args(["run", COLLECTOR_BUILDER, "--config=builder.yaml"]).env("PATH", path).current_dir(&folder).run()?;
    }
    Ok(folder.join("otelcol"))
}

/// The folder of vendors' event tables in the source of Debian's perf.
pub fn perfs_tables() -> Result<PathBuf> {
    let root = debian::unpacked("linux-source", Arch::HOST, &["linux-source-6.1".into()])?;
    let (inside, _lock) = ("linux-source-6.1/tools/perf/pmu-events", files::lock_cache()?);
    if !root.join(inside).exists() {
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--file=usr/src/linux-source-6.1.tar.xz", inside]).current_dir(&root);
        tar.run().context("cannot unpack Linux's source")?;
    }
    Ok(root.join(inside))
}
