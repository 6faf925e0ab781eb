//! What the tests of names share: a quick recording, a check of its stacks, and a real container.

use std::fs;

use serde_json::json;

use crate::{Container, Profile, Stack, capture, workload};

/// Records a command at 999 Hz.
#[track_caller]
pub fn record_command(command: &[&str]) -> Profile {
    capture(["record", "-F", "999", "--"].iter().chain(command))
}

impl<'a> Stack<'a> {
    /// The innermost frame outside the kernel, or the empty string.
    pub fn user_leaf(&self) -> &'a str {
        self.frames.iter().copied().take_while(|frame| !frame.ends_with("_[k]")).last().unwrap_or_default()
    }

    /// Whether its workload had begun its work, which `FOR_MS` in `workloads/spin.h` marks. On an emulated CPU, the
    /// start can take as long as the work.
    pub fn is_after_start(&self) -> bool {
        self.comm == "working"
    }

    /// Whether these frames occur in this order, with or without others between them.
    pub fn passes(&self, frames: &[&str]) -> bool {
        let mut own = self.frames.iter();
        frames.iter().all(|frame| own.any(|other| other == frame))
    }
}

impl Profile {
    /// Checks that of the samples in stacks that `among` accepts, at least the part `least` is in those that `good`
    /// accepts too. A failure shows the largest of the others. Shares of time would not do: when a virtual CPU is
    /// held up, one sample carries the whole pause.
    #[track_caller]
    pub fn assert_among(&self, among: impl Fn(&Stack) -> bool, least: f64, good: impl Fn(&Stack) -> bool) {
        let all: u64 = self.stacks().filter(&among).map(|stack| stack.samples).sum();
        let mut bad: Vec<Stack> =
            self.stacks().filter(|stack| stack.samples > 0 && among(stack) && !good(stack)).collect();
        let share = 1.0 - bad.iter().map(|stack| stack.samples).sum::<u64>() as f64 / all as f64;
        eprintln!("share {share:.4}, at least {least} wanted");
        bad.sort_by_key(|stack| u64::MAX - stack.samples);
        let shown: Vec<_> =
            bad.iter().take(12).map(|stack| format!("{} {}", stack.samples, stack.frames.join(";"))).collect();
        assert!(share >= least, "only {share:.4} of {all} samples; the rest:\n{}\n{}", shown.join("\n"), self.stderr);
    }

    /// Checks that at least the part `least` of the samples is in stacks that `good` accepts.
    #[track_caller]
    pub fn assert_share(&self, least: f64, good: impl Fn(&Stack) -> bool) {
        self.assert_among(|_| true, least, good);
    }

    /// The same over all samples after the workload's start.
    #[track_caller]
    pub fn assert_share_of_work(&self, least: f64, good: impl Fn(&Stack) -> bool) {
        self.assert_among(|stack| stack.is_after_start(), least, good);
    }
}

/// Starts a container with an OCI `runtime`, and checks that `--container` finds it and that its code has names.
///
/// Its program exists only in an overlay inside it, at a path where the host has another file.
pub fn check_container(runtime: &str) {
    let bundle = tempfile::tempdir().expect("a temporary folder");
    let at = |name: &str| bundle.path().join(name).display().to_string();
    for folder in ["lower", "empty"] {
        fs::create_dir_all(at(folder)).expect("a folder in the bundle");
    }
    fs::copy(workload("frameless"), at("lower/sh")).expect("a copy of the workload");
    let options = [format!("lowerdir={}:{}", at("lower"), at("empty"))];
    let overlay = json!({"destination": "/bin", "type": "overlay", "source": "overlay", "options": options});
    let container = Container::start(runtime, &["/bin/sh", "120000"], vec![overlay], &["pid", "mount", "network"]);
    let (name, cgroup) = (&container.name, &container.cgroup);
    for typed in [name, &name[..name.len() - 1]] {
        let profile = capture(["record", "-F", "999", "--duration", "500ms", "--container", typed]);
        profile.assert_share(0.9, |stack| stack.passes(&["main", "large_frame", "bottom"]));
        let container = &profile.cgroup(cgroup)["container"];
        assert_eq!((&container["runtime"], &container["name"]), (&json!(runtime), &json!(name)));
    }
}
