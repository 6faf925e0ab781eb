//! Profiles for unit tests: small ones written by hand, and arbitrary ones full of hostile text.

use std::collections::BTreeMap;
use std::sync::Arc;

use profiler_common::bucket;
use proptest::prelude::*;
use proptest::{collection, option, sample};

use super::{Column, Container, Event, Frame, Histogram, Module, Place, Profile, Samples, Stack, Symbol};

pub fn histogram(values: impl IntoIterator<Item = u64>) -> Histogram {
    let mut all = Histogram { unit: "ns".into(), ..Histogram::default() };
    for value in values {
        let buckets = [(bucket::index(value), 1)].into();
        all.merge(&Histogram {
            unit: "ns".into(),
            count: 1,
            sum: value,
            min: value,
            max: value,
            buckets,
            unfinished: 0,
        });
    }
    all
}

impl Profile {
    /// Two seconds with an event and a column for each key, all but the first read at the first one's samples.
    pub fn with_events(keys: &[&str]) -> Self {
        let event = |&key: &&str| Event { name: key.into(), key: key.into(), ..Event::default() };
        let column = |&key: &&str| {
            let unit = if key.ends_with("clock") { "ns" } else { "count" };
            Column { key: key.into(), unit: unit.into(), estimate: key != keys[0], ..Column::default() }
        };
        let (events, columns) = (keys.iter().map(event).collect(), keys.iter().map(column).collect());
        Self { duration_ns: 2_000_000_000, events, columns, ..Self::default() }
    }

    /// Adds to the row of the `folded` stack, and to every total.
    pub fn add_row(&mut self, cgroup: &str, folded: &str, samples: u64, values: &[u64]) {
        let frames = folded.split(';').map(|name| self.intern(Frame::marker(name))).collect();
        self.add_stack(
            Stack { cgroup: cgroup.into(), pid: 7, tid: 0, comm: "app".into(), frames, weight_page: None },
            samples,
            values,
        );
    }

    pub fn add_stack(&mut self, stack: Stack, samples: u64, values: &[u64]) {
        let totals = &mut self.cgroups.entry(stack.cgroup.clone()).or_default().values;
        for ((event, column), value) in self.events.iter_mut().zip(&mut self.columns).zip(values) {
            event.total += value;
            event.read += value;
            column.samples += samples;
            *totals.entry(event.key.clone()).or_default() += value;
        }
        self.samples.seen += samples;
        self.samples.kept += samples;
        self.sums_mut(stack).add(&super::Sums::new(samples, values.into()));
    }

    pub fn add_histogram(&mut self, cgroup: &str, source: &str, values: impl IntoIterator<Item = u64>) {
        self.cgroups.entry(cgroup.into()).or_default().histograms.insert(source.into(), histogram(values));
    }
}

/// Text that means something in one format or another.
fn text() -> impl Strategy<Value = String> {
    let pieces = vec![
        "main",
        "f",
        "a;b",
        " ",
        " 12",
        "# ",
        "\n",
        "\r",
        "\0",
        "\x1b[2J",
        "\"",
        "\\",
        "</script>",
        "<!--",
        "]]>",
        "&",
        "|",
        "`",
        "_[k]",
        "\u{202e}",
        "\u{feff}",
        "\u{ffff}",
        "\u{a0}",
        "語",
        "[unknown]",
        "[x+0x1]",
        "{",
    ];
    collection::vec(sample::select(pieces), 0..4).prop_map(|pieces| pieces.concat())
}

fn frame() -> impl Strategy<Value = Frame> {
    let file = (text(), option::of("[0-9a-f]{8}"), any::<u64>()).prop_map(|(name, build_id, offset)| Place::File {
        module: Arc::new(Module { path: format!("/lib/{name}"), build_id }),
        offset,
    });
    let symbol = (text(), option::of("[a-z]{1,2}\\.c"), option::of(1..500u32)).prop_map(|(name, file, line)| Symbol {
        name: name.into(),
        file: file.map(Arc::from),
        line,
        start_line: line.unwrap_or(0) / 2,
    });
    let kind = sample::select(vec!["python", "java", "generated"]).prop_map(|kind| Place::of_plain_kind(kind).unwrap());
    let place = prop_oneof![file, Just(Place::Kernel), Just(Place::Elsewhere), kind];
    (place, collection::vec(symbol, 0..3), any::<bool>(), option::of(0..9u64)).prop_map(
        |(place, symbols, is_runtime, start)| Frame {
            function_start: start.filter(|_| symbols.is_empty() && matches!(place, Place::File { .. })),
            is_runtime: is_runtime && !matches!(place, Place::Managed(_)),
            ..Frame::new(place, symbols)
        },
    )
}

/// A profile whose totals add up.
pub fn arbitrary() -> impl Strategy<Value = Profile> {
    let keys = sample::subsequence(vec!["cpu-clock", "cycles", "instructions"], 1..=3).prop_shuffle();
    let cgroup = sample::select(vec!["/", "/a", "/a/b", "/ab", "/<b>\x1b"]);
    let page = option::of(0..bucket::PAGES as u8);
    let row = (cgroup, 0..3u32, text(), collection::vec(frame(), 0..4), page, 0..50u64, [0..1u64 << 40, 0..9, 0..999]);
    (keys, collection::vec(row, 0..8), text(), any::<f64>()).prop_map(|(keys, rows, name, scale)| {
        let mut profile = Profile::with_events(&keys);
        profile.events[0].scale = Some(scale);
        profile.note(name.clone());
        for (cgroup, pid, comm, frames, weight_page, samples, values) in rows {
            let frames = frames.into_iter().map(|frame| profile.intern(frame)).collect();
            let stack = Stack { cgroup: cgroup.into(), pid, tid: 0, comm: comm.into(), frames, weight_page };
            profile.add_stack(stack, samples, &values[..keys.len()]);
            profile.add_histogram(cgroup, "runq", values);
        }
        profile.neighbours.insert("/far".into(), Container { name: Some(name.clone()), ..Container::default() });
        if let Some(cgroup) = profile.cgroups.get_mut("/a") {
            cgroup.container = Some(Container { runtime: "docker".into(), name: Some(name), ..Container::default() });
            cgroup.waited_behind.insert("/<b>\x1b".into(), 5);
            cgroup.throttled_ns = Some(9);
        }
        profile
    })
}

pub const SECOND: u64 = 1_000_000_000;
pub const START_NS: u64 = 1_800_000_000 * SECOND;

/// The sum of some seconds after [`START_NS`], which come in any order and may have gaps, and each of those seconds.
pub fn in_time() -> impl Strategy<Value = (Profile, Vec<Profile>)> {
    let starts = sample::subsequence(Vec::from_iter(0..8), 1..5).prop_shuffle();
    (starts, collection::vec(arbitrary(), 2)).prop_map(|(starts, kinds)| {
        let second = |(start, kind): (u64, &Profile)| {
            // As in a capture, a sample that has a weight is counted by its histogram.
            let unweighted =
                kind.stacks.iter().filter(|(stack, _)| stack.weight_page.is_none()).map(|(_, sums)| sums.samples);
            let seen = unweighted.chain(kind.cgroups.values().map(|cgroup| cgroup.histograms["runq"].count)).sum();
            let samples = Samples { seen, kept: seen, ..Samples::default() };
            Profile { start_ns: START_NS + start * SECOND, duration_ns: SECOND, samples, ..kind.clone() }
        };
        let (seconds, mut whole) =
            (Vec::from_iter(starts.into_iter().zip(kinds.iter().cycle()).map(second)), Profile::default());
        for mut second in seconds.clone() {
            second.ensure_slices();
            whole.merge(&second);
        }
        (whole, seconds)
    })
}

/// Each value above 0, under a key that depends on no order of frames or columns.
pub fn figures(profiles: &[&Profile]) -> BTreeMap<String, u64> {
    let mut all = BTreeMap::new();
    for profile in profiles {
        let mut put = |key, value| *all.entry(key).or_default() += value;
        for (stack, sums) in &profile.stacks {
            let frames: Vec<_> = stack.frames.iter().map(|&id| profile.frame(id)).collect();
            let row = format!("{:?}", (&stack.cgroup, stack.pid, &stack.comm, stack.weight_page, frames));
            profile.columns.iter().zip(&sums.values).for_each(|(c, &value)| put(format!("{row} {}", c.key), value));
            put(row, sums.samples);
        }
        for (path, cgroup) in &profile.cgroups {
            cgroup.values.iter().for_each(|(key, &value)| put(format!("{path} {key}"), value));
            cgroup.histograms.iter().for_each(|(key, histogram)| put(format!("{path} {key}"), histogram.sum));
        }
        profile.events.iter().for_each(|event| put(event.key.clone(), event.total));
        put("seen".into(), profile.samples.seen);
    }
    all.retain(|_, value| *value > 0);
    all
}
