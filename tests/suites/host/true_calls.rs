//! Stacks of real programs, checked against the calls in their machine code and against perf's DWARF mode.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};

use flate2::read::GzDecoder;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};
use profiler_tests::{Guard, Run, free_port, profiler, wait_for_port, workload};
use prost::Message;

use crate::agent::protocols::google;
use crate::names::build;

/// A file and an offset in it.
type Place = (String, u64);

struct Sample {
    /// In user space, leaf first.
    frames: Vec<Place>,
    count: u64,
    is_whole: bool,
    /// It is of a program called `warm-up`, which runs only so that tables are built.
    is_warm_up: bool,
}

/// The samples in a saved profile, but for those of perf.
fn read_ours(path: &Path) -> Vec<Sample> {
    let mut bytes = Vec::new();
    GzDecoder::new(fs::File::open(path).unwrap()).read_to_end(&mut bytes).unwrap();
    let profile = google::Profile::decode(&*bytes).unwrap();
    let text = |index: i64| &*profile.string_table[index as usize];
    let sample = |sample: &google::Sample| {
        let locations = Vec::from_iter(sample.location_id.iter().map(|&id| &profile.location[id as usize - 1]));
        let name = |location: &google::Location| text(profile.function[location.line[0].function_id as usize - 1].name);
        let place = |location: &&google::Location| {
            let file = text(profile.mapping.get((location.mapping_id as usize).checked_sub(1)?)?.filename);
            (!name(location).ends_with("_[k]")).then(|| (file.to_owned(), location.address))
        };
        let is_whole = locations.iter().all(|location| !["[truncated]", "[table full]"].contains(&name(location)));
        let is_warm_up = sample.label.iter().any(|it| text(it.key) == "comm" && text(it.str) == "warm-up");
        Sample {
            frames: locations.iter().filter_map(place).collect(),
            count: sample.value[0] as u64,
            is_whole,
            is_warm_up,
        }
    };
    let is_perfs = |sample: &&google::Sample| {
        sample.label.iter().any(|it| text(it.key) == "comm" && text(it.str).starts_with("perf"))
    };
    profile.sample.iter().filter(|sample| !is_perfs(sample)).map(sample).collect()
}

/// perf does not say whether a stack is whole. One that ends where one of ours does is taken to be.
fn read_perfs(path: &Path, ours: &[Sample]) -> Vec<Sample> {
    let roots: HashSet<_> =
        ours.iter().filter(|sample| sample.is_whole).filter_map(|sample| sample.frames.last()).collect();
    let script = Run::ok(Command::new("perf").args(["script", "--no-inline", "-F", "ip,dso", "-i"]).arg(path)).stdout;
    let place = |line: &str| {
        let (offset, file) = line.trim().strip_suffix(')')?.split_once(" (")?;
        Some((file.to_owned(), u64::from_str_radix(offset, 16).ok()?)).filter(|(_, offset)| offset >> 63 == 0)
    };
    let sample = |text: &str| {
        let frames = Vec::from_iter(text.lines().filter_map(place));
        Sample { is_whole: frames.last().is_none_or(|root| roots.contains(root)), frames, count: 1, is_warm_up: false }
    };
    script.split("\n\n").filter(|text| !text.trim().is_empty()).map(sample).collect()
}

/// The machine code of the files in some stacks.
#[derive(Default)]
struct Code {
    files: HashMap<String, Vec<u8>>,
    /// By the start of a function: all that it leads to without a call. `None` if it may jump anywhere.
    reached: HashMap<Place, Option<HashSet<u64>>>,
}

impl Code {
    fn bytes(&mut self, file: &str, offset: u64) -> &[u8] {
        let bytes = self.files.entry(file.into()).or_insert_with(|| fs::read(file).unwrap());
        bytes.get(offset as usize..).unwrap_or_default()
    }

    fn decode(&mut self, file: &str, offset: u64) -> Instruction {
        Decoder::with_ip(64, self.bytes(file, offset), offset, DecoderOptions::NONE).decode()
    }

    /// Whether this is the code that a signal's handler returns to. The kernel puts it on the stack, so no call leads from it
    /// to the handler, or to it from the code that was interrupted.
    fn returns_from_signal(&mut self, (file, offset): &Place) -> bool {
        // `mov rax, 15` and `syscall`.
        const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];
        let mut starts = offset.saturating_sub(SIGRETURN.len() as u64)..=offset + 1;
        file.starts_with('/') && starts.any(|start| self.bytes(file, start).starts_with(&SIGRETURN))
    }

    fn reach(&mut self, file: &str, start: u64) -> Option<HashSet<u64>> {
        let (mut reached, mut pending) = (HashSet::new(), vec![start]);
        while let Some(offset) = pending.pop() {
            let instruction = self.decode(file, offset);
            // A caller's offset is that of the last byte of its call.
            if !reached.insert(offset) || instruction.is_invalid() {
                continue;
            }
            reached.insert(instruction.next_ip() - 1);
            match instruction.flow_control() {
                FlowControl::IndirectBranch => return None,
                FlowControl::Return | FlowControl::Exception => {}
                FlowControl::UnconditionalBranch => pending.push(instruction.near_branch_target()),
                FlowControl::ConditionalBranch => {
                    pending.extend([instruction.near_branch_target(), instruction.next_ip()])
                }
                _ => pending.push(instruction.next_ip()),
            }
        }
        Some(reached)
    }

    /// Whether a call ends at `caller` that can lead to `callee`.
    fn calls(&mut self, (file, last): &Place, callee: &Place) -> bool {
        !file.starts_with('/')
            || (1..8).any(|before| {
                let call = self.decode(file, last - before);
                if call.next_ip() != last + 1 || !call.is_call_near() {
                    return call.next_ip() == last + 1 && call.is_call_near_indirect();
                }
                let target = (file.clone(), call.near_branch_target());
                if !self.reached.contains_key(&target) {
                    let reached = self.reach(file, target.1);
                    self.reached.insert(target.clone(), reached);
                }
                self.reached[&target].as_ref().is_none_or(|reached| callee.0 == *file && reached.contains(&callee.1))
            })
    }
}

/// The pairs of a callee and its supposed caller that the code rules out.
fn false_calls(samples: &[Sample]) -> Vec<&[Place]> {
    let (mut code, pairs) =
        (Code::default(), HashSet::<_>::from_iter(samples.iter().flat_map(|sample| sample.frames.windows(2))));
    eprintln!("{} distinct calls", pairs.len());
    let mut is_true =
        |pair: &[Place]| code.calls(&pair[1], &pair[0]) || pair.iter().any(|place| code.returns_from_signal(place));
    pairs.into_iter().filter(|pair| !is_true(pair)).collect()
}

fn count<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> f64 {
    samples.into_iter().map(|sample| sample.count).sum::<u64>() as f64
}

/// Runs a script in `folder` under both profilers at once. `meanwhile` is called once they have been started.
fn check(folder: &Path, script: &str, meanwhile: impl FnOnce()) {
    let perf = [
        "perf",
        "record",
        "-qNB",
        "-e",
        "cpu-clock",
        "-F",
        "307",
        "--call-graph",
        "dwarf,65528",
        "-m",
        "64M",
        "-o",
        "perf.data",
    ];
    let mut command = profiler();
    command.args(["record", "-F", "999", "-o", "ours.pb.gz", "--"]).args(perf).args(["--", "sh", "-ec", script]);
    let mut both = Guard::spawn(command.current_dir(folder).stdout(Stdio::null()).stderr(Stdio::null()));
    meanwhile();
    assert!(both.wait().unwrap().success());
    let ours = read_ours(&folder.join("ours.pb.gz"));
    let perfs = read_perfs(&folder.join("perf.data"), &ours);
    let [our_share, perfs_share] = [&ours, &perfs].map(|all| count(all.iter().filter(|it| it.is_whole)) / count(all));
    let whole_leaves: HashSet<_> = perfs.iter().filter(|it| it.is_whole).filter_map(|it| it.frames.first()).collect();
    let truncated = Vec::from_iter(ours.iter().filter(|sample| !sample.is_whole));
    let (all, all_perfs) = (count(&ours), count(&perfs));
    eprintln!("whole: {our_share:.4} of {all} samples, and for perf {perfs_share:.4} of {all_perfs}");
    let shown = Vec::from_iter(truncated.iter().take(10).map(|sample| &sample.frames));
    assert!(our_share >= 0.99 && all >= 500.0 && all_perfs >= 100.0, "{shown:x?}");
    let wrong = false_calls(&ours);
    assert!(wrong.is_empty(), "{wrong:x?}");

    // One sample may be lost to a full ring, but none at a place where only perf finds the way.
    let is_ever_whole = |leaf: &Place| ours.iter().any(|sample| sample.is_whole && sample.frames.first() == Some(leaf));
    let is_worse = |leaf: &&Place| whole_leaves.contains(leaf) && !is_ever_whole(leaf);
    let worse: HashSet<_> = truncated
        .iter()
        .filter(|sample| !sample.is_warm_up)
        .filter_map(|sample| sample.frames.first())
        .filter(is_worse)
        .collect();
    assert!(worse.is_empty(), "perf has whole stacks at {worse:x?}");
}

#[test]
fn a_skipped_frame_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let false_ones = ["auto", "fp"].map(|unwind| {
        let record = ["record", "-F", "999", "--unwind", unwind, "-o", "ours.pb.gz", "--", &workload("bare_leaf")];
        Run::ok(profiler().args(record).current_dir(&folder));
        !false_calls(&read_ours(&folder.path().join("ours.pb.gz"))).is_empty()
    });
    assert_eq!(false_ones, [false, true]);
}

#[test]
fn a_signal_frame_is_no_false_call() {
    let folder = tempfile::tempdir().unwrap();
    let record = ["record", "-e", "page-faults", "-c", "1", "-o", "ours.pb.gz", "--", &workload("in_handler")];
    Run::ok(profiler().args(record).current_dir(&folder));
    let (ours, mut code) = (read_ours(&folder.path().join("ours.pb.gz")), Code::default());
    assert!(count(ours.iter().filter(|it| it.frames.iter().any(|place| code.returns_from_signal(place)))) > 50.0);
    assert_eq!(false_calls(&ours), Vec::<&[Place]>::new());
}

#[test]
fn nginx_serving_tls() {
    let port = free_port();
    let (folder, _) = build(&format!(
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out certificate 2> /dev/null
         mkdir html; head -c 200000 /dev/urandom > html/index.html
         echo 'daemon off; master_process off; pid pid; events {{}} http {{ access_log off; server {{
             listen 127.0.0.1:{port} ssl; ssl_certificate certificate; ssl_certificate_key key; keepalive_requests 10; }} }}' > conf"
    ));
    check(folder.path(), "exec nginx -p $PWD -e stderr -c conf", || {
        wait_for_port(port);
        Run::ok(Command::new("wrk").args(["-t1", "-c4", "-d3", &format!("https://127.0.0.1:{port}/")]));
        Run::ok(Command::new("kill").args(["-QUIT", fs::read_to_string(folder.path().join("pid")).unwrap().trim()]));
    });
}

#[test]
fn a_static_musl_program() {
    let (folder, _) = build("musl-gcc -O2 -static -s $WORKLOADS/library_calls.c -o app");
    check(folder.path(), "exec ./app", || {});
}

#[test]
fn ffmpeg_encoding_video() {
    // At full speed its threads would keep the profiler from emptying the ring while the tables of its many libraries are built.
    let encode = "ffmpeg -v error -readrate 2 -f lavfi -i testsrc2=size=640x360:duration=16 -pix_fmt yuv420p -f null -c:v libx264 - \
                  -vf scale=480:270 -f null -c:v mpeg4 -\n";
    let folder = tempfile::tempdir().unwrap();
    // The first runs fill the ring with copies of stacks, faster than the tables of so many libraries are built.
    std::os::unix::fs::symlink("/usr/bin/ffmpeg", folder.path().join("warm-up")).unwrap();
    fs::write(folder.path().join("runs"), "./warm-up -version\n".repeat(3) + encode).unwrap();
    check(folder.path(), "exec xargs -a runs -L 1 env", || {});
}

#[test]
fn a_parallel_build_from_a_cold_start() {
    let (folder, _) = build(
        r#"for file in $(seq 30); do
               for number in 2 3 4 5; do echo "
                   #include <stdio.h>
                   void f$number(int *v, int n) {
                       for (int i = 1; i < n; i++)
                           for (int j = i; j && v[j - 1] > v[j] % $number; j--) { int t = v[j]; v[j] = v[j - 1]; v[j - 1] = t; }
                       while (n--) printf(\"%d\", v[n]);
                   }"
               done > $file.c
           done
           printf 'CC = gcc\nCFLAGS = -O2\nall: $(patsubst %%.c,%%.o,$(wildcard *.c))\n' > Makefile"#,
    );
    check(folder.path(), "exec make -sj4", || {});
}
