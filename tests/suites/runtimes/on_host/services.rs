//! Real services in containers, beside the profilers that their users run today.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use profiler_tests::runtimes::{debians, installed};
use profiler_tests::services::Service;
use profiler_tests::{Live, Profile, Run, Stack, assert_same_share, capture, http_get, wait_for_port, wait_until};

/// Samples by innermost function.
type Hottest = BTreeMap<String, f64>;

fn record(service: &Service) -> Live {
    Live::start(["record", "-F", "999", "--container", &service.container.name])
}

/// Waits until the threads of this name have used this much more CPU time. On a busy machine the compilers take most of it at first.
fn serve_for(service: &Service, name: &str, seconds: u64) {
    let threads = format!("/proc/{}/task", service.first_pid());
    let used_ns = || {
        let read = |thread: &fs::DirEntry, file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
        let serving = fs::read_dir(&threads).unwrap().flatten().filter(|it| read(it, "comm").starts_with(name));
        serving.filter_map(|thread| read(&thread, "schedstat").split(' ').next()?.parse::<u64>().ok()).sum::<u64>()
    };
    let start = used_ns();
    for second in 1..=seconds {
        wait_until("the service has done its work", || used_ns() >= start + second * 1_000_000_000);
    }
}

#[track_caller]
fn assert_whole(profile: &Profile, function: &str) {
    assert!(
        profile.count(|stack| stack.is_request_thread()) > 1500 && profile.count(|stack| stack.has(function)) > 200
    );
    profile.assert_among(|stack| stack.is_request_thread(), 0.99, |stack| stack.is_whole_and_named());
    profile.assert_adds_up();
}

fn parsed(folded: &str) -> impl Iterator<Item = (Vec<&str>, f64)> {
    let lines = folded.lines().filter_map(|line| line.rsplit_once(' '));
    lines.map(|(stack, samples)| (stack.split(';').collect(), samples.parse().unwrap()))
}

/// Compares the samples inside `within`, since the peers count the time in system calls differently. `common` turns a frame
/// of either tool into the name that both have for it.
fn compare<'a>(
    stacks: impl Iterator<Item = Stack<'a>>,
    folded: &str,
    within: &str,
    common: impl Fn(&str) -> Option<String>,
) {
    let add = |hottest: &mut Hottest, frames: Vec<&str>, samples: f64| {
        let names: Vec<_> = frames.into_iter().filter_map(&common).collect();
        if names.iter().any(|name| name == within) {
            *hottest.entry(names.last().unwrap().clone()).or_default() += samples;
        }
    };
    let (mut ours, mut theirs) = (Hottest::new(), Hottest::new());
    stacks.for_each(|stack| add(&mut ours, stack.managed(), stack.samples as f64));
    parsed(folded).for_each(|(frames, samples)| add(&mut theirs, frames, samples));
    let [all_ours, all_theirs] = [&ours, &theirs].map(|hottest| hottest.values().sum::<f64>());
    assert!(all_ours >= 500.0 && all_theirs >= 500.0, "{all_ours} samples here, and {all_theirs} there");
    for hottest in [&theirs, &ours] {
        let mut top: Vec<_> = hottest.iter().collect();
        top.sort_by(|a, b| b.1.total_cmp(a.1));
        for (name, _) in &top[..10] {
            let count = |hottest: &Hottest| hottest.get(*name).copied().unwrap_or(0.0);
            assert_same_share(name, [count(&ours), all_ours], [count(&theirs), all_theirs]);
        }
    }
}

#[test]
fn django_under_gunicorn_is_whole_and_agrees_with_py_spy() {
    let service = Service::django();
    let _load = service.load();
    let (live, folded) = (record(&service), service.folder.path().join("py-spy"));
    let options = ["record", "--subprocesses", "--nolineno", "--format=raw", "--rate=211", "--duration=8", "--output"];
    let mut peer = Command::new(installed("PROFILER_DJANGO").join("bin/py-spy"));
    Run::ok(peer.args(options).arg(&folded).args(["--pid", &service.first_pid()]));
    let profile = live.stop();
    assert_whole(&profile, "cart (shop/site.py)");
    // py-spy has no classes, and shortens paths in its own way.
    let common = |frame: &str| {
        let (function, file) = frame.strip_suffix(')')?.split_once(" (")?;
        Some(format!("{} {}", function.rsplit('.').next()?, file.rsplit('/').next()?))
    };
    compare(profile.stacks(), &fs::read_to_string(folded).unwrap(), "cart site.py", common);
}

#[test]
fn spring_boot_is_whole_from_its_first_request_and_agrees_with_async_profiler() {
    let service = Service::spring();
    let live = record(&service);
    let load = service.load();
    serve_for(&service, "http-nio", 4);
    assert_whole(&live.stop(), "com.shop.Service.cart");

    // The peer samples once in a tick of the kernel's at most, and a small cart takes only a tenth of its request's time.
    drop(load);
    let _load = service.load_with("?size=600");
    // The peer changes how the VM compiles, so it comes only now.
    let agent = |options: &str| {
        let (jcmd, library) = (debians("java").program.with_file_name("jcmd"), "/srv/linux-x64/libasyncProfiler.so");
        Run::ok(Command::new(jcmd).args([&service.first_pid(), "JVMTI.agent_load", library, &format!("\"{options}\"")]))
    };
    agent("start,event=ctimer,interval=1ms");
    let live = record(&service);
    serve_for(&service, "http-nio", 13);
    let profile = live.stop();
    agent("stop,collapsed,dot,ann,norm,file=/out/peer");
    let folded = service.folder.path().join("peer");
    wait_until("async-profiler has written its stacks", || folded.exists());
    assert_whole(&profile, "com.shop.Service.cart");
    // It marks Java frames with their tier. All other frames of ours are left out already.
    let common = |frame: &str| {
        let java = ["_[j]", "_[i]", "_[0]", "_[1]"].iter().find_map(|mark| frame.strip_suffix(mark));
        java.or(Some(frame).filter(|frame| is_method(frame))).map(without_lambda_number)
    };
    compare(profile.stacks(), &fs::read_to_string(folded).unwrap(), "com.shop.Service.cart", common);
}

/// The peer keeps the number in `Service$$Lambda$908.apply`, which differs from run to run.
fn without_lambda_number(method: &str) -> String {
    match method.split_once("$$Lambda$") {
        Some((class, rest)) => {
            format!("{class}$$Lambda{}", rest.trim_start_matches(|digit: char| digit.is_ascii_digit()))
        }
        None => method.into(),
    }
}

/// Whether a frame with no mark is a Java method, whose name has a package.
fn is_method(frame: &str) -> bool {
    ["java.", "javax.", "jakarta.", "jdk.", "sun.", "com.", "org."].iter().any(|package| frame.starts_with(package))
}

#[test]
fn express_is_whole_and_agrees_with_cpu_prof() {
    let record_for = |service: &Service, query, seconds| {
        wait_for_port(service.port);
        let (live, _load) = (record(service), service.load_with(query));
        serve_for(service, "node site", seconds);
        live.stop()
    };
    let profile = record_for(&Service::express(), "", 4);
    assert!(profile.count(|stack| stack.has("cart (shop/site.js)")) > 200);
    // Between two requests the thread runs no JavaScript.
    let is_in_script =
        |stack: &Stack| stack.is_request_thread() && (stack.has("[truncated]") || !stack.managed().is_empty());
    profile.assert_among(is_in_script, 0.99, |stack| stack.is_whole_and_named());

    // The peer gives the time of an inlined function to its caller.
    let service = Service::express_with("--no-turbo-inlining --cpu-prof --cpu-prof-dir=/out --cpu-prof-name=peer");
    // Its sampling thread often waits for a CPU until the client sleeps, which is as a request begins. With short requests
    // that favours the first function of the page.
    let (profile, saved) = (record_for(&service, "?drafts=200", 4), service.folder.path().join("peer"));
    http_get(service.port, "/end", "");
    let read = || serde_json::from_slice(&fs::read(&saved).ok()?).ok();
    wait_until("Node.js has written its profile", || read().is_some());
    // The peer gives the collector's time to no function, and knows only some of the built-ins.
    let stacks =
        profile.stacks().filter(|stack| !stack.frames.iter().any(|name| name.contains("Heap::CollectGarbage")));
    let common = |frame: &str| Some(frame.strip_suffix("site.js)")?.split(' ').next()?.to_owned());
    compare(stacks, &folded_cpu_profile(&read().unwrap()), "page", common);
}

/// A profile of `--cpu-prof` is a tree, with the samples that end in each node.
fn folded_cpu_profile(profile: &serde_json::Value) -> String {
    let (mut callers, mut folded) = (BTreeMap::<u64, String>::new(), String::new());
    for node in profile["nodes"].as_array().unwrap() {
        let [name, url] = ["functionName", "url"].map(|key| node["callFrame"][key].as_str().unwrap());
        let stack = format!("{}{name} ({url})", callers.remove(&node["id"].as_u64().unwrap()).unwrap_or_default());
        let children = node["children"].as_array().into_iter().flatten();
        callers.extend(children.map(|child| (child.as_u64().unwrap(), format!("{stack};"))));
        folded += &format!("{stack} {}\n", node["hitCount"]);
    }
    folded
}

/// stackprof and Excimer take a sample only when the interpreter next looks for interrupts, which moves it from one small
/// function to another. So this compares the functions inside `within` that take a third of its time or more, with all
/// that they call.
fn compare_large(profile: &Profile, folded: &str, within: &str, common: impl Fn(&str) -> &str) {
    let add = |totals: &mut Hottest, frames: Vec<&str>, samples: f64| {
        let inner: BTreeSet<_> = frames.into_iter().map(&common).skip_while(|&name| name != within).collect();
        inner.into_iter().for_each(|name| *totals.entry(name.into()).or_default() += samples);
    };
    let (mut ours, mut theirs) = (Hottest::new(), Hottest::new());
    profile.stacks().for_each(|stack: Stack| add(&mut ours, stack.managed(), stack.samples as f64));
    parsed(folded).for_each(|(frames, samples)| add(&mut theirs, frames, samples));
    let (all_ours, all_theirs) = (ours.remove(within).unwrap(), theirs.remove(within).unwrap());
    let large: Vec<_> = theirs.iter().filter(|&(_, &samples)| 3.0 * samples >= all_theirs).collect();
    assert!(all_ours >= 500.0 && all_theirs >= 300.0 && large.len() >= 5, "{all_ours} here, {all_theirs} there");
    for (name, &samples) in large {
        assert_same_share(name, [ours.get(name).copied().unwrap_or(0.0), all_ours], [samples, all_theirs]);
    }
}

#[test]
fn rails_under_puma_is_whole_and_agrees_with_stackprof() {
    let service = Service::rails();
    let _load = service.load();
    // At first the collector may run anywhere, which it does not while the peer samples.
    let live = record(&service);
    serve_for(&service, "puma srv tp", 2);
    assert_whole(&live.stop(), "CartsController#show (shop/site.ru)");

    let live = record(&service);
    let folded = http_get(service.port, "/peer?seconds=8", "").text();
    let profile = live.stop();
    assert_whole(&profile, "CartsController#show (shop/site.ru)");
    // stackprof has no files, gives a block the name of its method, and has an address for a class with no name.
    compare_large(&profile, &folded, "CartsController#show", |frame| {
        let name = frame.strip_suffix(')').and_then(|frame| frame.rsplit_once(" (")).map_or(frame, |(name, _)| name);
        name.rsplit(" in ").next().unwrap().rsplit(">#").next().unwrap()
    });
}

#[test]
fn symfony_under_php_fpm_is_whole_and_agrees_with_excimer() {
    let service = Service::symfony();
    let record_with = |query| {
        let (_load, name) = (service.load_with(query), &service.container.name);
        capture(["record", "-F", "999", "--duration", "5s", "--container", name])
    };
    let profile = record_with("");
    // Between two requests a worker runs no PHP.
    let is_in_script = |stack: &Stack| stack.has("php_execute_script") || stack.has("[truncated]");
    assert!(profile.count(is_in_script) > 1500 && profile.count(|stack| stack.has("Shop\\Site::cart")) > 200);
    profile.assert_among(is_in_script, 0.98, |stack| stack.is_whole_and_named());

    let profile = record_with("?peer");
    let folded = fs::read_to_string(service.folder.path().join("peer")).unwrap();
    compare_large(&profile, &folded, "Shop\\Site::cart", |frame| frame);
}
