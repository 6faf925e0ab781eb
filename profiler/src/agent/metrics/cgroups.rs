//! The series of each cgroup: running totals, a limit on their number, and their end once the cgroup is gone.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use profiler_common::bucket;

use super::text::{self, Seconds, Text, label};
use crate::profile::{Cgroup, Column, Container, Profile, add};
use crate::scope::cgroup::ancestors;
use crate::sources::Source;

/// The pages whose highest values are the `le` bounds: 2^n - 1 for each n, from 1 µs to 34 s.
const TIME_PAGES: RangeInclusive<u8> = bucket::page(1023)..=bucket::page(34_000_000_000);
/// From 15 to 65,535 cycles.
const CYCLE_PAGES: RangeInclusive<u8> = 0..=bucket::page(65_535);
/// The series of a histogram of times: its bounds, `+Inf`, the sum and the count.
const HISTOGRAM_SERIES: usize = (*TIME_PAGES.end() - *TIME_PAGES.start()) as usize + 4;
/// The labels of all cgroups' series together. Past this, cgroups are folded as they are past `--max-series`.
const MOST_LABEL_BYTES: usize = 16 << 20;

/// What a total is of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Clock,
    Count,
    Throttled,
    Unfinished,
    OomKills,
    Time,
    Cycles,
}

/// By kind and key: the total and, for a histogram, the count at each bound and above the last.
#[derive(Clone, Default)]
struct Totals(BTreeMap<(Kind, String), (u64, Vec<u64>)>);

struct Series {
    labels: String,
    /// Up to the last cut, and up to the last drain if that came later.
    closed: Totals,
    current: Option<Totals>,
    /// When the cgroup last had figures, or was found to exist.
    alive: Instant,
}

pub struct Cgroups {
    series: BTreeMap<Arc<str>, Series>,
    /// Where folded cgroups go until the next cut. A change before that would take figures out of a counter.
    folded: HashMap<Arc<str>, Arc<str>>,
    /// How many cgroups were folded before the last cut.
    last_folded: usize,
    max_series: usize,
    /// The series that a cgroup can have besides those of events.
    of_sources: usize,
    grace: Duration,
}

impl Kind {
    fn pages(self) -> RangeInclusive<u8> {
        if self == Self::Time { TIME_PAGES } else { CYCLE_PAGES }
    }

    fn show(self, value: u64) -> String {
        if matches!(self, Self::Count | Self::Unfinished | Self::OomKills | Self::Cycles) {
            value.to_string()
        } else {
            Seconds(value).to_string()
        }
    }
}

fn is_function(source: &str) -> bool {
    Source::with_key(source).is_some_and(|source| source.function().is_some())
}

impl Totals {
    fn add(&mut self, profile: &Profile, cgroup: &Cgroup) {
        for (key, &value) in &cgroup.values {
            let is_clock = profile.columns.iter().any(|column| column.key == *key && column.unit == "ns");
            add(
                &mut self.0.entry((if is_clock { Kind::Clock } else { Kind::Count }, key.clone())).or_default().0,
                value,
            );
        }
        if let Some(ns) = cgroup.throttled_ns {
            add(&mut self.0.entry((Kind::Throttled, String::new())).or_default().0, ns);
        }
        // The series starts at 0, so that an alert on its increase sees the first kill.
        if cgroup.memory.is_some() {
            add(&mut self.0.entry((Kind::OomKills, String::new())).or_default().0, cgroup.oom_kills.len() as u64);
        }
        for (key, histogram) in cgroup.sources() {
            if is_function(key) {
                add(&mut self.0.entry((Kind::Unfinished, key.into())).or_default().0, histogram.unfinished);
            }
            let kind = if histogram.unit == "ns" { Kind::Time } else { Kind::Cycles };
            let (sum, counts) = self.0.entry((kind, key.into())).or_default();
            let (first, bounds) = (usize::from(*kind.pages().start()), kind.pages().len());
            add(sum, histogram.sum);
            counts.resize(bounds + 1, 0);
            for (&index, &count) in &histogram.buckets {
                counts[(usize::from(index) / bucket::PER_PAGE).saturating_sub(first).min(bounds)] += count;
            }
        }
    }
}

/// The labels that say whose a cgroup is. Those with no value are left out.
pub fn owner<'a>(path: &'a str, container: Option<&'a Container>) -> impl Iterator<Item = (&'a str, &'a str)> {
    let names = container.map(|it| [("container", &it.name), ("pod", &it.pod), ("namespace", &it.namespace)]);
    let known = names.into_iter().flatten().filter_map(|(label, name)| Some((label, name.as_deref()?)));
    [("cgroup", path)].into_iter().chain(known)
}

impl Cgroups {
    /// `sources` are the keys of the sources, all but `resident` with a histogram.
    pub fn new(max_series: usize, sources: &[&str], grace: Duration) -> Self {
        let each = sources
            .iter()
            .map(|&key| if key == Column::RESIDENT { 1 } else { HISTOGRAM_SERIES } + usize::from(is_function(key)));
        let of_sources = each.sum::<usize>() + usize::from(!sources.is_empty());
        Self { series: BTreeMap::new(), folded: HashMap::default(), last_folded: 0, max_series, of_sources, grace }
    }

    /// The cgroup whose series take the figures of `path`. The last tenth of the room is kept for parents, and the
    /// last place for the root.
    fn home(&mut self, path: &Arc<str>, room: usize) -> Arc<str> {
        if let Some(home) = self.folded.get(path) {
            return home.clone();
        }
        if self.series.contains_key(path) || self.series.len() + 1 < room - room.div_ceil(10) || &**path == "/" {
            return path.clone();
        }
        let fits = |ancestor: &&str| self.series.len() + 1 < room || self.series.contains_key(*ancestor);
        let home: Arc<str> = ancestors(path).skip(1).find(fits).unwrap_or("/").into();
        self.folded.insert(path.clone(), home.clone());
        home
    }

    /// Shows the figures since the last cut, in place of those shown before. Gives the cgroups that have new series.
    pub fn show_open(&mut self, profile: &Profile, now: Instant) -> Vec<Arc<str>> {
        let each = profile.events.len() + self.of_sources;
        let mut room = self.max_series / each.max(1);
        // Every line of a scrape repeats its cgroup's labels.
        let mut bytes: usize = self.series.values().map(|series| series.labels.len() * each).sum();
        self.series.values_mut().for_each(|series| series.current = None);
        let mut new = Vec::new();
        for (path, cgroup) in &profile.cgroups {
            if bytes > MOST_LABEL_BYTES {
                room = room.min(self.series.len());
            }
            let home = self.home(path, room);
            let series = self.series.entry(home).or_insert_with_key(|home| {
                new.push(home.clone());
                bytes += home.len() * each;
                Series { labels: text::labels(owner(home, None)), closed: Totals::default(), current: None, alive: now }
            });
            series.current.get_or_insert_with(|| series.closed.clone()).add(profile, cgroup);
            series.alive = now;
        }
        new
    }

    pub fn label(&mut self, path: &str, container: Option<Container>) {
        if let (Some(series), Some(container)) = (self.series.get_mut(path), container) {
            series.labels = text::labels(owner(path, Some(&container)));
        }
    }

    /// Adds a finished piece for good, and ends the series of cgroups that are gone.
    pub fn close(&mut self, profile: &Profile, now: Instant, exists: impl Fn(&str) -> bool) {
        self.show_open(profile, now);
        profile.cgroups.iter().for_each(|(path, cgroup)| self.label(path, cgroup.container.clone()));
        self.last_folded = std::mem::take(&mut self.folded).len();
        self.series.retain(|path, series| {
            if let Some(current) = series.current.take() {
                series.closed = current;
            }
            let overdue = now - series.alive > self.grace;
            if overdue {
                series.alive = now;
            }
            !overdue || exists(path)
        });
    }

    pub fn note(&self) -> Option<String> {
        (self.last_folded > 0).then(|| {
            format!("--max-series {} is reached; in /metrics, further cgroups count under a parent", self.max_series)
        })
    }

    pub fn write(&self, text: &mut Text) {
        for (kind, name, help) in [
            (Kind::Clock, "event_seconds_total", "Time that a clock event counted in the cgroup."),
            (Kind::Count, "events_total", "What an event counted in the cgroup."),
            (Kind::Throttled, "throttled_seconds_total", "Time for which its CPU limit held the cgroup back."),
            (Kind::OomKills, "oom_kills_total", "Processes of the cgroup that the kernel killed for memory."),
        ] {
            text.counter(name, help);
            for (labels, key, total, _) in self.all(kind) {
                let labels = [labels, &label("event", key)];
                text.sample(&labels[..if key.is_empty() { 1 } else { 2 }], kind.show(total));
            }
        }
        text.counter("unfinished_calls_total", "Calls of a timed function that never reached an exit.");
        self.all(Kind::Unfinished)
            .for_each(|(labels, key, calls, _)| text.sample(&[labels, &label("source", key)], calls));
        for (kind, name, help) in [
            (Kind::Time, "latency_seconds", "Waits in the cgroup."),
            (Kind::Cycles, "latency_cycles", "Latencies of sampled loads in the cgroup."),
        ] {
            text.family(name, "histogram", help);
            let bounds = kind.pages().map(|page| kind.show(bucket::page_bounds(page).1)).chain(["+Inf".into()]);
            let bounds: Vec<_> = bounds.map(|bound| label("le", &bound)).collect();
            for (labels, key, sum, counts) in self.all(kind) {
                let (source, mut so_far) = (label("source", key), 0);
                for (bound, count) in bounds.iter().zip(counts) {
                    so_far += count;
                    text.part("_bucket", &[labels, &source, bound], so_far);
                }
                text.part("_sum", &[labels, &source], kind.show(sum));
                text.part("_count", &[labels, &source], so_far);
            }
        }
        text.gauge("cgroups", "Cgroups with series of their own.").sample(&[], self.series.len());
        text.gauge("folded_cgroups", "Active cgroups that count under an ancestor, for --max-series.")
            .sample(&[], self.last_folded.max(self.folded.len()));
    }

    /// The labels, key, total and counts of each series of one kind.
    fn all(&self, kind: Kind) -> impl Iterator<Item = (&str, &str, u64, &[u64])> {
        self.series.values().flat_map(move |series| {
            let totals = series.current.as_ref().unwrap_or(&series.closed).0.iter();
            let of_kind = totals.filter(move |((own, _), _)| *own == kind);
            of_kind.map(|((_, key), (total, counts))| (&*series.labels, &**key, *total, &counts[..]))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each sample's name with its labels, and its value.
    fn samples(cgroups: &Cgroups) -> BTreeMap<String, f64> {
        let mut text = Text::default();
        cgroups.write(&mut text);
        let lines = text.out.lines().filter(|line| line.starts_with("profiler_latency"));
        lines
            .map(|line| line.rsplit_once(' ').map(|(name, value)| (name.into(), value.parse().unwrap())).unwrap())
            .collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn bounds_are_inclusive_and_true(edges in proptest::collection::vec((0..40u32, 0..3u64), 1..50)) {
            let waits: Vec<u64> = edges.iter().map(|&(power, step)| (1 << power) + step - 1).collect();
            let (mut profile, mut cgroups) = (Profile::default(), Cgroups::new(1000, &["runq"], Duration::ZERO));
            profile.add_histogram("/a", "runq", waits.clone());
            cgroups.show_open(&profile, Instant::now());
            let samples = samples(&cgroups);
            prop_assert_eq!(samples.len(), HISTOGRAM_SERIES);
            for (name, count) in samples {
                let Some((_, bound)) = name.split_once("le=\"") else { continue };
                let bound: f64 = bound.trim_end_matches("\"}").parse().unwrap();
                prop_assert_eq!(waits.iter().filter(|&&wait| wait as f64 / 1e9 <= bound).count() as f64, count);
            }
        }

        #[test]
        fn folding_keeps_the_limit_and_the_total_and_no_counter_falls(
            steps in proptest::collection::vec(("(/[a-d]){1,3}", proptest::bool::weighted(0.2)), 1..40),
            room in 1..24usize,
        ) {
            let limit = room * (HISTOGRAM_SERIES + 1);
            let (mut open, mut cgroups) = (Profile::default(), Cgroups::new(limit, &["runq"], Duration::MAX));
            let mut before = BTreeMap::new();
            for (done, (path, cut)) in (1..).zip(steps) {
                let mut more = Profile::default();
                more.add_histogram(&path, "runq", [5]);
                open.merge(&more);
                cgroups.show_open(&open, Instant::now());
                if cut {
                    cgroups.close(&std::mem::take(&mut open), Instant::now(), |_| true);
                }
                let now: BTreeMap<_, u64> =
                    cgroups.all(Kind::Time).map(|(labels, _, _, counts)| (labels.to_owned(), counts.iter().sum())).collect();
                prop_assert!(now.len() <= room && before.iter().all(|(labels, count)| now[labels] >= *count));
                prop_assert_eq!(now.values().sum::<u64>(), done);
                before = now;
            }
        }
    }
}
