//! `cargo xtask run`: builds `profiler` and runs it as root, here or in a guest.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::cargo::{self, Built};
use crate::ebpf;
use crate::process::{as_root, quote, which};
use crate::vm::{Guest, Machine};

/// What `record` and `latency` save when given no `-o`, and what they rename the previous one to.
const DEFAULT_OUTPUTS: [&str; 2] = ["profile.pb.gz", "profile.pb.gz.old"];

#[derive(clap::Args)]
pub struct Args {
    /// Run in a guest: x86_64-6.1, x86_64-6.12, arm64-6.12, or the path of a kernel image
    #[arg(long, value_name = "GUEST", value_parser = Guest::parse)]
    vm: Option<Guest>,
    /// The guest's number of CPUs [default: 2, and 1 on arm64]
    #[arg(long, requires = "vm", value_parser = clap::value_parser!(u32).range(1..=64))]
    cpus: Option<u32>,
    /// Stop the guest after this long, and show its console
    #[arg(long, value_name = "SECONDS", default_value_t = 600, requires = "vm")]
    timeout: u64,
    /// Mount the guest's perf_event controller on a cgroup v1 hierarchy
    #[arg(long, requires = "vm")]
    cgroup_v1: bool,
    /// Take ARGS as a command of its own, with `profiler` on its PATH
    #[arg(long, requires = "vm")]
    exec: bool,
    /// Use the dev profile, which builds faster
    #[arg(long)]
    dev: bool,
    /// The arguments of `profiler`
    #[arg(last = true)]
    args: Vec<String>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    ebpf::refresh()?;
    let arch = args.vm.as_ref().map_or(Arch::HOST, Guest::arch);
    let built = match args.dev {
        // The very build that the tests use, so that neither repeats the other's.
        true => cargo::build_with_suites(arch, &["portable"]),
        false => Built::by(cargo::build_for(arch)?.args(["--release", "--bin", "profiler"])),
    }?;
    let profiler = built.executable("profiler")?;
    match &args.vm {
        Some(guest) => in_guest(guest, profiler, args).map(ExitCode::from),
        None => {
            // Replacing this process hands signals and the exit status straight through.
            let path = [("PATH", env::var_os("PATH").unwrap_or_default())];
            Err(as_root(profiler, &path).args(&args.args).exec()).context("cannot run profiler as root; is sudo there?")
        }
    }
}

fn in_guest(guest: &Guest, profiler: &Path, args: &Args) -> Result<u8> {
    let mut machine = Machine::new(guest)?;
    machine.cpus = args.cpus.unwrap_or(machine.cpus);
    machine.timeout = Duration::from_secs(args.timeout);
    machine.cgroup_v1 = args.cgroup_v1;
    machine.image.add_as(profiler, Path::new("/bin/profiler"))?;

    let outputs = outputs(&args.args);
    for word in args.args.iter().flat_map(|argument| possible_paths(argument)).chain([DEFAULT_OUTPUTS[0]]) {
        machine.image.add_if_file(Path::new(word))?;
    }
    let command = if args.exec { args.args.first() } else { args.args.iter().skip_while(|&word| word != "--").nth(1) };
    if let Some(name) = command.filter(|name| !name.contains('/') && *name != "profiler")
        && let Some(program) = which(name)
    {
        machine.image.add_unless_applet(&program)?;
    }

    let words = (!args.exec).then_some("profiler").into_iter().chain(args.args.iter().map(String::as_str));
    machine.run(&words.map(quote).collect::<Vec<_>>().join(" "), &outputs)
}

/// The parts of an argument that may name files: all of it, and its words if it is a script for `sh -c`.
fn possible_paths(argument: &str) -> impl Iterator<Item = &str> {
    let words = argument.split(|letter: char| letter.is_whitespace() || ";&|()<>'\"=:,".contains(letter));
    [argument].into_iter().chain(words.filter(|word| word.contains('/')))
}

/// The files that `profiler` may write when given these arguments.
fn outputs(arguments: &[String]) -> Vec<PathBuf> {
    let mut named = DEFAULT_OUTPUTS.to_vec();
    let mut words = arguments.iter().map(String::as_str).take_while(|&word| word != "--");
    while let Some(word) = words.next() {
        // Short flags that take no value may come first, as in `-ao FILE`.
        let short =
            word.strip_prefix('-').and_then(|flags| flags.trim_start_matches(['a', 'g', 'v']).strip_prefix('o'));
        match (word, short) {
            ("--output", _) | (_, Some("")) => named.extend(words.next()),
            (_, Some(file)) => named.push(file.strip_prefix('=').unwrap_or(file)),
            _ => named.extend(word.strip_prefix("--output=")),
        }
    }
    named.into_iter().filter(|&file| file != "-").map(PathBuf::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_are_found_in_every_spelling_but_not_in_the_command() {
        let line = "record -o a -ob -o=c --output d --output=e -ao f -o - --output-dir g -- cc -o h";
        let found = outputs(&line.split(' ').map(String::from).collect::<Vec<_>>());
        assert_eq!(found[DEFAULT_OUTPUTS.len()..], ["a", "b", "c", "d", "e", "f"].map(PathBuf::from));
    }

    #[test]
    fn paths_are_found_inside_scripts() {
        let found: Vec<_> = possible_paths("./a 1&/opt/b;wait").collect();
        assert_eq!(found, ["./a 1&/opt/b;wait", "./a", "/opt/b"]);
    }
}
