//! Whole stacks and real names for Debian's own programs, which are stripped and have no frame pointers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::{Command, Stdio};

use profiler_tests::waits::within;
use profiler_tests::{Cgroup, Guard, Run, Stack, capture, free_port, record_command, wait_for_port, wait_until};
use tempfile::TempDir;

/// A program's cgroup and working folder.
struct Site {
    cgroup: Cgroup,
    folder: TempDir,
    port: u16,
}

impl Site {
    fn new(label: &str) -> Self {
        Self { cgroup: Cgroup::new(label), folder: tempfile::tempdir().unwrap(), port: free_port() }
    }

    fn sh(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).env("PORT", self.port.to_string()).current_dir(&self.folder);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    }

    fn serve(&self, script: &str) -> Guard {
        let server = self.cgroup.spawn(self.sh(script).stderr(Stdio::null()));
        wait_for_port(self.port);
        server
    }

    /// Records the cgroup beside perf, and checks that stacks are whole and that functions of `program` have the
    /// same total shares in both.
    fn check_against_perf(&self, program: &str) {
        let pids = self.cgroup.pids().iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let data = self.folder.path().join("perf.data").display().to_string();
        let perf =
            ["perf", "record", "-qNB", "-e", "cpu-clock", "-F", "907", "--call-graph", "dwarf,32768", "-m", "32M"];
        let ours = ["record", "-F", "999", "-G", self.cgroup.path(), "--"];
        let profile = capture([&ours[..], &perf, &["-o", &data, "-p", &pids, "--", "sleep", "3"]].concat());
        profile.assert_share(0.99, |stack| stack.has("main") || starts_a_thread(stack));

        let script = Run::ok(Command::new("perf").args(["script", "--no-inline", "-F", "ip,sym,dso", "-i", &data]));
        let samples: Vec<&str> = script.stdout.split("\n\n").filter(|sample| sample.contains(program)).collect();
        let mut counts = BTreeMap::<&str, f64>::new();
        for sample in &samples {
            let own = sample.lines().filter(|line| line.contains(program) && !line.contains("[unknown]"));
            let names: BTreeSet<&str> =
                own.filter_map(|line| Some(line.trim().split_once(' ')?.1.rsplit_once(" (")?.0)).collect();
            names.into_iter().for_each(|name| *counts.entry(name).or_default() += 1.0);
        }
        let (theirs, ours) = (samples.len() as f64, profile.stacks().map(|stack| stack.samples).sum::<u64>() as f64);
        counts.retain(|_, count| *count / theirs >= 0.05);
        assert!(counts.len() >= 4 && theirs >= 100.0, "perf gave too little to compare: {counts:?}");
        let mut widest = 0f64;
        for (name, count) in &counts {
            let found = profile.stacks().filter(|stack| stack.has(name)).map(|stack| stack.samples).sum::<u64>() as f64;
            let pooled = (count + found) / (theirs + ours);
            let error = (pooled * (1.0 - pooled) * (1.0 / theirs + 1.0 / ours)).sqrt();
            let gap = (found / ours - count / theirs).abs();
            assert!(gap <= 4.5 * error + 0.02, "{name}: {found} of {ours}, but for perf {count} of {theirs}");
            widest = widest.max(gap);
        }
        eprintln!("{} functions within {widest:.3} of perf, with {ours} and {theirs} samples", counts.len());
    }
}

/// Without the C library's debug file, the root of a thread has no name.
fn starts_a_thread(stack: &Stack) -> bool {
    stack.frames.first().is_some_and(|root| root.starts_with("[libc.so") || root.contains("clone"))
}

#[test]
fn redis() {
    let site = Site::new("redis");
    let _server = site.serve("exec redis-server --bind 127.0.0.1 --port $PORT --save ''");
    let _load = Guard::spawn(&mut site.sh("exec redis-benchmark -p $PORT -P 256 -r 10000 -t set -n 1000000000 -q"));
    site.check_against_perf("/redis-");
}

#[test]
fn nginx() {
    let site = Site::new("nginx");
    let server = format!("server {{ listen 127.0.0.1:{}; return 200 hello; }}", site.port);
    let config = format!("daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {server} }}");
    fs::write(site.folder.path().join("nginx.conf"), config).unwrap();
    let _server = site.serve("exec nginx -p $PWD -e stderr -c nginx.conf");
    let _load = Guard::spawn(&mut site.sh("exec wrk -t 1 -c 16 -d 120 http://127.0.0.1:$PORT/"));
    site.check_against_perf("/nginx)");
}

#[test]
fn postgresql() {
    let site = Site::new("postgres");
    let tools = "for bin in /usr/lib/postgresql/*/bin; do PATH=$bin:$PATH; done";
    let unprivileged = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    Run::ok(
        &mut site.sh(&format!("{tools}; chown 65534 .; {unprivileged} initdb -N -A trust -U test --no-locale data")),
    );
    let _server = site.serve(&format!("{tools}; exec {unprivileged} postgres -D data -F -h 127.0.0.1 -p $PORT -k ''"));
    let pgbench = format!("{tools}; exec pgbench -h 127.0.0.1 -p $PORT -U test postgres");
    wait_until("the tables are made", || Run::of(&mut site.sh(&format!("{pgbench} -i"))).code == Some(0));
    // perf's timer starts and stops at each switch, and then disagrees about the code beside it. Longer queries switch less often.
    let query = "SELECT count(DISTINCT aid % 100), sum(abalance) FROM pgbench_accounts WHERE aid BETWEEN :first AND :first + 5000;";
    fs::write(site.folder.path().join("report.sql"), format!("\\set first random(1, 90000)\n{query}\n")).unwrap();
    let mut load =
        Guard::spawn(site.sh(&format!("{pgbench} -n -f report.sql -T 120 -P 1 2>&1")).stdout(Stdio::piped()));
    while !load.read_line().starts_with("progress") {}
    site.check_against_perf("/postgres)");
    drop(load);

    // All clients update the one branch, so they wait for each other's transactions.
    let mut load = Guard::spawn(site.sh(&format!("{pgbench} -n -c 8 -T 120 -P 1 2>&1")).stdout(Stdio::piped()));
    while !load.read_line().starts_with("progress") {}
    let profile = capture(["record", "--wall", "-G", site.cgroup.path(), "--duration", "3"]);
    let screen = profile.stderr.lines().take(40).collect::<Vec<_>>().join("\n");
    eprintln!("{screen}");
    let first_wait = screen.lines().skip_while(|line| !line.contains("~blocked")).nth(1).unwrap();
    assert!(first_wait.contains("ProcSleep") && screen.contains("~running") && screen.contains("[idle]"), "{screen}");
    for idle in ["CheckpointerMain", "BackgroundWriterMain", "ApplyLauncherMain", "select"] {
        assert!(!screen.contains(idle) && profile.sum("wall", within(idle)) > 2_500_000_000, "{idle}\n{screen}");
    }
}

#[test]
fn a_rust_release_build() {
    let site = Site::new("rust");
    let source = r#"
        use std::{collections::BTreeMap, hint::black_box};
        #[inline(never)] fn words(count: u64) -> Vec<String> { (0..count).map(|n| format!("{:x}", n * 7919 % 1009)).collect() }
        #[inline(never)] fn sort(words: &mut [String]) -> usize { words.sort(); black_box(words.len()) }
        #[inline(never)] fn index(words: Vec<String>) -> usize {
            let mut index = BTreeMap::new();
            words.into_iter().for_each(|word| *index.entry(word).or_insert(0) += 1);
            index.len()
        }
        fn main() { println!(); loop { let mut all = words(black_box(5000)); black_box((sort(&mut all), index(all))); } }"#;
    fs::write(site.folder.path().join("shop.rs"), source).unwrap();
    // The compiler that built this test, which under sudo need not be the one on the PATH.
    let rustc = std::path::Path::new(env!("CARGO")).with_file_name("rustc");
    Run::ok(Command::new(rustc).args(["-Copt-level=3", "-Cstrip=debuginfo", "shop.rs"]).current_dir(&site.folder));
    let mut program = site.cgroup.spawn(site.sh("exec ./shop").stdout(Stdio::piped()));
    program.read_line();
    site.check_against_perf("/shop)");
}

#[test]
fn the_compiler_in_a_second_build() {
    let site = Site::new("make");
    let second = site.cgroup.child("second");
    // With next to nothing to compile, a sixth of cc1's time passes before `main` or after it.
    let function = |number: u32| {
        format!(
            "void f{number}(int *v, int n) {{
                for (int i = 1; i < n; i++)
                    for (int j = i; j && v[j - 1] > v[j] % {number}; j--) {{ int t = v[j]; v[j] = v[j - 1]; v[j - 1] = t; }}
                while (n--) printf(\"%d\", v[n]);
            }}\n"
        )
    };
    for number in 0..100 {
        let source = format!("#include <stdio.h>\n{}", (2..6).map(function).collect::<String>());
        fs::write(site.folder.path().join(format!("{number}.c")), source).unwrap();
    }
    fs::write(
        site.folder.path().join("Makefile"),
        "CC = gcc\nCFLAGS = -O2\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n",
    )
    .unwrap();
    let script = "cd $0; make -sj2; echo $$ > $1/cgroup.procs; make -sBj2";
    let profile =
        record_command(&["sh", "-ec", script, site.folder.path().to_str().unwrap(), second.dir().to_str().unwrap()]);
    let compiles = |stack: &Stack| stack.comm == "cc1" && stack.cgroup == second.path();
    profile.assert_among(compiles, 0.9, |stack| stack.has("main"));
    profile.assert_among(compiles, 0.99, |stack| !stack.is_truncated());
    profile.assert_among(compiles, 0.99, |stack| stack.user_leaf() != "[unknown]");
}

#[test]
fn stripped_prometheus_has_go_names() {
    let site = Site::new("prometheus");
    let _server = site.serve(": > empty.yml; exec prometheus --config.file empty.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:$PORT");
    let _load = Guard::spawn(&mut site.sh("exec wrk -t 1 -c 4 -d 120 http://127.0.0.1:$PORT/metrics"));
    let profile = capture(["record", "-F", "999", "--duration", "2s", "-G", site.cgroup.path()]);
    profile.assert_share(0.97, |stack| !stack.user_leaf().starts_with('['));
    profile.assert_share(0.3, |stack| stack.frames.iter().any(|frame| frame.starts_with("github.com/prometheus/")));
}

#[test]
fn a_perf_map_is_found_in_namespaces_of_its_own() {
    let program = "function fibonacci(n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2) }
                   function again() { while (process.cpuUsage().user < 1.5e6) fibonacci(27) } again()";
    let script = "mount -t tmpfs none /tmp; cd /tmp; exec node --perf-basic-prof -e \"$0\"";
    let command = ["--", "unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", script, program];
    let profile = capture([&["record", "-F", "999", "--runtimes", "none"][..], &command].concat());
    profile.assert_share(0.6, |stack| stack.user_leaf().contains("fibonacci"));
}

/// They have no unwind tables, keep no register for their callers, and take their own arguments off the stack.
#[test]
fn v8s_built_ins_are_followed_as_native_code() {
    let program =
        "while (process.cpuUsage().user < 1e6) Array.from({ length: 20000 }, (_, n) => `${n * 7919 % 1009}`).sort()";
    let profile = capture(["record", "-F", "999", "--runtimes", "none", "--", "node", "--jitless", "-e", program]);
    profile.assert_share(0.97, |stack| !stack.is_truncated());
}
