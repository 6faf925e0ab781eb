//! The binary needs nothing beside it. `cargo xtask test` also runs this on each kind of installed binary.

use profiler_tests::{Run, profiler, workload};

#[test]
fn it_profiles_from_an_empty_folder_with_an_empty_environment() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = profiler();
    command.current_dir(&folder).env_clear().args(["record", "-o", "-", "--format", "json", "--"]);
    let profile = Run::ok(command.args([&workload("busy"), "1000"])).profile();
    profile.assert_adds_up();
    assert!(profile.share("cpu-clock", |stack| stack.has("busy_loop")) > 0.5, "{}", profile.stderr);
}
