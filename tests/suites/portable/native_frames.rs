//! Stacks through frames that ordinary unwind tables do not describe.

use profiler_tests::{Stack, check_go_switches, check_no_tables, record_command, workload};

#[test]
fn code_without_tables_or_frame_pointers_has_whole_stacks() {
    check_no_tables(&workload("no_tables"));
}

#[test]
fn hand_written_frames_are_followed_or_marked() {
    let profile = record_command(&[&workload("assembly_frames")]);
    let is_inside = |stack: &Stack| ["leaf", "count_down", "returns_through_register"].iter().any(|it| stack.has(it));
    for run in [
        &["in_preserved_register", "overwrites_it", "leaves_it_alone", "leaf"][..],
        &["in_scratch_register", "count_down"],
        &["returns_through_register"],
        &["by_expression", "count_down"],
        &["on_another_stack", "leaf"],
        &["realigned_without_table", "leaf"],
    ] {
        let is_whole = |stack: &Stack| stack.frames[0] == "_start" && stack.has_run(&[&["main"], run].concat());
        profile.assert_among(|stack| stack.has(run[0]) && is_inside(stack), 1.0, is_whole);
    }
    let is_marked = |stack: &Stack| stack.frames.starts_with(&["[truncated]", "with_wrong_table", "leaf"]);
    profile.assert_among(|stack| stack.has("with_wrong_table") && is_inside(stack), 1.0, is_marked);
}

#[test]
fn the_root_of_a_fiber_is_a_root() {
    let profile = record_command(&[&workload("fibers")]);
    for first in ["context_on_heap", "context_on_own_stack", "returns_to_zero", "returns_to_label"] {
        let is_whole = |stack: &Stack| !stack.is_truncated() && stack.frames[..2].contains(&first);
        profile.assert_among(|stack| stack.has_run(&[first, "leaf"]), 1.0, is_whole);
    }
}

#[test]
fn code_that_was_moved_to_anonymous_memory_keeps_its_file() {
    let profile = record_command(&[&workload("moved_code")]);
    profile.assert_share_of_work(0.8, |stack| stack.frames[0] == "_start" && stack.has_run(&["main", "moved", "leaf"]));
}

#[test]
fn each_of_gos_switches_of_stack_is_crossed() {
    check_go_switches(&workload("stack_switches"));
}
