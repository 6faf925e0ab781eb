//! Formatting and lints, for every language in the checkout. Any finding is a failure.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::process::Checked;
use crate::{cargo, ebpf, files, tools};

pub fn all() -> Result<()> {
    for manifest in ["Cargo.toml", "profiler-ebpf/Cargo.toml"] {
        cargo::command().args(["fmt", "--all", "--check", "--manifest-path", manifest]).run()?;
    }
    let c_options = ["--quiet", "--error-exitcode=1", "--enable=warning,portability,performance", "--inline-suppr"];
    linter("cppcheck", &["*.c", "*.cc"])?.args(c_options).arg("-D__x86_64__").run()?;
    linter("shellcheck", &["*.sh", ".ci/run"])?.run()?;
    linter("actionlint", &[".github/workflows/*"])?.run()?;
    let mut gofmt = Command::new("gofmt");
    let unformatted = gofmt.current_dir(files::checkout()).arg("-l").args(listed(&["*.go"])?).text()?;
    ensure!(unformatted.trim().is_empty(), "run `gofmt -w` on {unformatted}");
    // Each is a program of its own.
    for program in listed(&["*.go"])? {
        Command::new("go").env("PATH", tools::path()).current_dir(files::checkout()).args(["vet", &program]).run()?;
    }
    python()?;
    linter("rubocop", &["*.rb", "*.ru"])?.args(["--lint", "--cache=false", "--format=quiet"]).run()?;
    // A script both declares functions and runs them.
    linter("phpcs", &["*.php"])?.args(["--standard=PSR12", "--exclude=PSR1.Files.SideEffects"]).run()?;
    page_script()?;
    deploy_files()?;

    clippy()?.iter_mut().try_for_each(Command::run)
}

/// The runs of clippy that together cover all Rust code.
pub fn clippy() -> Result<Vec<Command>> {
    let mut workspace = cargo::command();
    // --all-targets alone leaves out the suites that plain `cargo test` does not run.
    workspace.args(["clippy", "--locked", "--workspace", "--all-targets", "--test", "*", "--all-features"]);
    let mut runs = vec![workspace, ebpf::cargo("clippy", Arch::HOST)?];
    runs[1].arg("--features=baseline,example-runtime");
    runs.push(ebpf::cargo("clippy", Arch::HOST)?);
    runs[2].arg("--features=remote");
    for arch in Arch::ALL {
        runs.push(ebpf::cargo("clippy", arch)?);
    }
    runs.iter_mut().for_each(|run| _ = run.args(["--", "--deny", "warnings"]));
    Ok(runs)
}

fn linters() -> Result<PathBuf> {
    tools::python_programs("linters", &["kubernetes-validate==1.37.0", "mypy==2.5.0", "ruff==0.17.8"])
}

/// The Python workloads. The Java ones are compiled with every warning as an error.
fn python() -> Result<()> {
    for command in [&["check"][..], &["format", "--check"]] {
        Command::new(linters()?.join("ruff"))
            .current_dir(files::checkout())
            .args(command)
            .args(["--no-cache", "--line-length=120", "--target-version=py39", "tests"])
            .run()?;
    }
    let options =
        ["--cache-dir=/dev/null", "--disallow-untyped-defs", "--ignore-missing-imports", "--explicit-package-bases"];
    let folder = files::checkout().join("tests/workloads/python");
    Command::new(linters()?.join("mypy")).current_dir(folder).args(options).arg(".").run()
}

/// The HTML page's script: its layout, its lints, and the types in its JSDoc comments.
fn page_script() -> Result<()> {
    const FOLDER: &str = "profiler/src/views/page";
    let tool = |name: &str| tools::node_modules().join(".bin").join(name);
    linter(tool("prettier"), &["*.js", "*.cjs", "*.ts"])?.args(["--check", "--print-width", "120"]).run()?;
    let mut eslint = linter(tool("eslint"), &["*.js"])?;
    eslint.env("NODE_PATH", tools::node_modules()).arg(format!("--config={FOLDER}/eslint.config.cjs")).run()?;
    Command::new(tool("tsc")).env("PATH", tools::path()).arg("--project").arg(files::checkout().join(FOLDER)).run()
}

/// The `host` suite checks the systemd unit and the dashboard, which takes the binary.
fn deploy_files() -> Result<()> {
    let (dockerfile, manifest) =
        (files::checkout().join("deploy/Dockerfile"), files::checkout().join("deploy/daemonset.yaml"));
    let mut lint = Command::new(tools::node_modules().join(".bin/dockerfile-utils"));
    let findings = lint.env("PATH", tools::path()).arg("lint").arg(dockerfile).text()?;
    ensure!(findings.trim().is_empty(), "deploy/Dockerfile: {findings}");
    // It carries Kubernetes's schemas with it.
    Command::new(linters()?.join("kubernetes-validate")).arg("--strict").arg(manifest).run()
}

/// A command that runs `program` on the checkout's files that match `patterns`.
fn linter(program: impl AsRef<OsStr>, patterns: &[&str]) -> Result<Command> {
    let mut command = Command::new(program);
    command.current_dir(files::checkout()).env("PATH", tools::path()).args(listed(patterns)?);
    Ok(command)
}

/// The checkout's files that match `patterns`, relative to it.
fn listed(patterns: &[&str]) -> Result<Vec<String>> {
    let mut git = Command::new("git");
    git.current_dir(files::checkout()).args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
    let listed = git.args(patterns).text()?;
    Ok(listed.split_terminator('\0').filter(|file| files::checkout().join(file).exists()).map(String::from).collect())
}
