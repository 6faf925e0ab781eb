//! Summing samples by stack.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;
use profiler_common::bucket;

use super::events::{Attr, Events, Sample};
use super::frames::Frames;
use super::tasks::Tasks;
use crate::formats::load::{self, NO_CGROUP};
use crate::profile::time::{Figure, MOST_SLICES, Span, Timeline, longer_slice, part};
use crate::profile::{Column, Event, Histogram, Profile, Stack, add};
use crate::scope::container;

const WEIGHT: &str = "weight";
/// A row has a value for each event, so many of both would take far more memory than the file does.
const MOST_VALUES: usize = 1 << 27;

pub struct Rows<'a> {
    events: &'a Events,
    /// Its first column of values is the weights', and the rest are the events'. Its stacks have indices into `frames`.
    profile: Profile,
    frames: Frames,
    /// By id and thread, the count at the last sample.
    last_counts: HashMap<(u64, u32), u64>,
    to_clock_ns: Option<u64>,
    no_cgroup: Arc<str>,
}

/// An event's name and its modifiers, as in `cycles:ppu` and `cpu/mem-loads/P`.
fn split_modifiers(typed: &str) -> (&str, &str) {
    let rest = typed.trim_end_matches(|letter| "ukhIGHpPSDWebR".contains(letter));
    let name = rest.strip_suffix(':').or(Some(rest).filter(|rest| rest.ends_with('/')));
    name.map_or((typed, ""), |name| (name, &typed[rest.len()..]))
}

impl<'a> Rows<'a> {
    /// `span` holds the times of all samples.
    pub fn new(events: &'a Events, span: Span, to_clock_ns: Option<u64>) -> Self {
        let mut profile = Profile { duration_ns: span.length_ns(), ..Profile::default() };
        profile.columns.push(Column { key: WEIGHT.into(), unit: "cycles".into(), ..Column::default() });
        for (index, attr) in events.all.iter().enumerate() {
            let (name, modifiers) = split_modifiers(events.names.get(index).map_or("event", |name| name));
            let earlier = profile.events.iter().filter(|it| it.name == name).count() + usize::from(name == WEIGHT);
            let key = if earlier == 0 { name.into() } else { format!("{name}#{}", earlier + 1) };
            let is_time = attr.is_clock() || events.is_off_cpu(index);
            profile.columns.push(Column {
                key: key.clone(),
                unit: if is_time { "ns" } else { "count" }.into(),
                ..Column::default()
            });
            let attributes =
                [("type", attr.kind.into()), ("config", attr.config)].into_iter().filter(|&(_, it)| it != 0);
            let (attributes, group) = (attributes.map(|(field, value)| (field.into(), value)).collect(), index as u32);
            profile.events.push(Event {
                name: name.into(),
                key,
                group,
                modifiers: modifiers.into(),
                attributes,
                ..Event::default()
            });
        }
        if let Some(to_clock_ns) = to_clock_ns {
            let mut slice_ns = 1_000_000_000;
            while span.length_ns() / slice_ns >= MOST_SLICES as u64 - 2 {
                slice_ns = longer_slice(slice_ns);
            }
            profile.start_ns = span.start_ns.wrapping_add(to_clock_ns);
            profile.timeline = Timeline::of_capture(slice_ns, Span::new(profile.start_ns, profile.duration_ns));
        }
        let (frames, last_counts) = Default::default();
        Self { events, profile, frames, last_counts, to_clock_ns, no_cgroup: NO_CGROUP.into() }
    }

    pub fn add(&mut self, sample: &Sample, misc: u16, time_ns: u64, tasks: &mut Tasks) -> Result<()> {
        let weight = sample.weight.filter(|&weight| weight > 0);
        let mut values = self.values(sample)?;
        values.extend(weight.map(|weight| (0, weight)));
        // A task that is past its exit has the id -1.
        let pid = if sample.pid == u32::MAX { 0 } else { sample.pid };
        let stack = Stack {
            cgroup: sample.cgroup.and_then(|id| tasks.cgroups.get(&id)).unwrap_or(&self.no_cgroup).clone(),
            pid,
            tid: 0,
            comm: tasks.name(sample.tid),
            frames: self.frames.of(sample, &self.events.all[sample.event], misc, tasks)?,
            weight_page: weight.map(bucket::page),
        };
        let Profile { start_ns, timeline, .. } = &self.profile;
        let slice_of = |ns: u64| (ns / timeline.slice_ns).saturating_sub(start_ns / timeline.slice_ns);
        let slice = self
            .to_clock_ns
            .map(|ns| slice_of(time_ns.min(i64::MAX as u64).wrapping_add(ns)).min(timeline.len() as u64 - 1) as u32);

        let cgroup = self.profile.cgroups.entry(stack.cgroup.clone()).or_default();
        cgroup.processes.extend((pid != 0).then(|| (pid, tasks.name(pid))));
        if let Some(one) = weight.map(|weight| Histogram::of_one(weight, "cycles")) {
            cgroup.histograms.entry(WEIGHT.into()).or_default().merge(&one);
            slice.inspect(|&slice| {
                one.add_to(cgroup.by_slice.entry(Figure::Histogram(WEIGHT.into())).or_default(), slice)
            });
        }
        values.iter().for_each(|&(column, _)| self.profile.columns[column].samples += 1);
        let sums = self.profile.sums_mut(stack);
        sums.samples += 1;
        slice.inspect(|&slice| sums.by_slice.add(slice, part::SAMPLES, 1));
        for (column, value) in values {
            add(&mut sums.values[column], value);
            slice.inspect(|&slice| sums.by_slice.add(slice, part::column(column), value));
        }
        load::limit(self.profile.stacks.len() * self.profile.columns.len(), MOST_VALUES, "values in its stacks")
    }

    /// Each with its column. An event that is read has what it has counted since the last sample.
    fn values(&mut self, sample: &Sample) -> Result<Vec<(usize, u64)>> {
        let mut values = Vec::from_iter(sample.counts.is_empty().then_some((1 + sample.event, sample.period)));
        let thread = if self.events.all[sample.event].counts_by_thread() { sample.tid } else { 0 };
        for &(id, count) in &sample.counts {
            let event = self.events.with_id(id)?;
            let before = self.last_counts.insert((id, thread), count).unwrap_or(0);
            // A count begins anew if a thread's id is used again.
            values.extend((count != before).then(|| (1 + event, count.checked_sub(before).unwrap_or(count))));
            self.profile.columns[1 + event].estimate |= event != sample.event;
            self.profile.events[event].group = sample.event as u32;
        }
        Ok(values)
    }

    pub fn finish(self, tasks: Tasks) -> Profile {
        let Self { events, mut profile, frames, .. } = self;
        let ids = frames.name(&tasks, &mut profile);
        // The weights go last. perf adds a dummy event, which only brings it the other records.
        let is_dummy = |column: usize| events.all[column - 1].is_software(abi::PERF_COUNT_SW_DUMMY);
        let mut order = Vec::from_iter((1..profile.columns.len()).filter(|&column| !is_dummy(column)));
        order.extend((profile.columns[0].samples > 0).then_some(0));
        let place = |old: u32| match old.checked_sub(part::column(0)) {
            Some(column) => order.iter().position(|&kept| kept == column as usize).map(part::column),
            None => Some(old),
        };
        let columns = Vec::from_iter(order.iter().map(|&column| profile.columns[column].clone()));
        profile.columns = columns.clone();
        for (stack, mut sums) in std::mem::take(&mut profile.stacks) {
            sums.values = order.iter().map(|&column| sums.values[column]).collect();
            let series = std::mem::take(&mut sums.by_slice);
            sums.by_slice.merge(&series, |cell| Some((cell.slice, place(cell.part)?)));
            let frames = stack.frames.iter().map(|id| ids[id.0 as usize]).collect();
            profile.sums_mut(Stack { frames, ..stack }).merge(&sums);
        }
        load::add_totals(&mut profile);
        profile.events.retain(|event| columns.iter().any(|column| column.key == event.key));
        profile.columns = columns;
        let mut containers = container::Names::new();
        for (path, cgroup) in &mut profile.cgroups {
            cgroup.container = containers.of(path);
            cgroup.values.remove(WEIGHT);
            for event in &mut profile.events {
                add(&mut event.total, cgroup.values.get(&event.key).copied().unwrap_or(0));
            }
        }
        profile.events.iter_mut().for_each(|event| event.read = event.total);
        if events.all.iter().any(Attr::leaves_callers_to_perf) {
            let advice = "use `perf record -g` or `profiler record`";
            profile.note(format!("the callers that --call-graph dwarf or lbr records are not read; {advice}"));
        }
        profile
    }
}
