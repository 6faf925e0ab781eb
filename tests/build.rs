//! Compiles each `workloads/NAME.c` to `$OUT_DIR/NAME` for the target architecture.
//!
//! A first line of the form `// cflags: -O1 -pthread` gives that file's flags.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=workloads");
    let out = PathBuf::from(variable("OUT_DIR"));
    let compiler = match variable("TARGET") == variable("HOST") {
        true => "gcc".to_owned(),
        false => format!("{}-linux-gnu-gcc", variable("CARGO_CFG_TARGET_ARCH")),
    };
    for entry in fs::read_dir("workloads").expect("the workloads folder") {
        let source = entry.expect("an entry of the workloads folder").path();
        if source.extension().is_some_and(|ending| ending == "c") {
            compile(&compiler, &source, &out);
        }
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn compile(compiler: &str, source: &Path, out: &Path) {
    let text = fs::read_to_string(source).unwrap_or_else(|error| panic!("{}: {error}", source.display()));
    let flags = text.lines().next().and_then(|line| line.strip_prefix("// cflags:")).unwrap_or_default();
    let status = Command::new(compiler)
        .args(["-Wall", "-Wextra", "-Werror", "-o"])
        .arg(out.join(source.file_stem().expect("a file name")))
        .arg(source)
        // After the source, where the linker wants libraries.
        .args(flags.split_whitespace())
        .status()
        .unwrap_or_else(|error| panic!("cannot run {compiler}: {error}; `cargo xtask test` installs it"));
    assert!(status.success(), "{} does not compile", source.display());
}
