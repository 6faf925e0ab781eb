//! `cargo xtask dist`: an archive for each architecture, with a static binary, man pages, completions and licences.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::cargo::{self, Built};
use crate::process::Checked;
use crate::{ebpf, files};

const DOCUMENTS: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];

#[derive(clap::Args)]
pub struct Args {
    /// Build for this architecture only
    #[arg(long, ignore_case = true)]
    arch: Option<Arch>,
}

pub fn main(args: &Args) -> Result<()> {
    ebpf::refresh()?;
    let dist = files::target().join("dist");
    for arch in Arch::ALL.into_iter().filter(|&arch| args.arch.is_none_or(|chosen| chosen == arch)) {
        let name = name(arch);
        folder(arch)?;
        let archive = format!("{name}.tar.gz");
        let anonymous = ["--sort=name", "--owner=0", "--group=0", "--numeric-owner"];
        Command::new("tar").current_dir(&dist).args(anonymous).args(["-czf", &archive, &name]).run()?;
        let sum = Command::new("sha256sum").current_dir(&dist).arg(&archive).text()?;
        files::update(&dist.join(format!("{archive}.sha256")), sum)?;
        println!("{}", dist.join(archive).display());
    }
    Ok(())
}

pub fn name(arch: Arch) -> String {
    format!("profiler-{}-{}-linux", env!("CARGO_PKG_VERSION"), arch.name())
}

/// Makes the folder that the archive for `arch` holds.
pub fn folder(arch: Arch) -> Result<PathBuf> {
    let folder = files::target().join("dist").join(name(arch));
    files::clear_dir(&folder)?;
    cargo::command().args(["run", "--quiet", "--locked", "--example", "manual", "--"]).arg(&folder).run()?;
    files::copy(&static_binary(arch)?, &folder.join("profiler"))?;
    for document in DOCUMENTS {
        files::copy(&files::checkout().join(document), &folder.join(document))?;
    }
    Ok(folder)
}

/// The binary that is shipped, and measured.
pub fn static_binary(arch: Arch) -> Result<PathBuf> {
    let mut build = cargo::build_for(arch)?;
    build.args(["--release", "--bin", "profiler", "--config=profile.release.strip=true"]);
    // An agent and its child both have most of the binary resident. These make it smaller, and its build twice as slow.
    build.args(["--config=profile.release.codegen-units=1", "--config=profile.release.lto=true"]);
    if arch == Arch::HOST {
        // With a target named, the flags do not reach build scripts and procedural macros, which cannot be static.
        build.args(["--target", &arch.rust_target()]);
    }
    cargo::flags_without_paths(&mut build, &["-Ctarget-feature=+crt-static"])?;
    // Compile xz from the crate's source, not against the host's shared library.
    let binary = Built::by(build.env("LZMA_API_STATIC", "1"))?.executable("profiler")?.to_owned();
    check(&binary)?;
    Ok(binary)
}

/// Fails if the binary needs a shared library, or gives away where it was built.
fn check(binary: &Path) -> Result<()> {
    let dynamic = Command::new("readelf").arg("--dynamic").arg(binary).text()?;
    ensure!(!dynamic.contains("(NEEDED)"), "{} is not static:\n{dynamic}", binary.display());
    let content = files::read(binary)?;
    let content = String::from_utf8_lossy(&content);
    for folder in [files::checkout(), files::cache(), cargo::home()] {
        let prefix = format!("{}/", folder.display());
        // A short path such as /src/ occurs in every binary, as part of relative ones.
        let telling = folder.components().count() > 2;
        ensure!(!(telling && content.contains(&prefix)), "{} contains the path {prefix}", binary.display());
    }
    Ok(())
}
