//! Arranging counters and sources as the kernel side wants them.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use perf_event_open_sys::bindings as abi;
use profiler_common::config::{self, GROUP_SIZE, GROUPS, NO_STACKS, SOURCES, weight};

use super::plan::{Plan, Weight};
use super::scopes::{Scope, Scopes};
use crate::event;
use crate::perf::{Counter, Counters};
use crate::profile::{Kind, Resource, Status};
use crate::sources::{self, Description, Part, Source, Span};
use crate::usage::Usage;

/// Counters that the programs read together. After a weak split they are several groups to the kernel.
pub struct Reader {
    /// Indices into [`Counters::counters`]. The first is the one that samples, if any does.
    pub counters: Vec<usize>,
    pub samples: bool,
    pub is_tracepoint: bool,
    pub is_precise: bool,
    /// It samples the CPU clock, in the whole target and at every privilege level.
    pub is_plain_clock: bool,
    pub scope: Scope,
    pub settings: config::Group,
}

impl Reader {
    /// The program that takes its samples.
    pub fn program(&self) -> &'static str {
        if self.is_tracepoint { "tracepoint_hit" } else { "overflow" }
    }
}

/// The column and the histogram that a source feeds.
#[derive(Clone)]
pub struct Weighed {
    pub key: String,
    pub unit: &'static str,
    /// Lighter values get no stack.
    pub threshold: u64,
    pub has_histogram: bool,
    /// See [`Description::pauses`].
    pub pauses: bool,
    /// The marker that ends each of its stacks.
    pub state: Option<&'static str>,
    pub kind: Kind,
}

impl Weighed {
    pub fn is_memory(&self) -> bool {
        self.unit == sources::RESIDENT.unit
    }

    fn by(source: &Source, part: &Part, plan: &Plan) -> Self {
        let Description { unit, threshold, events, always_takes_stacks, pauses, .. } = *source.description;
        let threshold = match plan.min_weight {
            _ if events.is_none() && !plan.span_stacks && !always_takes_stacks => NO_STACKS,
            Some(least) if part.leaf.is_none() && unit != sources::RESIDENT.unit => least.min(NO_STACKS - 1),
            _ => threshold,
        };
        let key = part.key.unwrap_or(&source.key).into();
        Self { key, unit, threshold, has_histogram: part.has_histogram, pauses, state: part.leaf, kind: part.kind }
    }
}

/// What naming must know about the leaf end of a source's stacks.
pub struct StackEnds {
    /// The kernel half ends in the eBPF program that took it.
    pub in_program: bool,
    /// A frame to put on top, which was off the stack by the time that the stack was taken.
    pub leaf: Option<String>,
}

/// Sources are numbered: first the readers, then the spans.
pub struct Layout {
    pub readers: Vec<Reader>,
    /// By source.
    pub weights: Vec<Option<Weighed>>,
    pub spans: Vec<Span>,
}

/// The counters that are read together: a sampler with its members, or as many as fit of those that only count.
fn sets(plan: &Plan, scopes: &Scopes, counters: &Counters) -> Result<Vec<Vec<usize>>> {
    let all = &counters.counters;
    let mut sets: Vec<_> =
        counters.samplers.iter().map(|sampler| [&[sampler.leader], &sampler.members[..]].concat()).collect();
    if plan.counts_only {
        let place = |index: usize| (scopes.of_group[all[index].request_group].mask, all[index].on_cgroup);
        for index in (0..all.len()).filter(|&index| all[index].per_task && all[index].info.status == Status::Counted) {
            match sets.iter_mut().find(|set| set.len() < GROUP_SIZE && place(set[0]) == place(index)) {
                Some(set) => set.push(index),
                None => sets.push(vec![index]),
            }
        }
    }
    let (most, what) = if plan.counts_only { (GROUPS * GROUP_SIZE, "be counted") } else { (GROUPS, "sample") };
    ensure!(sets.len() <= GROUPS, Usage(format!("at most {most} events can {what} at once")));
    Ok(sets)
}

impl Layout {
    /// `source_of_group` has the indices of those groups in the plan that a source added.
    pub fn new(
        plan: &Plan,
        scopes: &Scopes,
        counters: &Counters,
        source_of_group: &BTreeMap<usize, Source>,
    ) -> Result<Self> {
        let all = &counters.counters;
        let mut layout = Self { readers: Vec::new(), weights: Vec::new(), spans: Vec::new() };
        for set in sets(plan, scopes, counters)? {
            let leader = &all[set[0]];
            let scope = scopes.of_group[leader.request_group].clone();
            let read_at_switch =
                plan.counts_only || set.len() > 1 || plan.attribute.is_some() || is_erratic(leader, &scope);
            let mut settings = config::Group {
                scopes: scope.mask,
                ticks_on_switch: set
                    .iter()
                    .zip(0..)
                    .map(|(&index, slot)| u16::from(ticks_on_switch(&all[index])) << slot)
                    .sum(),
                len: set.len() as u8,
                read_at_switch: read_at_switch.into(),
                on_cgroup: set.iter().all(|&index| all[index].on_cgroup).into(),
                capped: (!read_at_switch && samples_partly(leader)).into(),
                ..Default::default()
            };
            let plain = |unit| Weighed {
                key: "weight".into(),
                unit,
                threshold: plan.min_weight.unwrap_or(0),
                has_histogram: true,
                pauses: false,
                state: None,
                kind: Kind::Sum,
            };
            layout.weights.push(match (source_of_group.get(&leader.request_group), &plan.weight) {
                (Some(source), _) => {
                    weigh_by_hardware(leader, &mut settings)?;
                    Some(Weighed::by(source, &Part::TIMED, plan))
                }
                (None, Some(Weight::Hardware)) => {
                    weigh_by_hardware(leader, &mut settings)?;
                    Some(plain("cycles"))
                }
                (None, Some(Weight::Field(name))) => {
                    weigh_by_field(leader, name, &mut settings)?.then(|| plain("count"))
                }
                (None, None) => None,
            });
            layout.readers.push(Reader {
                counters: set,
                samples: !plan.counts_only,
                is_tracepoint: leader.tracepoint.is_some(),
                is_precise: leader.is_precise(),
                is_plain_clock: is_plain_clock(&plan.groups[leader.request_group]),
                scope,
                settings,
            });
        }
        if plan.weight.is_some() && layout.weights.iter().all(Option::is_none) {
            bail!(Usage("--weight=FIELD needs a tracepoint that samples, such as -e syscalls:sys_enter_write".into()));
        }
        for source in plan.latency.iter().filter(|source| source.description.events.is_none()) {
            if layout.spans.iter().all(|span| span.source != *source) {
                ensure!(
                    layout.weights.len() + source.description.parts.len() <= SOURCES,
                    Usage(format!("at most {SOURCES} events and sources can be used at once"))
                );
                layout.spans.push(Span { number: layout.weights.len() as u8, source: source.clone() });
                layout
                    .weights
                    .extend(source.description.parts.iter().map(|part| Some(Weighed::by(source, part, plan))));
            }
        }
        Ok(layout)
    }

    /// The spans of each kind of source that has any.
    pub fn spans_by_kind(&self) -> impl Iterator<Item = (&'static Description, Vec<Span>)> {
        let of_kind = |kind: &Description| {
            self.spans.iter().filter(|span| span.source.description.name == kind.name).cloned().collect::<Vec<_>>()
        };
        sources::ALL
            .iter()
            .chain(sources::IMPLIED)
            .map(move |&kind| (kind, of_kind(kind)))
            .filter(|(_, spans)| !spans.is_empty())
    }

    /// The sources whose waits are shared among neighbours, each with what it waits for.
    pub fn blaming(&self) -> impl Iterator<Item = (&Span, Resource)> {
        self.spans.iter().filter_map(|span| Some((span, span.source.description.blames?)))
    }

    /// The number of the first reader that [is a plain clock](Reader::is_plain_clock).
    pub fn plain_clock(&self) -> Option<u8> {
        self.readers.iter().position(|reader| reader.is_plain_clock).map(|index| index as u8)
    }

    /// Whether `source` is among those that [pause](Description::pauses).
    pub fn pauses(&self, source: u8) -> bool {
        matches!(self.weights.get(usize::from(source)), Some(Some(Weighed { pauses: true, .. })))
    }

    pub fn times_run_queue(&self) -> bool {
        self.blaming().any(|(_, resource)| resource == Resource::Cpu)
    }

    pub fn spans_take_stacks(&self) -> bool {
        self.weights[self.readers.len()..].iter().flatten().any(|weighed| weighed.threshold != NO_STACKS)
    }

    /// By source.
    pub fn stack_ends(&self) -> Vec<StackEnds> {
        let of_events = self.readers.iter().map(|reader| StackEnds { in_program: reader.is_tracepoint, leaf: None });
        let of_parts = self.spans.iter().flat_map(|span| {
            let ends = |_| StackEnds { in_program: true, leaf: span.source.function().map(String::from) };
            span.source.description.parts.iter().map(ends)
        });
        of_events.chain(of_parts).collect()
    }
}

/// Whether `group` has a leader whose samples can carry wall time.
pub fn is_plain_clock(group: &event::Group) -> bool {
    let leader = &group.events[0];
    event::is_clock(&leader.attr) && leader.modifiers.trim_matches(['S', 'W']).is_empty() && group.cgroup.is_none()
}

/// Whether a clock samples in only some of the time that it counts.
pub fn samples_partly(counter: &Counter) -> bool {
    counter.is_clock() && counter.attr.exclude_user() | counter.attr.exclude_kernel() | counter.attr.exclude_idle() != 0
}

fn ticks_on_switch(counter: &Counter) -> bool {
    counter.is_context_switches() && counter.attr.exclude_kernel() == 0
}

/// Whether one sample of a lone event could carry much that others counted. A clock's period is short, but faults or
/// misses can lie unsampled for as long as the kernel's guess at their rate is off.
fn is_erratic(leader: &Counter, scope: &Scope) -> bool {
    !leader.is_clock()
        && !leader.on_cgroup
        && !scope.whole_host
        && leader.fixed_period() != Some(1)
        && leader.tracepoint.is_none()
}

/// Gives false if `leader` is no tracepoint, and so has no fields.
fn weigh_by_field(leader: &Counter, name: &str, settings: &mut config::Group) -> Result<bool> {
    let Some(tracepoint) = &leader.tracepoint else { return Ok(false) };
    let field = tracepoint.integer_field(name).map_err(|error| Usage(error.to_string()))?;
    settings.weight = if field.signed { weight::SIGNED_FIELD } else { weight::UNSIGNED_FIELD };
    (settings.field_offset, settings.field_size) = (field.offset.try_into()?, field.size.try_into()?);
    Ok(true)
}

fn weigh_by_hardware(leader: &Counter, settings: &mut config::Group) -> Result<()> {
    if let Some(tracepoint) = &leader.tracepoint {
        let names = tracepoint.fields.iter().map(|field| &*field.name);
        let fields: Vec<_> = names.filter(|name| tracepoint.integer_field(name).is_ok()).collect();
        bail!(Usage(format!(
            "a tracepoint is weighed by a field: use --weight=FIELD with one of {}",
            fields.join(", ")
        )));
    }
    let is_struct = leader.attr.sample_type & u64::from(abi::PERF_SAMPLE_WEIGHT_STRUCT) != 0;
    settings.weight = if is_struct { weight::LOW_HALF } else { weight::WHOLE };
    Ok(())
}
