//! From a plan to a running capture.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use profiler_common::config::filter;
use profiler_common::tables::{Control, Cpu};

use super::catalog::Catalog;
use super::files::Job;
use super::late_tables::{Awaited, LateTables};
use super::layout::{self, Layout};
use super::memory::Memory;
use super::meter::Meter;
use super::scopes::Scopes;
use super::settings::{self, Load};
use super::sleepers::Sleepers;
use super::throttling::Throttling;
use super::{Capture, Clock, Plan, RawInterval, Weight};
use crate::bpf::{self, Kernel, word};
use crate::event;
use crate::perf::{Counters, Request, Sampling};
use crate::profile::{Column, Profile, rest};
use crate::scope::{Target, cpus};
use crate::sources::{Description, Members, Source, WALL, resident};

/// The longest that sampling waits for the unwind tables of what already runs.
const TABLES_WAIT: Duration = Duration::from_secs(10);

/// A plan's events, open and disabled.
struct Opened {
    plan: Plan,
    scopes: Scopes,
    online: BTreeMap<u32, u64>,
    counters: Counters,
    layout: Layout,
}

impl Opened {
    fn new(mut plan: Plan) -> Result<Self> {
        if plan.wall {
            plan.latency.insert(0, Source::implied(&WALL));
            if !plan.groups.iter().any(layout::is_plain_clock) {
                plan.groups.extend(event::resolve(&["cpu-clock".into()], &event::Machine::host())?);
            }
        }
        let mut source_of_group = BTreeMap::new();
        for source in &plan.latency {
            if let Some(events) = source.description.events
                && !source_of_group.values().any(|earlier| earlier == source)
            {
                for group in events(&event::Machine::host())? {
                    source_of_group.insert(plan.groups.len(), source.clone());
                    plan.groups.push(group);
                }
                plan.sample_stacks |= plan.span_stacks;
            }
        }
        let scopes = Scopes::new(&plan.target, &plan.groups)?;
        let online = cpus::online(plan.cpus.as_deref())?;
        ensure!(!online.is_empty(), "none of the CPUs given to -C is online");
        let mut groups = Vec::new();
        for (group, scope) in plan.groups.iter().zip(&scopes.of_group) {
            let cgroup = scope.cgroup.as_ref().filter(|_| scopes.hierarchy.has_perf_events && !plan.filters_events);
            groups.push((group.clone(), cgroup.map(|cgroup| cgroup.open()).transpose()?));
        }
        let weight = plan.weight == Some(Weight::Hardware) || !source_of_group.is_empty();
        let sampling = (!plan.counts_only).then_some(Sampling { rate: plan.rate, stacks: plan.sample_stacks, weight });
        let mut counters = Counters::open(Request { groups, sampling, cpus: online.keys().copied().collect() })?;
        for counter in &mut counters.counters {
            let scope = &scopes.of_group[counter.request_group];
            counter.info.cgroup = scope.cgroup.as_ref().map(|cgroup| cgroup.path.clone());
            if !counter.per_task && !scope.whole_host {
                counters.notes.push(format!("{} counts for the whole machine, not for the target", counter.info.name));
            }
        }
        if !scopes.hierarchy.has_perf_events && scopes.of_group.iter().any(|scope| scope.cgroup.is_some()) {
            counters.notes.push(
                "the cgroup is not in the perf_event hierarchy; counting on every CPU and filtering in eBPF".into(),
            );
        }
        let layout = Layout::new(&plan, &scopes, &counters, &source_of_group)?;
        Ok(Self { plan, scopes, online, counters, layout })
    }
}

impl Capture {
    /// Opens the plan's events, and gives them and the notes as a profile with nothing in it.
    pub fn dry_run(plan: Plan) -> Result<Profile> {
        let Counters { counters, notes, .. } = Opened::new(plan)?.counters;
        Ok(Profile { events: counters.into_iter().map(|counter| counter.info).collect(), notes, ..Profile::default() })
    }

    /// Starts capturing. A [`Target::Command`] is then to be run by [`Self::spawn`].
    pub fn start(plan: Plan) -> Result<Self> {
        let began = Instant::now();
        let mut capture = Self::prepare(plan)?;
        if capture.awaited.at_start.is_some() {
            let note = "sampling began before all unwind tables were ready, so early stacks may be truncated";
            capture.interval.profile.note(note.into());
        }
        if capture.sleepers.is_some() {
            capture.list_threads(false)?;
        }
        crate::heap::trim();
        capture.restart_clock();
        capture.begin_memory()?;
        capture.meter.enable()?;
        capture.kernel.set_running(true);
        if capture.kernel.wants("sweep") {
            capture.restart_clock();
            capture.open_waits()?;
        }
        log::info!("capturing after {:.1?}", began.elapsed());
        Ok(capture)
    }

    fn restart_clock(&mut self) {
        self.clock = Clock::start(&self.plan, &self.kernel.config);
        self.publish_clock();
    }

    /// Has the kernel side's slices begin on the wall clock's round times.
    pub(super) fn publish_clock(&self) {
        word!(self.kernel.control, 0, Control, clock_offset_ns).store(self.clock.offset_ns, SeqCst);
    }

    /// Gets all ready, and counts nothing yet.
    pub fn prepare(plan: Plan) -> Result<Self> {
        bpf::check_rights()?;
        // Opening the first perf event on a machine waits for an RCU grace period, in which the BTF can be read.
        let types = std::thread::Builder::new().spawn(bpf::kernel_types).context("cannot start a thread")?;
        let opened = Opened::new(plan);
        let offsets = types.join().expect("reading BTF panicked")?.offsets;
        let Opened { plan, scopes, online, mut counters, layout } = opened?;
        if plan.samples_memory() {
            resident::check_kernel()?;
        }
        let mut notes = std::mem::take(&mut counters.notes);
        let by_cgroup = scopes.filter == filter::CGROUPS;
        let cgroups = if layout.times_run_queue() || by_cgroup { scopes.cgroups() } else { Vec::new() };
        let load = Load {
            rate: settings::rate(&layout, &counters, online.len()),
            cgroups: if by_cgroup { cgroups.len() as u64 } else { 1 },
            possible_cpus: aya::util::nr_cpus().map_err(|(path, error)| anyhow::Error::new(error).context(path))?
                as u32,
        };
        let (config, setup) = settings::settings(&plan, &scopes, &layout, &load, offsets);
        let mut kernel = Kernel::load(config, setup)?;
        for &cpu in plan.cpus.iter().flatten().filter(|&&cpu| cpu < kernel.possible_cpus) {
            word!(kernel.cpus, cpu, Cpu, chosen).store(1, SeqCst);
        }

        // Tables are built on another thread while the verifier works on this one.
        let catalog = Catalog::new(&mut kernel, scopes.hierarchy.clone(), &plan.tuning)?;
        if let Some(files) = &catalog.files {
            if let Target::Command(_) = &plan.target {
                plan.command_files().into_iter().for_each(|file| _ = files.submit(Job::Program(file)));
                // It will most likely use the same C library and loader as this process.
                files.submit(Job::Processes(vec![std::process::id()]));
            }
            files.submit(Job::Processes(scopes.processes(&plan.target)));
        }
        let times_locks = plan.latency.iter().any(|source| source.key == Column::LOCK);
        let sleepers = (config.span_stacks != 0 && kernel.wants("sweep"))
            .then(|| Sleepers::start(&kernel, times_locks))
            .transpose()?;
        if plan.cpus.is_some() && plan.samples_memory() {
            notes
                .push(format!("memory that is first touched on other CPUs than those of -C is {}", rest::UNATTRIBUTED));
        }
        if config.pid_namespace != 0 && by_cgroup && plan.samples_memory() {
            notes.push(
                "processes outside the profiler's PID namespace are not listed, so their memory has no named rows"
                    .into(),
            );
        }
        if config.pid_namespace != 0 && by_cgroup && kernel.wants("sweep") {
            notes.push(
                "threads outside the profiler's PID namespace are not listed, and their waits count only once they end"
                    .into(),
            );
        }
        kernel.attach()?;
        if let Target::Processes(roots) = &plan.target {
            // Forks are followed from here on, and a second look finds those that happened meanwhile.
            roots.iter().for_each(|&pid| kernel.follow(pid));
            (0..2).flat_map(|_| scopes.processes(&plan.target)).for_each(|pid| kernel.follow(pid));
        }
        let command = &plan.command_files();
        let members = Members { pids: &|| scopes.processes(&plan.target), whole_host: scopes.whole_host, command };
        let start = |(kind, spans): (&Description, Vec<_>)| kind.start.map(|start| start(&kernel, &spans, &members));
        let trackers = layout.spans_by_kind().filter_map(start).collect::<Result<Vec<_>>>()?;
        notes.extend(trackers.iter().flat_map(|tracker| tracker.lasting_notes()).cloned());
        kernel.object.done_loading();
        let memory = Memory::new(&kernel, &layout, plan.tuning.memory_samples)?;
        let meter = Meter::new(counters, &online, &layout, &kernel)?;
        let mut interval = RawInterval::new(&layout, &meter.counters.counters, &plan);
        interval.profile.notes.clone_from(&notes);
        let awaited = Awaited::new(catalog.files.as_ref().and_then(|files| LateTables::after(files, TABLES_WAIT)));
        let throttling = layout.times_run_queue().then(|| Throttling::new(&scopes.hierarchy, &cgroups));
        let clock = Clock::start(&plan, &config);
        let unscaled_enabled_ns = vec![0; meter.counters.counters.len()];
        let (health, containers) = Default::default();
        Ok(Self {
            plan,
            scopes,
            layout,
            kernel,
            meter,
            catalog,
            trackers,
            sleepers,
            memory,
            awaited,
            pauses: None,
            open_at_pause: Vec::new(),
            interval,
            containers,
            throttling,
            notes,
            unscaled_enabled_ns,
            clock,
            health,
        })
    }
}
