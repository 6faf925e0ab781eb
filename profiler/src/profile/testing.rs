//! Profiles for unit tests: small ones written by hand, and arbitrary ones full of hostile text.

use std::sync::Arc;

use profiler_common::bucket;
use proptest::prelude::*;
use proptest::{collection, option, sample};

use super::{Column, Container, Event, Frame, Histogram, Module, Place, Profile, Stack, Symbol};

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
        self.sums_mut(stack).add(&super::Sums { samples, values: values.into() });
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
