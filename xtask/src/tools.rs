//! The programs that the tasks and tests need, and installing those that are missing.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::process::{Checked, as_root, search_path, which};
use crate::{cargo, files};

/// Debian packages that `cargo xtask test` needs beside [`EBPF`], [`GUESTS`] and [`CROSS`].
const DEBIAN: &[&str] = &[
    "bpftool",
    "bpftrace",
    "busybox-static",
    "chromium",
    "cppcheck",
    "crun",
    "dwz",
    "elfutils",
    "ffmpeg",
    "fonts-dejavu-core",
    "g++",
    "git",
    "golang-go",
    "heaptrack",
    "lib32gcc-12-dev",
    "libbpf-tools",
    "libc6-dev-i386",
    "libjemalloc2",
    "libpython3-dev",
    "libtcmalloc-minimal4",
    "linux-perf",
    "lld",
    "luajit",
    "maven",
    "musl-tools",
    "nginx-light",
    "nodejs",
    "openjdk-17-jdk-headless",
    "openssl",
    "php-codesniffer",
    "php-excimer",
    "php-symfony-framework-bundle",
    "php-symfony-twig-bundle",
    "php8.2-cli",
    "php8.2-fpm",
    "postgresql",
    "prometheus",
    "puma",
    "python3-venv",
    "redis-server",
    "redis-tools",
    "rubocop",
    "ruby-railties",
    "ruby-stackprof",
    "runc",
    "shellcheck",
    "systemd",
    "tmux",
    "wrk",
    "zstd",
];

/// conda-forge packages that `cargo xtask test` needs, each with a program that shows it is there.
const CONDA: &[(&str, &str)] = &[("actionlint", "actionlint"), ("nodejs", "npm")];

/// npm packages that check the scripts and the Dockerfile, and Express for a test. Building and installing need none of them.
const NPM: &[&str] = &[
    "@eslint/js@9.39.5",
    "dockerfile-utils@0.16.3",
    "eslint@9.39.5",
    "express@5.3.0",
    "globals@17.15.1",
    "prettier@3.10.3",
    "typescript@5.9.3",
];

/// Debian packages for building the eBPF objects.
pub const EBPF: &[&str] = &["llvm"];

/// Debian packages for making and booting guests. The kernels' headers ask for gcc-12, and their objtool for libelf.
pub const GUESTS: &[&str] =
    &["binutils", "cpio", "gcc-12", "libelf1", "make", "qemu-system-arm", "qemu-system-x86", "xz-utils"];

/// Debian packages for building for arm64.
pub const CROSS: &[&str] = &["g++-aarch64-linux-gnu", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"];

/// The last version that links with rustc's own LLVM.
const BPF_LINKER: &str = "0.10.3";

/// Installs everything that `cargo xtask test` needs and the machine lacks.
pub fn install_all() -> Result<()> {
    debian(&[DEBIAN, EBPF, GUESTS, CROSS].concat())?;
    for (package, program) in CONDA {
        if which(program).is_none() {
            conda_program(package, program)?;
        }
    }
    npm("npm", NPM)?;
    for (component, subcommand) in [("rustfmt", "fmt"), ("clippy", "clippy")] {
        if cargo::command().args([subcommand, "--version"]).text().is_err() {
            eprintln!("installing {component} with rustup");
            Command::new("rustup").args(["component", "add", component]).run()?;
        }
    }
    // If rustup cannot get it, each cross build compiles the standard library from source.
    let arm = Arch::Aarch64.rust_target();
    if !has_rust_target(&arm)? {
        eprintln!("installing the standard library for {arm} with rustup");
        let _ = Command::new("rustup").args(["target", "add", &arm]).run();
    }
    Ok(())
}

/// Whether the toolchain has a compiled standard library for `target`.
pub fn has_rust_target(target: &str) -> Result<bool> {
    Ok(cargo::sysroot()?.join("lib/rustlib").join(target).exists())
}

/// `PATH`, followed by the folders of the tools in the cache and of the system's servers.
pub fn path() -> OsString {
    let cached = CONDA.iter().map(|(package, _)| conda_prefix(package).join("bin"));
    let folders = search_path().into_iter().chain(cached).chain(["/usr/sbin".into()]);
    env::join_paths(folders).unwrap_or_default()
}

/// Installs those of these Debian packages that are missing.
pub fn debian(packages: &[&str]) -> Result<()> {
    let listed = Command::new("dpkg-query").args(["--show", "--showformat=${Package} ${db:Status-Status}\n"]).text();
    let Ok(listed) = listed else {
        eprintln!("this is not Debian; going on as if the equals of these are installed: {}", packages.join(" "));
        return Ok(());
    };
    let installed: Vec<_> = listed.lines().filter_map(|line| line.strip_suffix(" installed")).collect();
    let missing: Vec<_> = packages.iter().copied().filter(|package| !installed.contains(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("installing with apt-get: {}", missing.join(" "));
    let apt = || {
        let mut command = as_root("apt-get", &[("DEBIAN_FRONTEND", "noninteractive".into())]);
        command.args(["-qq", "-o", "DPkg::Lock::Timeout=300"]).stdin(Stdio::null());
        command
    };
    update_lists(apt());
    apt().args(["install", "--no-install-recommends"]).args(missing).run()
}

/// Runs `apt-get update`. It fails if any one source is broken, though the rest may have all that we need.
pub fn update_lists(mut apt: Command) {
    if let Err(error) = apt.arg("update").run() {
        eprintln!("warning: {error:#}; going on with the sources that answered");
    }
}

/// Where the [`NPM`] packages are.
pub fn node_modules() -> PathBuf {
    files::cache().join("npm/node_modules")
}

/// The folder of modules of the project `name` in the cache, which has these packages from npm.
pub fn npm(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = files::cache().join(name);
    let modules = prefix.join("node_modules");
    if !packages.iter().filter_map(|package| package.rsplit_once('@')).all(|(name, _)| modules.join(name).exists()) {
        eprintln!("installing with npm into {}: {}", prefix.display(), packages.join(" "));
        let _lock = files::lock_cache()?;
        let options = ["install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix"];
        Command::new("npm").env("PATH", path()).args(options).arg(prefix).args(packages).run()?;
    }
    Ok(modules)
}

/// The folder of programs of the virtual environment `name` in the cache, which has these packages from PyPI.
pub fn python_programs(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = files::cache().join("venv").join(name);
    let (record, wanted) = (prefix.join("packages"), packages.join(" "));
    if !files::read(&record).is_ok_and(|installed| installed == wanted.as_bytes()) {
        eprintln!("installing with pip into {}: {wanted}", prefix.display());
        let _lock = files::lock_cache()?;
        Command::new("/usr/bin/python3").args(["-m", "venv"]).arg(&prefix).run()?;
        Command::new(prefix.join("bin/pip"))
            .args(["install", "--quiet", "--disable-pip-version-check"])
            .args(packages)
            .run()?;
        files::update(&record, wanted)?;
    }
    Ok(prefix.join("bin"))
}

/// The program `program` of a conda-forge `package`, such as `python=3.9`.
pub fn conda_program(package: &str, program: &str) -> Result<PathBuf> {
    let prefix = conda_prefix(&package.replace('=', "-"));
    let path = prefix.join("bin").join(program);
    if !path.exists() {
        conda(&prefix, &[package])?;
    }
    Ok(path)
}

fn conda_prefix(package: &str) -> PathBuf {
    files::cache().join("conda").join(package)
}

fn conda(prefix: &Path, arguments: &[&str]) -> Result<()> {
    let wanted = arguments[0];
    let installer = ["micromamba", "mamba", "conda"].into_iter().find(|program| which(program).is_some());
    let installer = installer.with_context(|| {
        format!("{wanted} is missing; install it, or install micromamba so that it can be taken from conda-forge")
    })?;
    eprintln!("installing {wanted} from conda-forge into {}", prefix.display());
    let _lock = files::lock_cache()?;
    let options = ["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
    Command::new(installer).args(options).arg(prefix).args(arguments).run()
}

/// The linker for the BPF target.
pub fn bpf_linker() -> Result<PathBuf> {
    let root = files::cache().join("tools");
    let linker = root.join("bin/bpf-linker");
    if !linker.exists() {
        eprintln!("installing bpf-linker {BPF_LINKER} into {}", root.display());
        let arguments = ["install", "bpf-linker", "--locked", "--version", BPF_LINKER, "--root"];
        // The work is done in LLVM's library, so optimising the rest only makes the installation slower.
        let quick = ["--config=profile.release.opt-level=0", "--config=profile.release.debug=false"];
        cargo::command().args(arguments).arg(root).args(quick).run()?;
    }
    Ok(linker)
}

/// The source of Rust's standard library, at exactly rustc's version.
pub fn rust_source() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let version = Command::new("rustc").arg("--version").text()?;
    let version = version.split(' ').nth(1).context("rustc gave no version")?;
    let prefix = files::cache().join(format!("rust-src-{version}"));
    let candidates = [cargo::sysroot()?.join(LIBRARY), prefix.join(LIBRARY)];
    let find = || candidates.iter().find(|library| library.join("Cargo.lock").exists()).cloned();
    if find().is_none() {
        eprintln!("installing rust-src with rustup");
        if Command::new("rustup").args(["component", "add", "rust-src"]).run().is_err() {
            conda(&prefix, &[&format!("rust-src={version}"), "--no-deps"])?;
        }
    }
    find().context("rust-src was installed, but the library's source is not where it should be")
}

/// Fails unless the host is one that the guests' cross tools exist for.
pub fn require_x86_host() -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "guests and cross builds need an x86-64 host");
    Ok(())
}
