//! Finding the binary under test and the workloads, and running them.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Profile;

/// The binary under test: `PROFILER_BIN`, or else the one in this test's target folder.
pub fn profiler_path() -> PathBuf {
    let path = env::var_os("PROFILER_BIN").map(PathBuf::from).unwrap_or_else(|| {
        let test = env::current_exe().expect("this test's path");
        test.ancestors().nth(2).expect("a test in target/PROFILE/deps").join("profiler")
    });
    assert!(path.is_file(), "{} is missing; run `cargo build`, or set PROFILER_BIN", path.display());
    path
}

/// A command that runs the binary under test.
pub fn profiler() -> Command {
    let mut command = Command::new(profiler_path());
    command.stdin(Stdio::null()).env_remove("DEBUGINFOD_URLS");
    command
}

/// The path of what the file `NAME` in `tests/workloads` was compiled to. Guests hold it at the same path.
pub fn workload(name: &str) -> String {
    let path = format!("{}/{name}", env!("OUT_DIR"));
    assert!(Path::new(&path).is_file(), "there is no workload {name}");
    path
}

/// Like [`workload`], for the folder that holds a language's workloads.
pub fn workload_folder(name: &str) -> String {
    let path = format!("{}/{name}", env!("OUT_DIR"));
    assert!(Path::new(&path).is_dir(), "there is no folder of workloads {name}");
    path
}

/// Runs `profiler SUBCOMMAND -o TEMPORARY.json REST...`, which must succeed, and reads the file.
#[track_caller]
pub fn capture(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Profile {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let file = folder.path().join("profile.json");
    let mut args = args.into_iter();
    let run = Run::ok(profiler().arg(args.next().expect("a subcommand")).arg("-o").arg(&file).args(args));
    Profile { stdout: run.stdout, stderr: run.stderr, ..Profile::read(file) }
}

/// What a finished command left.
#[derive(Debug)]
pub struct Run {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// Runs `command` to its end, whatever that is.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// Runs `command`, which must succeed.
    #[track_caller]
    pub fn ok(command: &mut Command) -> Self {
        Self::exits(command, 0)
    }

    /// Runs `command`, which must exit with `code`.
    #[track_caller]
    pub fn exits(command: &mut Command, code: i32) -> Self {
        let run = Self::of(command);
        assert_eq!(run.code, Some(code), "exit status of {command:?}\n{}{}", run.stdout, run.stderr);
        run
    }

    /// The profile that `-o - --format json` printed.
    #[track_caller]
    pub fn profile(self) -> Profile {
        let parsed = Profile::parse(&self.stdout);
        Profile { stdout: self.stdout, stderr: self.stderr, ..parsed }
    }
}
