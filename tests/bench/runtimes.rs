//! What the runtimes' stacks cost: for each frame, and on real services.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use profiler_tests::runtimes::{Runtime, debians, each, installed};
use profiler_tests::services::Service;
use profiler_tests::{Cgroup, Live, Profile, Run};

use crate::measure::{MB, Objects, Rounds, Tool, long_rounds, table, time_programs};

/// A frame's cost is the difference between two stacks of these depths.
const DEPTHS: [usize; 2] = [20, 220];

/// A program whose stack is a chain of functions: one that calls itself, or each another one. Its argument is the depth.
struct Chain {
    title: String,
    words: Vec<String>,
}

/// The source of the functions `f1` and up, each calling the one before; or of one `f1` that calls itself.
fn functions(is_recursive: bool, function: impl Fn(usize, usize) -> String) -> (String, usize) {
    let last = if is_recursive { 1 } else { DEPTHS[1] };
    ((1..=last).map(|number| function(number, if is_recursive { 1 } else { number - 1 })).collect(), last)
}

fn native(folder: &Path, is_recursive: bool) -> Chain {
    let (chain, last) = functions(is_recursive, |own, next| {
        // Real functions differ in size. Calls at regular distances would share few places in the cache of unwind rules.
        let padding = format!("asm(\".fill {}, 1, 0x90\");", own * own % 61);
        format!(
            "__attribute__((noipa)) void f{own}(int n) {{ {padding} if (n) f{next}(n - 1); else f0(n); sink++; }}\n"
        )
    });
    let start =
        "#include <stdlib.h>\nvolatile int sink; __attribute__((noipa)) void f0(int n) { while (sink >= 0) {} }";
    let program = folder.join(format!("chain{last}"));
    let source = program.with_extension("c");
    fs::write(&source, format!("{start}\n{chain}int main(int _, char **w) {{ f{last}(atoi(w[1]) - 1); }}")).unwrap();
    Run::ok(Command::new("gcc").args(["-O2", "-o"]).args([&program, &source]));
    Chain { title: "native".into(), words: vec![program.display().to_string()] }
}

fn version(runtime: &Runtime) -> String {
    let said = Run::ok(Command::new(&runtime.program).arg("--version")).stdout;
    let threading = if runtime.program.to_string_lossy().contains("freethreading") { ", free-threaded" } else { "" };
    said.split_whitespace().take(2).collect::<Vec<_>>().join(" ") + threading
}

fn script(folder: &Path, is_recursive: bool, runtime: &Runtime) -> Chain {
    let [start, function, call] = match runtime.kind {
        "python" => [
            "import sys\ndef f0(n):\n while 1: pass\n",
            "def OWN(n): NEXT(n - 1) if n else f0(n)\n",
            "OWN(int(sys.argv[1]) - 1)",
        ],
        "ruby" => {
            ["def f0(n) = (nil while true)\n", "def OWN(n) = n > 0 ? NEXT(n - 1) : f0(n)\n", "OWN(ARGV[0].to_i - 1)"]
        }
        // The chain is called often enough to be compiled, and then stays in its last function.
        "node" => [
            "let left = 30000; function f0(n) { if (--left < 0) stay(); } function stay() { while (true); }\n",
            "function OWN(n) { n ? NEXT(n - 1) : f0(n); }\n",
            "for (const n = process.argv[2] - 1; ; ) OWN(n);",
        ],
        _ => [
            "<?php function f0($n) { while (true); }\n",
            "function OWN($n) { $n ? NEXT($n - 1) : f0($n); }\n",
            "OWN($argv[1] - 1);",
        ],
    };
    let fill = |text: &str, own, next| text.replace("OWN", &format!("f{own}")).replace("NEXT", &format!("f{next}"));
    let (chain, last) = functions(is_recursive, |own, next| fill(function, own, next));
    let script = folder.join(format!("chain{last}.{}.txt", runtime.kind));
    fs::write(&script, format!("{start}{chain}{}", fill(call, last, 0))).unwrap();
    let flags = runtime.flags.iter().map(|&flag| flag.to_owned());
    let words = [runtime.program.display().to_string()].into_iter().chain(flags).chain([script.display().to_string()]);
    let title = if runtime.kind == "node" {
        format!("Node.js {} {}", version(runtime), runtime.flags.join(" "))
    } else {
        version(runtime)
    };
    Chain { title, words: words.collect() }
}

fn java(folder: &Path, is_recursive: bool, flag: &str, title: &str) -> Chain {
    let (chain, last) = functions(is_recursive, |own, next| {
        format!("static void f{own}(int n) {{ if (n > 0) f{next}(n - 1); else f0(n); }}\n")
    });
    // The chain is called often enough to be compiled, and then stays in its last function.
    let leaf = "static volatile int left = 30000; static void f0(int n) { if (--left < 0) stay(); }";
    let stay = "static void stay() { while (left < 0) {} }";
    let main =
        format!("public static void main(String[] w) {{ for (int n = Integer.parseInt(w[0]); ; ) f{last}(n - 1); }}");
    let (runtime, source) = (debians("java"), folder.join(format!("Chain{last}.java")));
    fs::write(&source, format!("class Chain{last} {{ {leaf} {stay} {chain} {main} }}")).unwrap();
    Run::ok(Command::new(runtime.program.with_file_name("javac")).arg(&source));
    let words =
        [runtime.program.to_str().unwrap(), "-Xbatch", flag, "-cp", folder.to_str().unwrap(), &format!("Chain{last}")];
    Chain { title: format!("{}, {title}", version(&runtime)), words: words.map(String::from).into() }
}

/// The eBPF time of one sample.
fn sample(chain: &Chain, depth: usize) -> f64 {
    let cgroup = Cgroup::new("chain");
    let _process =
        cgroup.spawn(cgroup.command("taskset").arg("1").args(&chain.words).arg(depth.to_string()).stdin(Stdio::null()));
    sleep(Duration::from_millis(if chain.title.starts_with("openjdk") || chain.title.starts_with("Node") {
        2500
    } else {
        100
    }));
    let live = Live::start(["record", "-F", "4999", "-G", cgroup.path()]);
    let cost = Objects::during(live.process.id(), || sleep(Duration::from_millis(500)));
    let profile = live.stop();
    assert!(profile.share("cpu-clock", |stack| !stack.has("[truncated]") && stack.frames.len() > depth) > 0.9);
    cost.program_ns / cost.runs
}

pub fn time_per_frame() {
    let (_timing, folder) = (time_programs(), tempfile::tempdir().unwrap());
    let chains = [false, true].map(|is_recursive| {
        let mut chains = vec![native(folder.path(), is_recursive)];
        let tiers: [&[_]; 3] = [&[], &["--no-turbo-inlining"], &["--jitless"]];
        let nodes = tiers.map(|flags| Runtime { flags: flags.into(), ..debians("node") });
        let interpreters = each("python").chain([debians("ruby"), debians("php")]).chain(nodes);
        chains.extend(interpreters.map(|runtime| script(folder.path(), is_recursive, &runtime)));
        let ways =
            [("-XX:+Inline", "compiled"), ("-XX:-Inline", "compiled with no inlining"), ("-Xint", "interpreted")];
        chains.extend(ways.map(|(flag, title)| java(folder.path(), is_recursive, flag, title)));
        chains
    });
    let mut times = vec![[Rounds::default(), Rounds::default()]; chains[0].len()];
    for _ in 0..long_rounds() {
        for (row, times) in times.iter_mut().enumerate() {
            for (chains, times) in chains.iter().zip(times) {
                let [shallow, deep] = DEPTHS.map(|depth| sample(&chains[row], depth));
                times.push((deep - shallow) / (DEPTHS[1] - DEPTHS[0]) as f64);
            }
        }
    }
    table("eBPF ns for one more frame | Each another function | Of native | Recursion | Of native");
    for (chain, [distinct, recursive]) in chains[0].iter().zip(&times) {
        let ratios = [distinct.median() / times[0][0].median(), recursive.median() / times[0][1].median()];
        println!("| {} | {distinct:.1} | {:.1} | {recursive:.1} | {:.1} |", chain.title, ratios[0], ratios[1]);
    }
}

const SECONDS: u32 = 60;

/// The tools watch the same minute, at the default rate.
pub fn services() {
    let _timing = time_programs();
    table(
        "Service | Samples | Frames in a stack | Stacks seen before | Bytes a sample | eBPF µs a sample | CPU, s | Peak MB | py-spy's CPU, s",
    );
    let starts = [Service::django, Service::spring, Service::express, Service::rails, Service::symfony];
    for (title, start) in ["Django", "Spring Boot", "Express", "Rails", "Symfony"].into_iter().zip(starts) {
        let service = start();
        let _load = service.load();
        sleep(Duration::from_secs(if title == "Spring Boot" { 30 } else { 2 }));
        let (folder, name) = (service.folder.path(), &service.container.name);
        let record =
            format!("exec $PROFILER_BIN record -v --duration {SECONDS}s --container {name} -o ours.json 2>log");
        let mut tools = vec![Tool::start(folder, &record)];
        if title == "Django" {
            let (peer, pid) = (installed("PROFILER_DJANGO").join("bin/py-spy"), service.first_pid());
            let options = format!("--nonblocking --subprocesses --rate 99 --duration {SECONDS} --format raw");
            tools.push(Tool::start(
                folder,
                &format!("exec {} record {options} -o peer -p {pid} >/dev/null", peer.display()),
            ));
        }
        Tool::finish(&mut tools);

        let (profile, log) = (Profile::read(folder.join("ours.json")), fs::read_to_string(folder.join("log")).unwrap());
        let sent = log.lines().find_map(|line| line.strip_prefix("the kernel sent ")).unwrap();
        let [bytes, new_stacks] = Vec::from_iter(sent.split(' ').filter_map(|word| word.parse::<f64>().ok()))[..]
        else {
            panic!("{sent}")
        };
        let samples = profile.count(|_| true) as f64;
        let frames: u64 = profile.stacks().map(|stack| stack.samples * stack.frames.len() as u64).sum();
        let in_kernel = tools[0].objects.program_ns / 1e9;
        println!(
            "| {title} | {samples} | {:.0} | {:.0}% | {:.0} | {:.1} | {:.2} | {:.0} | {} |",
            frames as f64 / samples,
            100.0 * (1.0 - new_stacks / samples),
            bytes / samples,
            in_kernel * 1e6 / samples,
            tools[0].cpu_seconds() + in_kernel,
            tools[0].peak_rss / MB,
            tools.get(1).map_or(String::new(), |peer| format!("{:.2}", peer.cpu_seconds())),
        );
    }
}
