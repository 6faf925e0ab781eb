//! The flags that the capturing subcommands share, and their way into a [`Plan`].

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};

use super::values;
use crate::capture::{Attribute, Plan, Tuning, Unwind};
use crate::event::{self, Group};
use crate::perf::Rate;
use crate::runtimes::Chosen;
use crate::scope::cgroup::Hierarchy;
use crate::scope::{Target, container, process};
use crate::usage::Usage;

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Target")]
pub struct TargetArgs {
    /// Cgroups, with their descendants: as in /proc/PID/cgroup, or by full path. With several events, the names map
    /// onto them in order, as in perf
    #[arg(short = 'G', long, value_name = "LIST", conflicts_with_all = ["container", "pid"])]
    pub cgroup: Vec<String>,

    /// Containers, pods or systemd units, by name or by the start of their id
    #[arg(long, value_name = "NAME_OR_ID", value_delimiter = ',', conflicts_with = "pid")]
    pub container: Vec<String>,

    /// Processes, with their threads and descendants
    #[arg(short, long, value_name = "LIST", conflicts_with = "all_cpus")]
    pub pid: Vec<String>,

    /// The whole host, reported by cgroup
    #[arg(short, long)]
    pub all_cpus: bool,

    /// Only these CPUs, such as 0-3,8
    #[arg(short = 'C', long, value_name = "LIST")]
    pub cpu: Option<String>,
}

impl TargetArgs {
    /// The target that the flags give, or else `command`. With `by_position`, `-G` may give cgroups to `groups`.
    pub fn target(&self, groups: &mut [Group], by_position: bool, command: &[OsString]) -> Result<Option<Target>> {
        if !self.cgroup.is_empty() {
            let list = self.cgroup.join(",");
            let all = || list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect();
            let names: Vec<_> = if by_position { event::assign_cgroups(groups, &list)? } else { all() };
            if !names.is_empty() {
                return Ok(Some(Target::Cgroups(names)));
            }
            // An empty variable in a script must not widen the capture to everything.
            if groups.iter().all(|group| group.cgroup.is_none()) {
                bail!(Usage("-G names no cgroup".into()));
            }
            return Ok(Some(Target::Host));
        }
        if !self.container.is_empty() {
            let paths: Vec<_> = Hierarchy::holding(&[]).all().into_iter().map(|cgroup| cgroup.path).collect();
            return Ok(Some(Target::Cgroups(
                self.container.iter().map(|name| container::find(name.trim(), &paths)).collect::<Result<_>>()?,
            )));
        }
        if !self.pid.is_empty() {
            let pids = values::pids(&self.pid)?.into_iter().map(process::of_thread).collect::<Result<_>>()?;
            return Ok(Some(Target::Processes(pids)));
        }
        if self.all_cpus {
            return Ok(Some(Target::Host));
        }
        command.first().map(|program| process::find_program(program).map(Target::Command)).transpose()
    }

    /// A plan with these flags' target and CPUs, and `groups`. `otherwise` is the target if there is no other.
    pub fn plan(
        &self,
        mut groups: Vec<Group>,
        by_position: bool,
        command: &[OsString],
        otherwise: Option<Target>,
        tuning: &TuningArgs,
    ) -> Result<Plan> {
        let Some(target) = self.target(&mut groups, by_position, command)?.or(otherwise) else {
            bail!(Usage(
                "there is nothing to profile; give a command after `--`, or -G CGROUP, --container NAME, -p PID or -a"
                    .into()
            ));
        };
        let cpus = self.cpu.as_ref().map(|list| {
            let cpus = crate::scope::cpus::parse(list).filter(|cpus| !cpus.is_empty());
            cpus.ok_or_else(|| Usage(format!("-C takes a list of CPUs such as 0-3,8, not `{list}`")))
        });
        Ok(Plan { cpus: cpus.transpose()?, groups, ..Plan::new(target, tuning.tuning()) })
    }
}

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Events")]
pub struct EventArgs {
    /// Events in perf's syntax, such as `cycles:u`, `sched:sched_switch` or `{cycles,instructions}:S`. Repeat it for
    /// more; `profiler list` shows what this machine has
    #[arg(short, long, value_name = "EVENTS")]
    pub event: Vec<String>,

    /// Who owns what is counted between two samples [default: thread for a command or -p, else cgroup]
    #[arg(long, value_enum, value_name = "OWNER", ignore_case = true)]
    pub attribute: Option<Attribute>,

    #[command(flatten)]
    tables: TablesArgs,
}

#[derive(clap::Args, Clone, Debug, Default)]
pub struct TablesArgs {
    /// Take vendors' event names from the JSON tables in DIR: perf's pmu-events, or Intel's perfmon
    #[arg(long, value_name = "DIR", env = "PROFILER_EVENT_TABLES")]
    event_tables: Option<OsString>,
}

impl TablesArgs {
    pub fn machine(&self) -> Result<event::Machine> {
        event::Machine::host().with_tables(self.event_tables.as_deref().filter(|dir| !dir.is_empty()).map(Path::new))
    }
}

impl EventArgs {
    /// The groups that were asked for, or else those of `default`.
    pub fn groups(&self, default: &str) -> Result<Vec<Group>> {
        match &self.event[..] {
            [] => event::resolve(&[default.to_owned()], &event::Machine::host()),
            lists => event::resolve(lists, &self.tables.machine()?),
        }
    }
}

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Events")]
pub struct RateArgs {
    /// Samples a second on each CPU, such as 999 or 10kHz [default: 99]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = values::frequency, conflicts_with = "count")]
    pub freq: Option<u64>,

    /// Sample every PERIOD events instead [default for tracepoints and breakpoints: 1]
    #[arg(short, long, value_name = "PERIOD", value_parser = values::period)]
    pub count: Option<u64>,
}

impl RateArgs {
    pub fn rate(&self) -> Option<Rate> {
        self.freq.map(Rate::Frequency).or(self.count.map(Rate::Period))
    }
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Stacks and limits")]
pub struct SliceArgs {
    /// Keep values by slices of time this long, at which --since and --until cut: 10ms to 1h, or `off`
    #[arg(long, value_name = "TIME", value_parser = values::slice, default_value = "1s")]
    slice: Duration,
}

impl SliceArgs {
    pub fn length(&self) -> Option<Duration> {
        Some(self.slice).filter(|slice| !slice.is_zero())
    }
}

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Stacks and limits")]
pub struct TuningArgs {
    /// How to walk user stacks [default: auto]
    #[arg(long, value_enum, value_name = "HOW", ignore_case = true)]
    pub unwind: Option<Unwind>,

    /// Whose frames to show among the native ones: all, none, or a list of python, java, node, ruby and php [default: all]
    #[arg(long, value_name = "LIST", value_parser = Chosen::parse)]
    pub runtimes: Option<Chosen>,

    /// The most kernel memory for unwind tables, taken as it is needed [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub unwind_memory: Option<u64>,

    /// Rows that the kernel can hold between two drains [default: fitted to the rate, at most 262144]
    #[arg(long, value_name = "ROWS", value_parser = clap::value_parser!(u32).range(1..=1 << 22))]
    pub table_rows: Option<u32>,

    /// The most distinct stacks in one profile. Further ones keep their values, under `[table full]` [default: 500000]
    #[arg(long, value_name = "COUNT")]
    pub max_stacks: Option<usize>,

    /// The most memory for the stacks of one profile. Further ones keep their values too [default: 1GiB; 48MiB in serve]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub stack_memory: Option<u64>,

    /// The most samples of memory that are followed at once. Past that, memory is sampled more thinly [default: 65536]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(64..=1 << 22))]
    pub memory_samples: Option<u32>,

    /// The longest time between two drains of the kernel's sums [default: 1s; 5s in serve, where a scrape drains too;
    /// 10s where samples carry counts]
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub drain_interval: Option<Duration>,

    /// Load this eBPF object instead of the built-in one, as the benchmarks do for their baseline
    #[arg(long, value_name = "FILE", hide = true)]
    pub ebpf_object: Option<PathBuf>,
}

impl TuningArgs {
    pub fn tuning(&self) -> Tuning {
        Tuning {
            unwind: self.unwind.unwrap_or(Unwind::Auto),
            runtimes: self.runtimes.unwrap_or(Chosen::ALL),
            unwind_bytes: self.unwind_memory.unwrap_or(256 << 20),
            table_rows: self.table_rows,
            max_stacks: self.max_stacks.unwrap_or(500_000),
            stack_bytes: self.stack_memory.unwrap_or(1 << 30) as usize,
            memory_samples: self.memory_samples.unwrap_or(65_536),
            drain_every: self.drain_interval,
            object: self.ebpf_object.clone(),
        }
    }
}
