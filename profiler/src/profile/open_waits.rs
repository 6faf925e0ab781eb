//! Waits that had not ended when a profile did. They are a level, so those of profiles that follow one another do not add up.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Profile, add};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OpenWaits {
    pub count: u64,
    pub oldest_ns: u64,
}

impl OpenWaits {
    pub fn merge(&mut self, other: Self) {
        add(&mut self.count, other.count);
        self.oldest_ns = self.oldest_ns.max(other.oldest_ns);
    }
}

/// The open waits at the end of profiles that come in any order, and from any number of hosts.
///
/// A profile's waits count unless it had ended when the last profile began.
#[derive(Default)]
pub struct OpenAtEnd {
    last_start_ns: u64,
    profiles: Vec<Ending>,
}

struct Ending {
    start_ns: u64,
    end_ns: u64,
    by_cgroup: Vec<(Arc<str>, BTreeMap<String, OpenWaits>)>,
}

impl OpenAtEnd {
    pub fn add(&mut self, profile: &Profile) {
        let waiting = profile.cgroups.iter().filter(|(_, cgroup)| !cgroup.open.is_empty());
        self.profiles.push(Ending {
            start_ns: profile.start_ns,
            end_ns: profile.start_ns.saturating_add(profile.duration_ns),
            by_cgroup: waiting.map(|(path, cgroup)| (path.clone(), cgroup.open.clone())).collect(),
        });
        self.last_start_ns = self.last_start_ns.max(profile.start_ns);
        let last = self.last_start_ns;
        self.profiles.retain(|it| !it.by_cgroup.is_empty() && (it.start_ns == last || it.end_ns > last));
    }

    /// Puts them in place of the open waits of `sum`, which is the sum of the same profiles.
    pub fn replace_in(self, sum: &mut Profile) {
        sum.cgroups.values_mut().for_each(|cgroup| cgroup.open.clear());
        for (path, by_source) in self.profiles.into_iter().flat_map(|it| it.by_cgroup) {
            let open = &mut sum.cgroups.entry(path).or_default().open;
            by_source.into_iter().for_each(|(source, waits)| open.entry(source).or_default().merge(waits));
        }
    }
}
