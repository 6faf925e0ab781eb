//! Settings from flags, variables and a file.

use std::fs;

use profiler_tests::{Agent, Cgroup, Run, profiler};

use super::deployed;

#[test]
fn flags_overrule_variables_and_variables_the_file() {
    let (cgroup, folder) = (Cgroup::new("settings"), tempfile::tempdir().unwrap());
    let (file, saved) = (folder.path().join("profiler.toml"), folder.path().join("saved"));
    let text = deployed("profiler.toml").replace("/var/lib/profiler", saved.to_str().unwrap());
    fs::write(&file, format!("\u{feff}pid = 999999999\n{text}").replace('\n', "\r\n")).unwrap();
    let budget = |variable: &str, flags: &[&str]| {
        let mut command = profiler();
        command.env("PROFILER_CONFIG", &file).env("PROFILER_MAX_OVERHEAD", variable);
        let mut agent = Agent::start(command.args(["serve", "-G", cgroup.path()]).args(flags));
        let budget = agent.metrics().sum("overhead_budget_ratio", &[]);
        agent.stop();
        budget
    };
    assert_eq!([budget("", &[]), budget(" 2 % ", &[]), budget("2", &["--max-overhead", "3"])], [0.01, 0.02, 0.03]);
    assert_eq!(fs::read_dir(saved).unwrap().count(), 3);
}

#[test]
fn a_wrong_setting_says_where_it_is() {
    let (cgroup, file) = (Cgroup::new("wrong"), tempfile::NamedTempFile::new().unwrap());
    let refusal = |text: &str, variables: &[(&str, &str)]| {
        fs::write(&file, text).unwrap();
        let mut command = profiler();
        command.args(["serve", "--listen=0", "-G", cgroup.path(), "--config"]).arg(file.path());
        Run::exits(command.envs(variables.iter().copied()), 2).stderr
    };
    for (said, wanted) in [
        (refusal("# a\n\nmax-overhed = 1", &[]), &["line 3", "`max-overhed`", "`max-overhead`"][..]),
        (refusal("freq = 9\ninterval = 'soon'", &[]), &["line 2", "soon"]),
        (refusal("freq = 9\nfreq = 10", &[]), &["line 2", "duplicate"]),
        (refusal(&"#".repeat(2 << 20), &[]), &["1 MiB"]),
        (refusal(&format!("label = {}", "[".repeat(100_000)), &[]), &["line 1"]),
        (refusal("", &[("PROFILER_OTLP", "collector:4318")]), &["PROFILER_OTLP", "http://"]),
        (refusal("", &[("PROFILER_CONTAINER", "")]), &["PROFILER_CONTAINER", "empty"]),
    ] {
        assert!(wanted.iter().all(|part| said.contains(part)), "{wanted:?} in {said}");
    }
}
