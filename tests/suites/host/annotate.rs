//! `annotate` on native code: against perf, and where it looks for source and machine code.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use profiler_tests::{Container, Run, assert_same_share, capture, profiler, profiler_path, workload};
use serde_json::Value;

const SOURCE: &str = include_str!("../../workloads/chase.c");

fn annotate(folder: &Path, args: &str) -> Command {
    let mut command = profiler();
    command.current_dir(folder).arg("annotate").args(args.split(' '));
    command
}

fn json(folder: &Path, args: &str) -> Value {
    serde_json::from_str(&Run::ok(annotate(folder, args).arg("--format=json")).stdout).unwrap()
}

fn hottest<'a>(annotation: &'a Value, list: &str) -> &'a Value {
    annotation[list].as_array().unwrap().iter().max_by_key(|it| it["total"].as_u64()).unwrap()
}

/// Builds the workload in `folder`, with `source` as the path in its debug information.
fn build(folder: &Path, source: &str, flags: &[&str]) {
    fs::write(folder.join("built.c"), format!("#line 1 \"{source}\"\n{SOURCE}")).unwrap();
    Run::ok(Command::new("cc").current_dir(folder).args(["-O1", "-g", "-o", "chase", "built.c"]).args(flags));
}

fn record(folder: &Path) {
    Run::ok(profiler().current_dir(folder).args(["record", "-F", "999", "--", "./chase", "300"]));
}

#[test]
fn the_hot_instruction_is_the_one_that_perf_names() {
    let folder = tempfile::tempdir().unwrap();
    let perf = |args: &str| {
        let mut command = Command::new("perf");
        command.current_dir(&folder).env("HOME", folder.path()).args(args.split(' '));
        command
    };
    let ours = ["record", "-e", "cpu-clock", "-F", "1499", "--", &workload("chase"), "2000"];
    Run::ok(perf("record -e cpu-clock -F 1009 -o perf.data --").arg(profiler_path()).args(ours));
    // Its rows are `   1893 :   1160:   mov    %eax,%esi`.
    let listing = Run::ok(&mut perf("annotate -i perf.data --stdio -n --no-source -s chase")).stdout;
    let row = |line: &str| {
        let mut parts = line.splitn(3, ':').map(str::trim);
        let (samples, address) = (parts.next()?.parse::<f64>().ok()?, u64::from_str_radix(parts.next()?, 16).ok()?);
        Some((address, (samples, parts.next()?.split_whitespace().next()?.to_owned())))
    };
    let theirs = BTreeMap::from_iter(listing.lines().filter_map(row));
    let (&address, (samples, _)) = theirs.iter().max_by(|a, b| a.1.0.total_cmp(&b.1.0)).expect(&listing);

    let ours = json(folder.path(), "chase --value samples");
    let hot = hottest(&ours, "instructions");
    assert_eq!(hot["address"], address, "{ours:#}\n{listing}");
    let shares = [
        [&hot["self"], &ours["self"]].map(|it| it.as_f64().unwrap()),
        [*samples, theirs.values().map(|it| it.0).sum()],
    ];
    assert_same_share("the hot instruction", shares[0], shares[1]);
    for instruction in ours["instructions"].as_array().unwrap() {
        let mnemonic = &theirs[&instruction["address"].as_u64().unwrap()].1;
        assert!(instruction["instruction"].as_str().unwrap().starts_with(mnemonic), "{instruction}\n{listing}");
    }
    let text = Run::ok(&mut annotate(folder.path(), "chase")).stdout;
    assert!(text.contains("at = next[at];") && text.contains("cpu-clock is not precise"), "{text}");

    let caller = json(folder.path(), "main");
    assert!(hottest(&caller, "lines")["source"].as_str().unwrap().ends_with("// the call"), "{caller:#}");
    assert!(hottest(&caller, "instructions")["instruction"].as_str().unwrap().ends_with("<chase>"), "{caller:#}");
}

#[test]
fn source_and_code_that_have_moved_are_found_in_the_folders_given() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    build(folder, "/gone/shop/src/chase.c", &[]);
    fs::create_dir_all(folder.join("checkout/src")).unwrap();
    fs::write(folder.join("checkout/src/chase.c"), SOURCE.replace('\n', "\r\n")).unwrap();
    fs::copy(folder.join("chase"), folder.join("checkout/unstripped")).unwrap();
    Run::ok(Command::new("strip").arg("--strip-debug").arg(folder.join("chase")));
    record(folder);
    // Another build now has the same path.
    build(folder, "other.c", &["-O2"]);

    let lost = json(folder, "main");
    assert_eq!(
        (&hottest(&lost, "lines")["line"], &hottest(&lost, "instructions")["instruction"]),
        (&Value::Null, &Value::Null)
    );
    assert!(["has no line", "was not found"].iter().all(|note| lost["notes"].to_string().contains(note)), "{lost:#}");

    let found = json(folder, "main --debug-dir checkout/ --source-dir checkout/");
    assert!(hottest(&found, "lines")["source"].as_str().unwrap().ends_with("// the call"), "{found:#}");
    assert!(hottest(&found, "instructions")["instruction"].as_str().unwrap().starts_with("call"), "{found:#}");
    assert!(Run::exits(&mut annotate(folder, "main --source-dir absent"), 1).stderr.contains("--source-dir absent"));
}

#[test]
fn a_program_cannot_have_a_secret_printed_as_its_source() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let lines = "the secret\x1b[2J\n".repeat(99);
    for (name, mode, is_shown) in [("open.c", 0o644, true), ("closed.c", 0o600, false), ("token", 0o644, false)] {
        let path = folder.join(name);
        fs::write(&path, &lines).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        build(folder, path.to_str().unwrap(), &[]);
        record(folder);
        let text = Run::ok(&mut annotate(folder, "chase")).stdout;
        assert_eq!((text.contains("the secret"), text.contains('\x1b')), (is_shown, false), "{text}");
    }
    fs::create_dir(folder.join("checkout")).unwrap();
    build(folder, "/shop/../../token", &[]);
    record(folder);
    assert!(!Run::ok(&mut annotate(folder, "chase --source-dir checkout")).stdout.contains("the secret"));
}

#[test]
fn a_containers_source_is_read_from_that_container_and_never_from_the_host() {
    let (inside, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let source = outside.path().join("chase.c");
    fs::write(&source, "the host's file\n".repeat(99)).unwrap();
    fs::write(inside.path().join("chase.c"), SOURCE).unwrap();
    build(inside.path(), source.to_str().unwrap(), &["-static"]);
    let place = outside.path().to_str().unwrap();
    let mounts = vec![Container::bind(inside.path(), place, "ro")];
    let container = Container::start("runc", &[&format!("{place}/chase"), "600000"], mounts, &["mount", "pid"]);
    let saved = outside.path().join("profile.pb.gz");
    capture(["record", "-G", &container.cgroup, "--duration", "2", "-o", saved.to_str().unwrap()]);

    let running = Run::ok(&mut annotate(outside.path(), "chase")).stdout;
    assert!(running.contains("at = next[at];") && running.contains("mov "), "{running}");
    drop(container);
    let ended = Run::ok(&mut annotate(outside.path(), "chase")).stdout;
    assert!(ended.contains("--source-dir names") && !ended.contains("the host's file"), "{ended}");
}
