//! `cargo xtask ebpf`: builds `profiler-ebpf` into the objects that `profiler` embeds.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::process::Checked;
use crate::{cargo, digest, files, tools};

const TARGET: &str = "bpfel-unknown-none";

#[derive(clap::Args)]
pub struct Args {
    /// Build only this machine's object. `profiler` then builds, but the other object is stale: do not commit it
    #[arg(long)]
    host_only: bool,
    /// Build the benchmark's baseline, which walks user stacks with bpf_get_stack, and print its path
    #[arg(long, conflicts_with = "host_only")]
    baseline: bool,
}

pub fn main(args: &Args) -> Result<()> {
    if args.baseline {
        println!("{}", baseline()?.display());
        return Ok(());
    }
    rebuild(if args.host_only { &[Arch::HOST] } else { &Arch::ALL })
}

/// Rebuilds the checked-in objects if their sources have changed.
pub fn refresh() -> Result<()> {
    match digest::is_current(&files::checkout()).context("cannot read the eBPF sources")? {
        true => Ok(()),
        false => rebuild(&Arch::ALL),
    }
}

/// Builds the checked-in objects, and records which sources they come from.
pub fn rebuild(arches: &[Arch]) -> Result<()> {
    let checkout = files::checkout();
    for &arch in arches {
        for (feature, ending) in [(None, ""), (Some("remote"), "-remote")] {
            let object = format!("profiler/objects/{}{ending}.o", arch.name());
            if files::update(&checkout.join(&object), files::read(&build(arch, feature)?)?)? {
                eprintln!("updated {object}");
            }
        }
    }
    let digest = digest::of_sources(&checkout).context("cannot read the eBPF sources")?;
    files::update(&checkout.join(digest::RECORD), digest).map(drop)
}

/// Builds this machine's object with the feature `baseline`, and returns its path in the target folder.
pub fn baseline() -> Result<PathBuf> {
    build(Arch::HOST, Some("baseline"))
}

/// The same with the feature `example-runtime`.
pub fn example() -> Result<PathBuf> {
    build(Arch::HOST, Some("example-runtime"))
}

/// A cargo subcommand on `profiler-ebpf`, set up for the BPF target.
pub fn cargo(subcommand: &str, arch: Arch) -> Result<Command> {
    let mut command = cargo::command();
    command.current_dir(files::checkout().join("profiler-ebpf"));
    command.args([subcommand, "--release", "--target", TARGET]).env("CARGO_TARGET_DIR", folder(arch));
    cargo::build_std(&mut command, "core")?;
    let arch = format!("--cfg=bpf_target_arch=\"{}\"", arch.name());
    let linker = format!("-Clinker={}", tools::bpf_linker()?.display());
    cargo::flags_without_paths(
        &mut command,
        &[&arch, &linker, "-Ctarget-cpu=v3", "-Cdebuginfo=2", "-Clink-arg=--btf"],
    )?;
    command.env("RUSTC_WRAPPER", files::checkout().join("xtask/stable-rustc.sh"));
    Ok(command)
}

/// The two architectures differ in their flags, so in one folder each would rebuild the other's dependencies.
fn folder(arch: Arch) -> PathBuf {
    files::target().join("ebpf").join(arch.name())
}

fn build(arch: Arch, feature: Option<&str>) -> Result<PathBuf> {
    tools::debian(tools::EBPF)?;
    cargo("build", arch)?.args(feature.map(|feature| format!("--features={feature}"))).run()?;
    let linked = folder(arch).join(TARGET).join("release/profiler-ebpf");
    let stripped = folder(arch).join(format!("{}.o", feature.unwrap_or("profiler")));
    // This drops DWARF and keeps BTF.
    Command::new("llvm-objcopy").arg("--strip-debug").arg(linked).arg(&stripped).run()?;
    Ok(stripped)
}
