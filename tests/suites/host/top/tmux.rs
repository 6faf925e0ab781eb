//! A real terminal: a tmux server on a socket of its own, with a shell in a folder of its own.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread;

use profiler_tests::{Run, profiler_path, wait_until};
use tempfile::TempDir;

pub struct Tmux {
    folder: TempDir,
    /// The terminal's modes before anything ran.
    modes: String,
}

impl Tmux {
    /// The shell is dash, which has job control but does not mend the modes that a job leaves behind.
    pub fn new(width: u16, height: u16) -> Self {
        let mut tmux = Self { folder: tempfile::tempdir().unwrap(), modes: String::new() };
        tmux.run(&["new-session", "-d", "-x", &width.to_string(), "-y", &height.to_string(), "dash", "-i"]);
        // tmux answers before the pane's process has set the modes that the shell starts with.
        tmux.find("a prompt", |screen| (!screen.trim().is_empty()).then_some(()));
        tmux.modes = tmux.modes();
        tmux
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn command(&self) -> Command {
        let mut command = Command::new("tmux");
        command.args(["-u", "-f", "/dev/null", "-S"]).arg(self.folder().join("socket")).current_dir(self.folder());
        command.env("LC_ALL", "C.UTF-8").env_remove("NO_COLOR").env_remove("DEBUGINFOD_URLS");
        command
    }

    pub fn run(&self, args: &[&str]) -> String {
        Run::ok(self.command().args(args)).stdout
    }

    pub fn keys(&self, keys: &[&str]) {
        self.run(&[&["send-keys"], keys].concat());
    }

    pub fn enter(&self, line: &str) {
        self.keys(&[line, "Enter"]);
    }

    /// Runs `profiler top ARGS` with the variables in `env`. The shell then prints `status N`.
    pub fn top(&self, env: &str, args: &str) {
        let script = format!("echo $$ >pid; {env} exec '{}' top {args}", profiler_path().display());
        fs::write(self.folder().join("top.sh"), script).unwrap();
        self.enter("clear; sh top.sh; echo status $?");
    }

    /// The process that [`Self::top`] started.
    pub fn pid(&self) -> i32 {
        fs::read_to_string(self.folder().join("pid")).unwrap().trim().parse().unwrap()
    }

    pub fn screen(&self) -> String {
        self.run(&["capture-pane", "-p", "-J"])
    }

    /// Waits until `find` finds something on the screen.
    #[track_caller]
    pub fn find<T>(&self, what: &str, find: impl Fn(&str) -> Option<T>) -> T {
        let mut found = None;
        wait_until(&format!("the screen shows {what}"), || {
            found = find(&self.screen());
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits for a screen with all of `texts`.
    #[track_caller]
    pub fn shows(&self, texts: &[&str]) -> String {
        self.find(&texts.join(", "), |screen| texts.iter().all(|text| screen.contains(text)).then(|| screen.into()))
    }

    fn modes(&self) -> String {
        let device = self.run(&["display-message", "-p", "#{pane_tty}"]);
        Run::ok(Command::new("stty").args(["-g", "-F", device.trim()])).stdout
    }

    /// Whether the normal screen, the cursor and the modes are each as they were at first.
    pub fn as_found(&self) -> [bool; 3] {
        let flags = self.run(&["display-message", "-p", "#{alternate_on}#{cursor_flag}"]);
        let modes = self.modes();
        eprint!("modes at first: {}modes now:      {modes}", self.modes);
        [flags.starts_with('0'), flags.trim().ends_with('1'), modes == self.modes]
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        if thread::panicking()
            && let Ok(last) = self.command().args(["capture-pane", "-p"]).output()
        {
            eprintln!("the last screen:\n{}", String::from_utf8_lossy(&last.stdout));
        }
        let _ = self.command().arg("kill-server").output();
    }
}
