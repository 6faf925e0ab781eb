//! Checks of native stacks that run both on our workloads as they are built here, and on other builds of them.

use crate::{Profile, Stack, record_command};

impl Stack<'_> {
    pub fn is_truncated(&self) -> bool {
        self.has("[truncated]")
    }

    /// Whether these frames follow each other, with no other between them.
    pub fn has_run(&self, frames: &[&str]) -> bool {
        self.frames.windows(frames.len()).any(|run| run == frames)
    }
}

/// Checks a build of the workload `no_tables`.
#[track_caller]
pub fn check_no_tables(program: &str) -> Profile {
    let profile = record_command(&[program]);
    let callers = ["main", "by_pointer", "by_case", "varying_frame", "large_frame"];
    profile.assert_share_of_work(0.8, |stack| stack.has("leaf"));
    // A process that exits gives up its memory, and with that its stack.
    let has_stack = |stack: &Stack| stack.is_after_start() && !stack.user_leaf().is_empty();
    profile.assert_among(has_stack, 0.99, |stack| stack.has("main") && !stack.is_truncated());
    profile.assert_among(|stack| stack.has("large_frame"), 1.0, |stack| stack.has_run(&callers));
    profile.assert_among(|stack| stack.has("handler"), 0.9, |stack| stack.passes(&["main", "handler", "leaf"]));
    profile
}

/// Checks a build of the workload `stack_switches`.
#[track_caller]
pub fn check_go_switches(program: &str) {
    let profile = record_command(&[program]);
    let is_below = |inner: &[&str], outer: &[&str]| {
        profile.assert_among(|stack| stack.passes(inner), 0.97, |stack| stack.passes(outer) && !stack.is_truncated());
    };
    profile.assert_among(
        |stack| stack.frames.iter().any(|it| it.starts_with("runtime.")),
        0.99,
        |stack| !stack.is_truncated(),
    );
    let copies = |stack: &Stack| stack.user_leaf() == "runtime.memmove" && stack.has("main.main");
    profile.assert_among(copies, 0.9, |stack| stack.has_run(&["main.framelessLeaf", "runtime.memmove"]));
    is_below(&["c_leaf"], &["runtime.goexit", "runtime.cgocall", "runtime.asmcgocall", "c_entry", "c_leaf"]);
    let through_c = ["runtime.asmcgocall", "c_entry", "crosscall2", "runtime.cgocallback", "main.callback"];
    is_below(&["main.callback", "c_leaf"], &[&["runtime.goexit"][..], &through_c, &["main.intoC", "c_leaf"]].concat());
    is_below(&["runtime.systemstack"], &["runtime.goexit", "runtime.systemstack"]);
    is_below(&["runtime.newstack", "runtime.copystack"], &["runtime.goexit", "runtime.morestack", "runtime.copystack"]);
    is_below(&["time.now"], &["main.main", "main.readsClock", "time.now"]);
    is_below(&["runtime.gosched_m"], &["runtime.mcall", "runtime.gosched_m"]);
    // Other threads get signals too.
    let is_callers = |stack: &Stack| stack.passes(&["main.main", "main.takesSignals", "runtime.sigtrampgo"]);
    profile.assert_among(|stack| stack.has("runtime.sigtrampgo") && stack.has("syscall.Tgkill"), 0.97, is_callers);
    is_below(&["runtime.sigpanic"], &["main.main", "main.recovers", "main.faults", "runtime.sigpanic"]);
}
