//! From a target, and the cgroups that `-G` gave to single events, to the sets of tasks that the kernel side tells apart.

use anyhow::{Result, ensure};
use profiler_common::config::{SCOPES, filter};

use crate::event::Group;
use crate::scope::cgroup::{Cgroup, Hierarchy};
use crate::scope::{Target, process};
use crate::usage::Usage;

/// Scope 0 is the target. Each cgroup that was given to an event is a further one.
pub struct Scopes {
    pub hierarchy: Hierarchy,
    pub filter: u32,
    /// The cgroups of scope 0.
    pub targets: Vec<Cgroup>,
    /// Those of scopes 1 and up.
    pub of_events: Vec<Cgroup>,
    /// Scope 0 holds every task.
    pub whole_host: bool,
    /// By group.
    pub of_group: Vec<Scope>,
}

/// What one group counts.
#[derive(Clone)]
pub struct Scope {
    pub mask: u16,
    /// Its cgroup, if that is just one.
    pub cgroup: Option<Cgroup>,
    pub whole_host: bool,
}

/// The processes that are in `target` now.
pub fn processes_in(target: &Target) -> Result<Vec<u32>> {
    Ok(Scopes::new(target, &[])?.processes(target))
}

impl Scopes {
    pub fn new(target: &Target, groups: &[Group]) -> Result<Self> {
        let (filter, typed) = match target {
            Target::Command(_) | Target::Processes(_) => (filter::PROCESSES, &[][..]),
            Target::Cgroups(names) => (filter::CGROUPS, &names[..]),
            Target::Matching(patterns) => (filter::CGROUPS, &patterns.roots[..]),
            Target::Host => (filter::CGROUPS, &[][..]),
        };
        let all_typed: Vec<_> =
            typed.iter().chain(groups.iter().filter_map(|group| group.cgroup.as_ref())).cloned().collect();
        let hierarchy = Hierarchy::holding(&all_typed);
        let mut targets = typed.iter().map(|name| hierarchy.find(name)).collect::<Result<Vec<_>>>()?;
        targets.sort_by_key(|cgroup| cgroup.id);
        targets.dedup();
        let is_host = matches!(target, Target::Host);
        let only = targets.first().filter(|_| targets.len() == 1 && matches!(target, Target::Cgroups(_)));
        let (mut of_events, mut of_group) = (Vec::new(), Vec::new());
        for group in groups {
            let Some(name) = &group.cgroup else {
                of_group.push(Scope { mask: 1, cgroup: only.cloned(), whole_host: is_host });
                continue;
            };
            let cgroup = hierarchy.find(name)?;
            let index = of_events.iter().position(|known| *known == cgroup).unwrap_or(of_events.len());
            if index == of_events.len() {
                ensure!(
                    index + 1 < SCOPES,
                    Usage(format!("-G can give at most {} different cgroups to events", SCOPES - 1))
                );
                of_events.push(cgroup.clone());
            }
            of_group.push(Scope { mask: 2 << index, cgroup: Some(cgroup), whole_host: false });
        }
        let whole_host = is_host && (groups.is_empty() || of_group.iter().any(|scope| scope.whole_host));
        Ok(Self { hierarchy, filter, targets, of_events, whole_host, of_group })
    }

    /// The mask of each cgroup that begins a scope, by id.
    pub fn masks(&self) -> Vec<(u64, u16)> {
        let mut masks = std::collections::BTreeMap::<u64, u16>::new();
        let of_events = self.of_events.iter().zip(1..).map(|(cgroup, scope)| (cgroup, 1 << scope));
        for (cgroup, mask) in self.targets.iter().map(|cgroup| (cgroup, 1)).chain(of_events) {
            *masks.entry(cgroup.id).or_default() |= mask;
        }
        masks.into_iter().collect()
    }

    /// The cgroups that are in some scope now. For a set of processes that can be any.
    pub fn cgroups(&self) -> Vec<Cgroup> {
        if self.whole_host || self.filter == filter::PROCESSES {
            return self.hierarchy.all();
        }
        self.targets.iter().chain(&self.of_events).cloned().flat_map(Cgroup::with_descendants).collect()
    }

    /// The processes that are in some scope now.
    pub fn processes(&self, target: &Target) -> Vec<u32> {
        match target {
            Target::Command(_) => Vec::new(),
            Target::Processes(pids) => process::with_descendants(pids).into_iter().collect(),
            _ if self.whole_host => process::all(),
            _ => self.cgroups().iter().flat_map(Cgroup::pids).collect(),
        }
    }
}
