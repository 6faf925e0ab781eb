//! Builds `profiler` in the two ways that users install it, with stable Rust and no eBPF tools.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::process::{Checked, search_path};
use crate::{cargo, files};

/// Installs the checkout's last commit below `folder`, and returns the binary's path.
pub fn from_git(folder: &Path) -> Result<PathBuf> {
    let commit = Command::new("git").current_dir(files::checkout()).args(["rev-parse", "HEAD"]).text()?;
    let url = format!("file://{}", files::checkout().display());
    install(folder)?.args(["--locked", "--git", &url, "--rev", commit.trim(), "profiler"]).run()?;
    Ok(folder.join("bin/profiler"))
}

/// Installs the output of `cargo package` below `folder`, and returns the binary's path.
pub fn from_package(folder: &Path) -> Result<PathBuf> {
    // Building the unpacked crates is the verification.
    cargo::command().args(["package", "--quiet", "--locked", "--workspace", "--no-verify", "--allow-dirty"]).run()?;
    files::create_dir(folder)?;
    let version = env!("CARGO_PKG_VERSION");
    for name in ["profiler", "profiler-common"] {
        let archive = files::target().join(format!("package/{name}-{version}.crate"));
        Command::new("tar")
            .current_dir(folder)
            .args(["--extract", "--touch", "--gzip", "--file"])
            .arg(archive)
            .run()?;
    }
    // The unpacked profiler-common stands in for the published one.
    let common = folder.join(format!("profiler-common-{version}"));
    let patch = format!("--config=patch.crates-io.profiler-common.path='{}'", common.display());
    install(folder)?.args([&patch, "--locked", "--path", &format!("profiler-{version}")]).run()?;
    Ok(folder.join("bin/profiler"))
}

/// `cargo install` into `folder`. With the workspace's dev profile and target folder, it reuses the dependencies.
fn install(folder: &Path) -> Result<Command> {
    files::create_dir(folder)?;
    let plain_path = search_path().into_iter().filter(|folder| !folder.starts_with(files::cache()));
    let mut command = cargo::command();
    command.current_dir(folder).env("PATH", env::join_paths(plain_path)?).env_remove("RUSTC_BOOTSTRAP");
    command.args(["install", "--quiet", "--debug", "--root", ".", "--target-dir"]).arg(files::target());
    command.args(["--config=profile.dev.opt-level=1", "--config=profile.dev.debug=false"]);
    command.arg("--config=profile.dev.package.profiler.opt-level=0");
    Ok(command)
}
