//! A capture that runs in the background, and workloads that wait for it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Guard, Profile, profiler, wait_until};

/// A profiler that is capturing.
pub struct Live {
    pub process: Guard,
    folder: TempDir,
}

impl Live {
    /// Runs `profiler ARGS`, and returns once it is capturing.
    #[track_caller]
    pub fn start(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::of(profiler().args(args))
    }

    /// The same for a `command` that runs some profiler, and ends in its arguments.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        // Appended to, or stderr would overwrite what `-o /dev/stderr` wrote.
        let log = File::options().create(true).append(true).open(folder.path().join("stderr")).expect("a log file");
        let process = Guard::spawn(command.args(["-v", "-o"]).arg(folder.path().join("profile.json")).stderr(log));
        let mut live = Self { process, folder };
        wait_until("the capture has begun", || {
            assert!(live.process.try_wait().unwrap().is_none(), "the profiler ended: {}", live.stderr());
            live.stderr().contains("capturing after")
        });
        live
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("stderr")).expect("the log file")).into()
    }

    /// Waits for the unwind tables of what ran at the start. On a slow or busy machine the capture begins without them.
    #[track_caller]
    pub fn wait_for_tables(&self) {
        wait_until("the unwind tables are ready", || self.stderr().contains("the unwind tables are ready"));
    }

    /// Ends the capture as Ctrl-C would.
    #[track_caller]
    pub fn stop(mut self) -> Profile {
        self.process.signal(libc::SIGINT);
        self.wait()
    }

    /// Waits for the capture to end.
    #[track_caller]
    pub fn wait(mut self) -> Profile {
        wait_until("the profiler has ended", || self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success(), "the profiler failed: {}", self.stderr());
        Profile { stderr: self.stderr(), ..Profile::read(self.folder.path().join("profile.json")) }
    }
}

/// A workload that stops at the gates of `tests/workloads/common.h`, before and after its work.
pub struct Gated(pub Guard);

impl Gated {
    /// Starts it, and returns once it is asleep at its first gate.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut gated = Self(Guard::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped())));
        assert_eq!(gated.arrival(), "ready");
        gated
    }

    pub fn pid(&self) -> String {
        self.0.id().to_string()
    }

    /// Lets it work, and gives the numbers that it prints at its second gate.
    #[track_caller]
    pub fn work(&mut self) -> Vec<u64> {
        self.0.stdin.as_mut().expect("piped stdin").write_all(b"\n").expect("a waiting workload");
        self.arrival().split_whitespace().map(|number| number.parse().expect("a number")).collect()
    }

    #[track_caller]
    fn arrival(&mut self) -> String {
        let line = self.0.read_line();
        let stat = format!("/proc/{}/stat", self.0.id());
        wait_until("the workload sleeps", || fs::read_to_string(&stat).is_ok_and(|stat| stat.contains(") S ")));
        line
    }
}
