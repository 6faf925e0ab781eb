//! `cargo xtask test`: every check, in every place. A failed step does not stop the later ones.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::arch::Arch;
use crate::cargo::Built;
use crate::process::{Checked, as_root, quote};
use crate::suite::{panics, run_on_host};
use crate::vm::{Guest, Machine, debian};
use crate::{cargo, ebpf, engines, files, install, lint, peers, runtimes, tools};

#[derive(clap::Args)]
pub struct Args {
    /// Run only these steps
    #[arg(long, value_name = "STEP", value_delimiter = ',', ignore_case = true)]
    only: Vec<Step>,
    /// Run only these end-to-end suites
    #[arg(long, value_delimiter = ',', value_parser = SUITES)]
    suite: Vec<String>,
    /// Stop a guest after this long, and show its console; with --wide the default is three hours
    #[arg(long, value_name = "SECONDS", default_value_t = 2400, default_value_if("wide", "true", "10800"))]
    timeout: u64,
    /// Run each end-to-end suite this many times, to find the tests that fail only now and then
    #[arg(long, value_name = "TIMES", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// Also run the guests and tests that take too long for every change
    #[arg(long)]
    wide: bool,
    /// Run only the tests whose names contain one of these
    filter: Vec<String>,
}

const SUITES: [&str; 6] = ["portable", "host", "runtimes", "guest", "test_pmu", "arm_pmu"];
const HOST_SUITES: [&str; 3] = ["portable", "host", "runtimes"];
const X86_SUITES: [&str; 3] = ["portable", "guest", "test_pmu"];

/// What the names of the tests that depend on the version of cgroups contain.
const CGROUP_TESTS: [&str; 8] =
    ["cgroup", "container", "target", "agent::", "whole_host::", "pattern", "run_queue", "chosen_cpus"];

/// The same for the tests of runtimes that a guest runs without --wide.
const RUNTIME_TESTS: [&str; 2] = ["true_order", "verifier"];

/// What the names of the tests that depend on the CPU's registers, instructions or system call numbers contain.
const CPU_TESTS: [&str; 8] =
    ["functions::", "promises::", "latency::", "frame", "vdso", "names::kernel_code", "convoy", "wait_for_a_lock"];

/// Tests of portable that are slow on an emulated CPU, and whose subject is not the kernel. A guest runs them only with --wide.
const SLOW_TESTS: [&str; 3] = ["a_perf_map_that_is_a_trap", "sleeps_for_longer_fails_the_gate", "idle_threads_fold"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Step {
    /// Formatting and lints
    Lint,
    /// Unit tests
    Unit,
    /// `cargo install --git` and `cargo package`; unless it is named, only with --wide
    Install,
    /// The example runtime of docs/extending.md, here and in x86_64-6.1; unless it is named, only with --wide
    Example,
    /// The suites portable, host and runtimes, on this machine
    Host,
    /// The suite arm_pmu, and the tests of portable that depend on the CPU; if it is named or with --wide, all of portable and guest
    #[value(name = "arm64-6.12")]
    Arm,
    /// The suites portable, guest and test_pmu; unless it is named, only with --wide
    #[value(name = "x86_64-6.12")]
    NewX86,
    /// The suites portable, guest and test_pmu
    #[value(name = "x86_64-6.1")]
    OldX86,
    /// The suite runtimes in x86_64-6.1; unless it is named or with --wide, only a few of its tests
    #[value(name = "runtimes-6.1")]
    OldRuntimes,
    /// The suite runtimes in arm64-6.12; unless it is named, only with --wide
    #[value(name = "runtimes-arm64")]
    ArmRuntimes,
    /// The suite engines, in x86_64-6.1 under systemd; unless it is named, only with --wide
    Engines,
    /// The tests about cgroups, in x86_64-6.1 with perf_event on cgroup v1
    CgroupV1,
}

impl Step {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// The guest that the whole step runs in.
    fn guest(self) -> Option<Guest> {
        match self {
            Self::OldX86 | Self::CgroupV1 | Self::OldRuntimes | Self::Engines => Some(Guest::X86_6_1),
            Self::NewX86 => Some(Guest::X86_6_12),
            Self::Arm | Self::ArmRuntimes => Some(Guest::ARM_6_12),
            Self::Lint | Self::Unit | Self::Install | Self::Example | Self::Host => None,
        }
    }
}

struct Outcome {
    step: Step,
    result: Result<()>,
    took: Duration,
}

pub fn main(args: &Args) -> Result<()> {
    let unit_build = args.wants(Step::Unit).then(|| unit_tests(&["--no-run"]));
    beside(Vec::from_iter(unit_build), || {
        tools::install_all()?;
        if args.wants(Step::Host) {
            runtimes::on_host(args.wide)?;
        }
        // A run of chosen steps is for quick turns while editing.
        if args.only.is_empty() { ebpf::rebuild(&Arch::ALL) } else { ebpf::refresh() }
    })?;

    let wanted = |steps: &[Step]| Vec::from_iter(steps.iter().copied().filter(|&step| args.wants(step)));
    let in_turn = wanted(&[Step::Unit, Step::Host, Step::Install, Step::Example]);
    let mut outcomes = Vec::from_iter(in_turn.into_iter().map(|step| args.timed(step)));
    let longest_first = [
        Step::Arm,
        Step::OldX86,
        Step::ArmRuntimes,
        Step::NewX86,
        Step::OldRuntimes,
        Step::Engines,
        Step::CgroupV1,
        Step::Lint,
    ];
    outcomes.extend(args.side_by_side(&wanted(&longest_first)));

    eprintln!();
    let mut errors = Vec::new();
    for Outcome { step, result, took } in outcomes {
        eprintln!("{:<12} {:<6} {:>5} s", step.name(), if result.is_ok() { "ok" } else { "FAILED" }, took.as_secs());
        errors.extend(result.err().map(|error| format!("{}: {error:#}", step.name())));
    }
    let advice = "`cargo xtask test --only STEP [FILTER]` repeats one";
    ensure!(errors.is_empty(), "{} of the steps failed; {advice}\n{}", errors.len(), errors.join("\n"));
    Ok(())
}

impl Args {
    fn wants(&self, step: Step) -> bool {
        match step {
            _ if !self.only.is_empty() => self.only.contains(&step),
            Step::Lint => self.filter.is_empty() && self.suite.is_empty(),
            Step::Unit => self.suite.is_empty(),
            Step::Install | Step::Example => self.wide && self.filter.is_empty() && self.suite.is_empty(),
            Step::NewX86 | Step::ArmRuntimes => self.wide,
            Step::Engines => self.wide && self.suite.is_empty(),
            _ => true,
        }
    }

    fn timed(&self, step: Step) -> Outcome {
        eprintln!("\n=== {}", step.name());
        let start = Instant::now();
        let result = self.run(step);
        Outcome { step, result, took: start.elapsed() }
    }

    /// Runs one step for each CPU, since an emulated guest seldom keeps more busy.
    fn side_by_side(&self, steps: &[Step]) -> Vec<Outcome> {
        let next = AtomicUsize::new(0);
        let lane = || {
            let taken = std::iter::from_fn(|| steps.get(next.fetch_add(1, Relaxed)));
            taken.map(|&step| self.timed(step)).collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            let cpus = thread::available_parallelism().map_or(1, usize::from);
            let lanes: Vec<_> = (0..cpus.min(steps.len())).map(|_| scope.spawn(lane)).collect();
            lanes.into_iter().flat_map(|lane| lane.join().expect("a step panicked")).collect()
        })
    }

    fn run(&self, step: Step) -> Result<()> {
        match step {
            Step::Lint => lint::all(),
            Step::Unit => self.unit(),
            Step::Host => self.on_host(),
            Step::OldX86 | Step::NewX86 => self.in_guest(step, &X86_SUITES),
            Step::CgroupV1 => self.in_guest(step, &["portable", "guest"]),
            Step::OldRuntimes | Step::ArmRuntimes => self.in_guest(step, &["runtimes"]),
            Step::Arm => {
                let (general, pmu) = self.arm_suites().split_at(self.arm_suites().len() - 1);
                let compared = (self.filter.is_empty() && self.suite.is_empty()).then(|| self.compare_arm_rules());
                all([general, pmu].map(|suites| self.in_guest(step, suites)).into_iter().chain(compared))
            }
            Step::Engines => {
                let filter = Vec::from_iter(self.filter.iter().map(quote)).join(" ");
                engines::run(&filter, self.repeat, Duration::from_secs(self.timeout))
            }
            Step::Install => installed(),
            Step::Example => example(),
        }
    }

    /// Checks the rules that are derived from arm64 code against the compiler's, for programs that this machine does not have.
    fn compare_arm_rules(&self) -> Result<()> {
        let redis =
            debian::unpacked("redis-arm64", Arch::Aarch64, &["redis-tools".into()])?.join("usr/bin/redis-check-rdb");
        let built = cargo::build_with_suites(Arch::Aarch64, self.arm_suites())?;
        let programs = std::env::join_paths([&redis, built.executable("profiler")?])?;
        let mut test = unit_tests(&["--", "--ignored", "--nocapture", "rules_for_more_programs"]);
        test.env("PROFILER_COMPARED_PROGRAMS", programs).run_as_is()
    }

    /// The last one needs a machine of its own.
    fn arm_suites(&self) -> &'static [&'static str] {
        if self.wide || !self.only.is_empty() { &["portable", "guest", "arm_pmu"] } else { &["portable", "arm_pmu"] }
    }

    fn chosen<'a>(&self, suites: &[&'a str]) -> Vec<&'a str> {
        suites.iter().copied().filter(|suite| self.suite.is_empty() || self.suite.iter().any(|s| s == suite)).collect()
    }

    /// The unit tests use one CPU, so another prepares the guests. If that fails, the guest's step tries again and says why.
    fn unit(&self) -> Result<()> {
        let steps = [Step::OldX86, Step::Arm, Step::NewX86].into_iter().filter(|&step| self.wants(step));
        thread::scope(|scope| {
            scope.spawn(|| steps.filter_map(Step::guest).for_each(|guest| _ = Machine::prepare(&guest)));
            let tested = unit_tests(&["--no-fail-fast", "--"]).args(&self.filter).run_as_is();
            all([tested].into_iter().chain(self.wide.then(compare_event_tables)))
        })
    }

    fn on_host(&self) -> Result<()> {
        let suites = self.chosen(&HOST_SUITES);
        let built = cargo::build_with_suites(Arch::HOST, &suites)?;
        let profiler = built.executable("profiler")?;
        let arguments: Vec<_> =
            self.filter.iter().cloned().chain(self.wide.then(|| "--include-ignored".into())).collect();
        let variables =
            [runtimes::on_host(self.wide)?, if self.wide { peers::on_host()? } else { Vec::new() }].concat();
        let runs = suites.repeat(self.repeat as usize);
        // These tests leave a CPU idle most of the time, which is enough to build what the later steps need.
        beside(self.later_builds()?, || {
            all(runs.iter().map(|suite| run_on_host(built.executable(suite)?, profiler, &arguments, &variables)))
        })
    }

    /// The long builds of the steps that come after `host`.
    fn later_builds(&self) -> Result<Vec<Command>> {
        let mut builds = Vec::new();
        if self.wants(Step::Arm) {
            builds.push(cargo::suites_build(Arch::Aarch64, &self.chosen(self.arm_suites()))?);
        }
        if self.wants(Step::Lint) {
            builds.extend(lint::clippy()?);
        }
        Ok(builds)
    }

    fn in_guest(&self, step: Step, suites: &[&str]) -> Result<()> {
        let guest = &step.guest().context("the step has no guest")?;
        let suites = self.chosen(suites);
        if suites.is_empty() {
            return Ok(());
        }
        let built = cargo::build_with_suites(guest.arch(), &suites)?;
        let mut machine = Machine::new(guest)?;
        machine.timeout = Duration::from_secs(self.timeout);
        machine.label = Some(step.name());
        machine.cgroup_v1 = step == Step::CgroupV1;
        if suites != ["arm_pmu"] {
            (machine.count_instructions, machine.cpus) = (false, 2);
        }
        add_build(&machine, &built)?;
        if guest.arch() == Arch::HOST {
            machine.image.add_as(Path::new("/usr/bin/crun"), Path::new("/bin/crun"))?;
            machine.image.add_as(Path::new("/usr/sbin/runc"), Path::new("/bin/runc"))?;
        }
        if self.wide && suites.contains(&"test_pmu") {
            machine.image.add(Path::new("/usr/bin/perf"))?;
        }
        let mut filter: Vec<_> = self.filter.iter().map(quote).collect();
        let is_short = filter.is_empty() && !self.wide && self.only.is_empty();
        if machine.cgroup_v1 && filter.is_empty() {
            filter = CGROUP_TESTS.map(quote).into();
        } else if is_short && step == Step::Arm && suites == ["portable"] {
            filter = CPU_TESTS.map(quote).into();
        } else if is_short && step == Step::OldRuntimes {
            filter = RUNTIME_TESTS.map(quote).into();
        } else if is_short {
            filter = SLOW_TESTS.map(|name| format!("--skip {name}")).into();
        }
        filter.extend(self.wide.then(|| "--include-ignored".into()));
        let mut script = "export PROFILER_BIN=/bin/profiler\nstatus=0\n".to_owned();
        if suites == ["runtimes"] {
            script += &runtimes::add_to_guest(&machine.image, guest.arch())?;
            filter.push("--skip on_host::".into());
        }
        for suite in suites {
            machine.image.add_as(built.executable(suite)?, &Path::new("/suites").join(suite))?;
            let run =
                format!("echo suite {suite}\n/suites/{suite} --test-threads=1 {} || status=1\n", filter.join(" "));
            script += &run.repeat(self.repeat as usize);
        }
        ensure!(machine.run(&(script + "exit $status"), &[])? == 0, "tests failed{}", panics(&machine.stdout()?));
        Ok(())
    }
}

/// Puts the profiler and the workloads in a guest.
fn add_build(machine: &Machine, built: &Built) -> Result<()> {
    machine.image.add_as(built.executable("profiler")?, Path::new("/bin/profiler"))?;
    built.workload_files()?.iter().try_for_each(|workload| machine.image.add(workload))
}

/// Does `work` while `builds` use, one after another, the CPU time that it leaves idle. Then waits for them. The step that
/// needs a build runs it again, and reports its errors.
fn beside<T>(builds: Vec<Command>, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let builder = scope.spawn(|| {
            // SAFETY: the parameters are a valid structure. The policy is this thread's alone, and its children's.
            unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 }) };
            for mut build in builds {
                let _ = build.stdout(Stdio::null()).stderr(Stdio::null()).status();
            }
        });
        let result = work();
        if !builder.is_finished() {
            eprintln!("waiting for a build in the background");
        }
        result
    })
}

fn unit_tests(options: &[&str]) -> Command {
    let mut test = cargo::command();
    test.args(["test", "--locked", "--workspace", "--exclude", "profiler-tests"]).args(options);
    test
}

fn compare_event_tables() -> Result<()> {
    let mut test = unit_tests(&["--", "--ignored", "--nocapture", "as_perf_encodes_them"]);
    test.env("PROFILER_PERF_TABLES", peers::perfs_tables()?).run_as_is()
}

/// Fails with every error among `outcomes`.
fn all(outcomes: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}

/// Checks that each way to install gives a binary that profiles outside the checkout.
fn installed() -> Result<()> {
    let built = cargo::build_with_suites(Arch::HOST, &["portable"])?;
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let binaries =
        [install::from_git(&folder.path().join("git"))?, install::from_package(&folder.path().join("crate"))?];
    binaries
        .iter()
        .try_for_each(|binary| run_on_host(built.executable("portable")?, binary, &["standalone::".into()], &[]))
}

/// Builds both sides with the example runtime, and runs its suite here and on the oldest kernel.
fn example() -> Result<()> {
    let object = ebpf::example()?;
    let built = Built::by(cargo::suites_build(Arch::HOST, &["example"])?.arg("--features=profiler/example-runtime"))?;
    let (suite, profiler) = (built.executable("example")?, built.executable("profiler")?);
    let variables = [("PROFILER_BIN", profiler.into()), ("PROFILER_EXAMPLE_OBJECT", object.clone().into())];
    as_root(suite, &variables).run_as_is()?;

    let machine = Machine::new(&Guest::X86_6_1)?;
    add_build(&machine, &built)?;
    machine.image.add_as(suite, Path::new("/suites/example"))?;
    machine.image.write("/example.o", files::read(&object)?)?;
    let script = "PROFILER_BIN=/bin/profiler PROFILER_EXAMPLE_OBJECT=/example.o /suites/example --test-threads=1";
    ensure!(machine.run(script, &[])? == 0, "tests failed{}", panics(&machine.stdout()?));
    Ok(())
}
