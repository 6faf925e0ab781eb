//! An interval as backends keep it: one series for each cgroup and kind of value.

use std::collections::BTreeMap;

use super::types::Type;
use crate::profile::{Container, Kind, Profile, Stack, Sums, add};

pub struct Series<'a> {
    pub cgroup: &'a str,
    pub container: Option<&'a Container>,
    pub column: usize,
    pub kind: Type,
    /// Those that have its value.
    pub rows: Vec<(&'a Stack, &'a Sums)>,
    /// Its part of the profile's samples. Those of a row with several values count in one series.
    pub counted_samples: u64,
}

impl Series<'_> {
    /// The name that backends list it under. That holds no pod's name, so that replicas and restarts add up.
    pub fn service_name(&self) -> String {
        match self.container.map(|container| (&container.namespace, &container.name)) {
            Some((Some(namespace), Some(name))) => format!("{namespace}/{name}"),
            Some((None, Some(name))) => name.clone(),
            _ => self.cgroup.into(),
        }
    }
}

/// Backends draw a level as the memory in use, so it is sent without the processes that have ended, unless those were killed for it.
pub fn of(profile: &Profile) -> Vec<Series<'_>> {
    let (mut all, mut in_none) = (BTreeMap::new(), 0);
    for (stack, sums) in &profile.stacks {
        let (is_gone, mut uncounted) = (profile.is_gone(stack), sums.samples);
        let is_sent =
            |&column: &usize| sums.values[column] > 0 && !(is_gone && profile.columns[column].kind == Kind::Level);
        for column in (0..sums.values.len()).filter(is_sent) {
            let series = all.entry((&stack.cgroup, column)).or_insert_with(|| Series {
                cgroup: &stack.cgroup,
                container: profile.cgroups.get(&stack.cgroup).and_then(|cgroup| cgroup.container.as_ref()),
                column,
                kind: Type::of(profile, column),
                rows: Vec::new(),
                counted_samples: 0,
            });
            series.rows.push((stack, sums));
            add(&mut series.counted_samples, std::mem::take(&mut uncounted));
        }
        add(&mut in_none, uncounted);
    }
    all.values_mut().take(1).for_each(|first| add(&mut first.counted_samples, in_none));
    all.into_values().collect()
}
