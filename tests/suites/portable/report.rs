//! `profiler report`, and with it the way that every command writes its files.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::{Command, Stdio};

use profiler_tests::{Guard, Profile, Run, profiler, profiler_path, workload};
use serde_json::Value;

/// Written when the format had version 1. It is never written again: every later version must read it.
const SAVED: &[u8] = include_bytes!("../../data/format-1.pb.gz");

/// A folder that holds `saved.pb.gz`.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.path("saved.pb.gz"), SAVED).unwrap();
        folder
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn report(&self, args: &str) -> Command {
        let mut command = profiler();
        command.current_dir(&self.0).arg("report").args(args.split(' '));
        command
    }

    fn json(&self, args: &str) -> Profile {
        Run::ok(self.report(args).args(["--format", "json"])).profile()
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

/// Whether `new` says all that `old` says. Objects may have gained fields.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| includes(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(a, b)| includes(a, b))
        }
        _ => new == old,
    }
}

#[test]
fn a_file_of_format_version_1_is_read_in_full() {
    let read = Folder::new().json("saved.pb.gz");
    assert!(includes(&read.json, &Profile::parse(include_str!("../../data/format-1.json")).json), "{}", read.stdout);
}

#[test]
fn a_file_of_format_version_2_is_read_in_full() {
    let folder = Folder::new();
    fs::write(folder.path("2.pb.gz"), include_bytes!("../../data/format-2.pb.gz")).unwrap();
    let read = folder.json("2.pb.gz --by time");
    assert!(includes(&read.json, &Profile::parse(include_str!("../../data/format-2.json")).json), "{}", read.stdout);
}

#[test]
fn a_file_of_format_version_1_is_one_slice() {
    let folder = Folder::new();
    let slices = folder.json("saved.pb.gz --by time").json["slices"].take();
    assert_eq!((slices.as_array().unwrap().len(), &slices[0]["values"]["cycles"]), (1, &1_000_000.into()));
    let inside = Run::of(folder.report("saved.pb.gz --since 2026-03-01T12:30:01Z").env("TZ", "UTC")).stderr;
    assert!(inside.contains("lies in the slice from 2026-03-01 12:30:00 to 12:30:02 UTC"), "{inside}");
}

#[test]
fn files_add_up_and_narrow() {
    let folder = Folder::new();
    let twice = folder.json("saved.pb.gz saved.pb.gz");
    twice.assert_adds_up();
    assert_eq!((twice.total("cycles"), &twice.json["duration_ns"]), (2_000_000, &2_000_000_000.into()));
    for name in ["/web", "web/", "/sys/fs/cgroup/web", "shop", "3f3f3f"] {
        let web = folder.json(&format!("saved.pb.gz --cgroup {name}"));
        web.assert_adds_up();
        assert_eq!(web.total("cycles"), 800_000);
    }
    assert!(Run::exits(&mut folder.report("saved.pb.gz --cgroup we"), 1).stderr.contains("it has /batch, shop"));
    assert!(Run::exits(&mut folder.report("saved.pb.gz --value cycels"), 2).stderr.contains("cycles, instructions"));
}

#[test]
fn min_weight_keeps_the_tail_and_names_its_real_threshold() {
    let folder = Folder::new();
    let tail = folder.json("saved.pb.gz --value runq --min-weight 5ms");
    assert_eq!(tail.stacks().map(|stack| stack.leaf()).collect::<Vec<_>>(), ["wait_for_lock"]);
    assert_eq!(tail.cgroup("/web")["histograms"]["runq"]["count"], 100);
    assert!(tail.notes().iter().any(|note| note.contains("from 4.19 ms up")), "{:?}", tail.notes());
    Run::exits(&mut folder.report("saved.pb.gz --value runq --min-weight 4KiB"), 2);
}

#[test]
fn a_directory_stands_for_its_files_within_a_time() {
    let folder = Folder::new();
    fs::write(folder.path("README"), "not a profile").unwrap();
    assert_eq!(folder.json(". --since 2026-03-01T12:30:00Z --until 2026-03-01T12:31:00Z").total("cycles"), 1_000_000);
    for window in ["--since 2026-03-01T12:30:01Z", "--until 2026-03-01T12:30:00Z"] {
        assert!(Run::exits(&mut folder.report(&format!(". {window}")), 1).stderr.contains("no file's capture began"));
    }
}

#[test]
fn a_bad_file_gets_one_message() {
    let folder = Folder::new();
    fs::write(folder.path("cut"), &SAVED[..SAVED.len() / 2]).unwrap();
    fs::write(folder.path("lines"), "a;b 1\r\n\r\na;c\r\n").unwrap();
    File::create(folder.path("huge")).unwrap().set_len(1 << 40).unwrap();
    for (name, cause) in [("cut", "cut short"), ("lines", "line 3"), ("huge", "limit"), ("absent", "No such file")] {
        let message = Run::exits(&mut folder.report(name), 1).stderr;
        assert!(message.contains(cause) && message.lines().count() == 1, "{message}");
    }
}

#[test]
fn one_failing_output_does_not_stop_the_others() {
    let folder = Folder::new();
    let run = Run::exits(&mut folder.report("saved.pb.gz -o /dev/full -o /dev/null -o a.JSON -o /dev/stdout"), 1);
    assert!(run.stderr.contains("cannot write /dev/full") && run.stdout.contains("next_token"), "{run:?}");
    assert_eq!(Profile::read(folder.path("a.JSON")).total("cycles"), 1_000_000);
    // This one is found before anything is written.
    Run::exits(&mut folder.report("saved.pb.gz -o b.json -o absent/c.json"), 1);
    assert_eq!(folder.names(), ["a.JSON", "saved.pb.gz"]);
}

#[test]
fn death_in_the_middle_of_a_write_leaves_the_previous_file_and_no_other() {
    let folder = Folder::new();
    fs::write(folder.path("page.html"), "previous").unwrap();
    // The kernel kills a process at the write that passes its limit on file size.
    let script = "ulimit -c 0; ulimit -f 8; exec \"$0\" report saved.pb.gz -o page.html";
    assert_eq!(Run::of(Command::new("sh").current_dir(&folder.0).args(["-c", script]).arg(profiler_path())).code, None);
    assert_eq!(fs::read_to_string(folder.path("page.html")).unwrap(), "previous");
    assert_eq!(folder.names(), ["page.html", "saved.pb.gz"]);
}

#[test]
fn a_replaced_file_keeps_its_link_and_belongs_to_the_user_of_sudo() {
    let folder = Folder::new();
    fs::write(folder.path("real"), "previous").unwrap();
    symlink("real", folder.path("link.json")).unwrap();
    Run::ok(folder.report("saved.pb.gz -o link.json").envs([("SUDO_UID", "1234"), ("SUDO_GID", "567")]));
    assert_eq!(Profile::read(folder.path("real")).total("cycles"), 1_000_000);
    assert_eq!(fs::metadata(folder.path("real")).map(|file| (file.uid(), file.gid())).unwrap(), (1234, 567));
    assert_eq!(folder.names(), ["link.json", "real", "saved.pb.gz"]);
}

#[test]
fn the_default_file_keeps_the_previous_one() {
    let folder = Folder::new();
    fs::rename(folder.path("saved.pb.gz"), folder.path("profile.pb.gz")).unwrap();
    Run::ok(profiler().current_dir(&folder.0).args(["record", "--", &workload("busy"), "1"]));
    assert_eq!(folder.names(), ["profile.pb.gz", "profile.pb.gz.old"]);
    assert_eq!(fs::read(folder.path("profile.pb.gz.old")).unwrap(), SAVED);
    assert!(Run::ok(&mut folder.report("--by process")).stdout.starts_with("cpu-clock"));
}

#[test]
fn a_fifo_is_written_in_place_and_a_closed_pipe_ends_quietly() {
    let folder = Folder::new();
    Run::ok(Command::new("mkfifo").arg(folder.path("pipe.folded")));
    let mut writer = Guard::spawn(&mut folder.report("saved.pb.gz -o pipe.folded --by cgroup"));
    assert!(
        fs::read_to_string(folder.path("pipe.folded")).unwrap().contains("shop;main;serve;read;vfs_read_[k] 50000\n")
    );
    assert!(writer.wait().unwrap().success());

    for format in ["table", "json", "folded", "pprof", "svg", "html"] {
        let (_, closed) = std::io::pipe().unwrap();
        assert_eq!(Run::ok(folder.report("saved.pb.gz --format").arg(format).stdout(Stdio::from(closed))).stderr, "");
    }
}

#[test]
fn filters_keep_their_stacks_and_totals_follow() {
    let folder = Folder::new();
    for (filters, cycles) in [
        ("--focus escape", 400_000),
        ("--focus ESCAPE --ignore compact", 200_000),
        ("--focus ^(parse|read)$", 450_000),
        ("--focus [truncated]", 50_000),
        ("--ignore [unknown]", 1_000_000),
        ("--focus _[k]", 50_000),
        ("--ignore serve", 250_000),
        ("--pid 77", 200_000),
        ("-p 77,42", 1_000_000),
        ("--comm index", 200_000),
        ("--cgroup shop --focus escape", 200_000),
        ("--callers render", 200_000),
    ] {
        let kept = folder.json(&format!("saved.pb.gz {filters}"));
        kept.assert_adds_up();
        assert_eq!(kept.total("cycles"), cycles, "{filters}");
        // A filtered profile is saved as such.
        Run::ok(&mut folder.report(&format!("saved.pb.gz {filters} -o kept.pb.gz")));
        assert_eq!(folder.json("kept.pb.gz").json, kept.json, "{filters}");
    }
    let nothing = Run::ok(&mut folder.report("saved.pb.gz --focus absent --format folded"));
    assert_eq!((&*nothing.stdout, &*nothing.stderr), ("", "note: no stack passes the filters\n"));
    for bad in ["--focus parse(", "--pid shop", "--sort name", "--comm=\t", "--callers main --by process"] {
        Run::exits(&mut folder.report(&format!("saved.pb.gz {bad}")), 2);
    }
}

#[test]
fn tables_rank_callers_totals_and_threads() {
    let folder = Folder::new();
    let table = |args: &str| {
        let text = Run::ok(&mut folder.report(&format!("saved.pb.gz {args}"))).stdout;
        Vec::from_iter(text.split_whitespace()).join(" ")
    };
    for (args, expected) in [
        ("--callers escape", "escape: 400,000 cycles, 40.0% of all with its callees and 40.0% without"),
        ("--callers escape", "called by 50.0% 200,000 compact 50.0% 200,000 render"),
        ("--callers Render", "called by 100% 200,000 render 100% 200,000 serve share cycles calls 100% 200,000 escape"),
        ("--sort total -n 2", "0% 95.0% 950,000 1.95 M 2.05 main 0% 75.0% 750,000"),
        ("--by thread", "shop of shop (42) in shop"),
        ("--by line", "next_token"),
        ("--by thread --format folded", "indexer-77;main;compact;escape 200000"),
    ] {
        assert!(table(args).contains(expected), "{args}: {}", table(args));
    }
    let unknown = Run::exits(&mut folder.report("saved.pb.gz --callers escap"), 1).stderr;
    assert_eq!(unknown, "error: no stack has a function `escap`; try `escape`\n");
}
