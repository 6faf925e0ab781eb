//! What slices cost the agent, and how quickly a day of its files opens.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use profiler_tests::services::Service;
use profiler_tests::time::{SECOND_NS, now};
use profiler_tests::{Cgroup, http_get};
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use crate::browser::Browser;
use crate::measure::{MB, Objects, Rounds, Tool, table, time_programs};
use crate::servers::Agent;

const FILES_IN_A_DAY: f64 = 5760.0;
/// Each pair differs only in its slices. The last takes as many samples as ten busy CPUs would give.
const AGENTS: [&str; 5] = ["--slice off", "", "--slice off --latency runq", "--latency runq", "-F 495"];

pub fn all() {
    const INTERVALS: usize = 12;
    let kinds = [Service::django, Service::spring, Service::express, Service::rails, Service::symfony];
    let services = Vec::from_iter(kinds.iter().chain(&kinds).map(|start| start()));
    let loads = Vec::from_iter(services.iter().map(Service::load));
    let target = Vec::from_iter(services.iter().map(|service| &*service.container.cgroup)).join(",");
    let timing = time_programs();
    let agents =
        AGENTS.map(|flags| Agent::start(&format!("-G {target} --max-overhead 100 --output-dir files {flags}")));
    // By then the compilers have calmed down, and every file has been read once.
    std::thread::sleep(Duration::from_secs(120));
    let spent = |agent: &Agent| [agent.tool.cpu_seconds(), Objects::of(agent.tool.process.id()).program_ns / 1e9];
    let (before, start) = (agents.each_ref().map(spent), Instant::now());
    std::thread::sleep(Duration::from_secs(15 * INTERVALS as u64));
    let (after, seconds) = (agents.each_ref().map(spent), start.elapsed().as_secs_f64());
    table(
        "`serve` on ten containers, with | Userspace, % of a core | eBPF | Together, of that without slices | File, kB | Of that without slices | A day, GiB",
    );
    let mut without = [f64::NAN; 2];
    for (index, (agent, flags)) in agents.iter().zip(AGENTS).enumerate() {
        let [own, programs] = [0, 1].map(|part| 100.0 * (after[index][part] - before[index][part]) / seconds);
        let sizes = agent.files().into_iter().rev().take(INTERVALS).map(|file| file.metadata().unwrap().len() as f64);
        let figures = [own + programs, sizes.sum::<f64>() / INTERVALS as f64];
        let [of_cpu, of_size] =
            [0, 1].map(|it| if index % 2 == 1 { format!("{:.2}", figures[it] / without[it]) } else { String::new() });
        let (kilobytes, day) = (figures[1] / 1e3, figures[1] * FILES_IN_A_DAY / f64::from(1 << 30));
        println!("| `{flags}` | {own:.2} | {programs:.2} | {of_cpu} | {kilobytes:.0} | {of_size} | {day:.2} |");
        without = figures;
    }
    let minute = Vec::from_iter(agents[1].files().into_iter().rev().take(4).map(|file| fs::read(file).unwrap()));
    drop((agents, timing, loads, services));
    println!();
    a_day(&minute);
}

fn packed(bytes: &[u8]) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

/// A saved file, ready to be written under other times.
struct Template {
    /// Its fields up to the chart, each with its number.
    head: Vec<(u32, Field)>,
    packed_rest: Vec<u8>,
}

enum Field {
    Number(u64),
    Bytes(Vec<u8>),
}

fn next_field(bytes: &mut &[u8]) -> (u32, Field) {
    let ((tag, kind), number) = (decode_key(bytes).unwrap(), decode_varint(bytes).unwrap());
    (
        tag,
        if kind == WireType::Varint {
            Field::Number(number)
        } else {
            Field::Bytes(bytes.split_off(..number as usize).unwrap().into())
        },
    )
}

fn put_field(tag: u32, field: &Field, out: &mut Vec<u8>) {
    let (kind, number, bytes) = match field {
        Field::Number(number) => (WireType::Varint, *number, &[][..]),
        Field::Bytes(bytes) => (WireType::LengthDelimited, bytes.len() as u64, &bytes[..]),
    };
    encode_key(tag, kind, out);
    encode_varint(number, out);
    out.extend(bytes);
}

impl Template {
    const START: u32 = 9;
    const TIMELINE: u32 = 1002;
    const CHART: u32 = 1003;

    fn new(file: &[u8]) -> Self {
        let (mut unpacked, mut head) = (Vec::new(), Vec::<(u32, Field)>::new());
        GzDecoder::new(file).read_to_end(&mut unpacked).unwrap();
        let mut rest = &unpacked[..];
        while head.last().is_none_or(|&(tag, _)| tag != Self::CHART) {
            head.push(next_field(&mut rest));
        }
        Self { head, packed_rest: packed(rest) }
    }

    /// Writes it so many `minutes` earlier. A gzip file may be in several parts, so only the head is packed again.
    fn write(&self, folder: &Path, minutes: u64) {
        let (back_ns, mut head, mut start_ns) = (minutes * 60 * SECOND_NS, Vec::new(), 0);
        for (tag, field) in &self.head {
            match (*tag, field) {
                (Self::START, Field::Number(ns)) => {
                    start_ns = ns - back_ns;
                    put_field(*tag, &Field::Number(start_ns), &mut head);
                }
                (Self::TIMELINE, Field::Bytes(timeline)) => put_field(*tag, &earlier(timeline, back_ns), &mut head),
                _ => put_field(*tag, field, &mut head),
            }
        }
        let time = humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + Duration::from_nanos(start_ns));
        let name = format!("profile-{}.pb.gz", time.to_string().replace([':', '-'], ""));
        fs::write(folder.join(name), [&packed(&head)[..], &self.packed_rest].concat()).unwrap();
    }
}

/// Both lists of a timeline begin with a time, and that of the slices is signed, which doubles it.
fn earlier(mut timeline: &[u8], back_ns: u64) -> Field {
    let mut moved = Vec::new();
    while !timeline.is_empty() {
        let (tag, mut field) = next_field(&mut timeline);
        if let Field::Bytes(list) = &mut field {
            let (mut rest, mut first) = (&list[..], Vec::new());
            encode_varint(decode_varint(&mut rest).unwrap() - back_ns * if tag == 2 { 2 } else { 1 }, &mut first);
            *list = [&first, rest].concat();
        }
        put_field(tag, &field, &mut moved);
    }
    Field::Bytes(moved)
}

/// A folder is made of copies of the files of one `minute`.
fn a_day(minute: &[Vec<u8>]) {
    let (templates, idle) = (Vec::from_iter(minute.iter().map(|file| Template::new(file))), Cgroup::new("idle"));
    table(
        "The folder has | GiB | `report` of a minute, ms | Its CPU, ms | Its RSS, MB | `report --by time` of all, ms | The agent's minute, ms | Its chart of all, ms | Its page with that chart, in Chromium, ms",
    );
    for (name, minutes) in [("An hour", 60), ("A day", 1440)] {
        let folder = tempfile::tempdir().unwrap();
        (0..minutes).for_each(|back| templates.iter().for_each(|template| template.write(folder.path(), back)));
        let bytes: u64 = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
        let path = folder.path().display();
        let agent =
            Agent::start(&format!("-G {} --interval 1h --output-dir {path} --output-dir-size 9GiB", idle.path()));
        let [mut report, mut cpu, mut rss, mut by_time, mut data, mut chart, mut page] =
            [(); 7].map(|()| Rounds::default());
        let timed = |rounds: &mut Rounds, work: &mut dyn FnMut()| {
            let start = Instant::now();
            work();
            rounds.push(start.elapsed().as_secs_f64() * 1e3);
        };
        let ask = |query: String| assert_eq!(http_get(agent.port, &query, "").status, 200);
        for round in 0..5 {
            let since = now() - 600 - 420 * round;
            timed(&mut report, &mut || {
                let script =
                    format!("exec $PROFILER_BIN report {path} --since @{since} --until @{} > /dev/null", since + 60);
                let tool = Tool::run(folder.path(), &script);
                cpu.push(tool.cpu_seconds() * 1e3);
                rss.push(tool.peak_rss / MB);
            });
            timed(&mut by_time, &mut || {
                drop(Tool::run(folder.path(), &format!("exec $PROFILER_BIN report {path} --by time > /dev/null")))
            });
            timed(&mut data, &mut || ask(format!("/page/data?since=@{since}&until=@{}", since + 60)));
            timed(&mut chart, &mut || ask("/page/chart?since=24h".into()));
            let mut browser = Browser::visit(format!("http://127.0.0.1:{}/#range=24h", agent.port));
            page.push(browser.eval("Number(document.documentElement.dataset.readyMs)").as_f64().unwrap());
        }
        println!(
            "| {name} | {:.2} | {report} | {cpu} | {rss} | {by_time} | {data} | {chart} | {page} |",
            bytes as f64 / f64::from(1 << 30)
        );
    }
}
