//! Compiles each `workloads/NAME.c` and `NAME.cc`, and two Go programs, to `$OUT_DIR/NAME` for the target architecture.
//! The workloads of the runtimes go to folders there.
//!
//! A first line of the form `// cflags: -O1 -pthread` gives that file's flags.
//!
//! It also finds the message types that Pyroscope and OpenTelemetry publish.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=workloads");
    // The generated code asks after features of the crate that it came from.
    println!("cargo::rustc-check-cfg=cfg(feature, values(any()))");
    find_sources([("OTLP_SOURCE", "/opentelemetry-proto-0.33.1"), ("PYROSCOPE_SOURCE", "/pyroscope-2.1.5")]);
    let out = PathBuf::from(variable("OUT_DIR"));
    let arch = variable("CARGO_CFG_TARGET_ARCH");
    let prefix = if variable("TARGET") == variable("HOST") { String::new() } else { format!("{arch}-linux-gnu-") };
    for entry in fs::read_dir("workloads").expect("the workloads folder") {
        let source = entry.expect("an entry of the workloads folder").path();
        match source.extension().and_then(|ending| ending.to_str()) {
            Some("c") => compile(&format!("{prefix}gcc"), &source, &out),
            Some("cc") => compile(&format!("{prefix}g++"), &source, &out),
            _ => {}
        }
    }
    let mut javac = Command::new("javac");
    javac.args(["--release", "11", "-encoding", "UTF-8", "-Xlint:all", "-Werror", "-d"]).arg(out.join("java"));
    run(javac
        .args(["Allocations", "Cart", "Scenes", "Waits"].map(|class| format!("workloads/java/com/shop/{class}.java"))));
    for folder in ["jobs", "python", "python/shop", "node", "node/shop", "ruby", "ruby/shop", "php", "php/shop"] {
        fs::create_dir_all(out.join(folder)).expect("a folder for scripts");
        for script in fs::read_dir(Path::new("workloads").join(folder)).expect("a folder of scripts").flatten() {
            if script.path().is_file() {
                fs::copy(script.path(), out.join(folder).join(script.file_name())).expect("a copy of a script");
            }
        }
    }
    for (program, uses_c) in [("growing_stack", "0"), ("stack_switches", "1")] {
        let mut go = Command::new("go");
        go.envs([
            ("GOARCH", if arch == "aarch64" { "arm64" } else { "amd64" }),
            ("CGO_ENABLED", uses_c),
            ("CC", &format!("{prefix}gcc")),
            ("GOTOOLCHAIN", "local"),
        ]);
        go.args(["build", "-trimpath", "-ldflags=-w", "-o"]).arg(out.join(program));
        run(go.arg(format!("workloads/{program}.go")));
    }
}

/// Sets each variable to the folder of a package's source, which cargo downloads if need be.
fn find_sources(wanted: [(&str, &str); 2]) {
    let mut cargo = Command::new(variable("CARGO"));
    let listed = cargo.args(["metadata", "--locked", "--format-version=1"]).output().expect("cargo metadata");
    assert!(listed.status.success(), "cargo metadata: {}", String::from_utf8_lossy(&listed.stderr));
    let listed = String::from_utf8_lossy(&listed.stdout);
    for (name, package) in wanted {
        let mut folders = listed.split('"').filter_map(|text| text.strip_suffix("/Cargo.toml"));
        let folder = folders.find(|folder| folder.ends_with(package)).unwrap_or_else(|| panic!("no {package}"));
        println!("cargo::rerun-if-changed={folder}/Cargo.toml");
        println!("cargo::rustc-env={name}={folder}");
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn compile(compiler: &str, source: &Path, out: &Path) {
    let text = fs::read_to_string(source).unwrap_or_else(|error| panic!("{}: {error}", source.display()));
    let flags = text.lines().next().and_then(|line| line.strip_prefix("// cflags:")).unwrap_or_default();
    let mut command = Command::new(compiler);
    command.args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(out.join(source.file_stem().expect("a file name")));
    // The flags come after the source, where the linker wants libraries.
    run(command.arg(source).args(flags.split_whitespace()));
}

fn run(compiler: &mut Command) {
    let status = compiler.status();
    let status =
        status.unwrap_or_else(|error| panic!("cannot run {compiler:?}: {error}; `cargo xtask test` installs it"));
    assert!(status.success(), "{compiler:?} failed");
}
