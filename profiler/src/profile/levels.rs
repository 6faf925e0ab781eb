//! Levels: figures that hold at one moment, such as open waits and resident bytes. Those of profiles that follow one another do not add up.

use serde::{Deserialize, Serialize};

use super::merge::Places;
use super::{Cgroup, Column, Kind, Profile, Stack, Sums, add, sum};

/// Waits that had not ended when a profile did.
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

/// The levels of a sum of profiles, which may come in any order and from any number of hosts.
///
/// A profile's levels count unless it had ended when the last profile began. Of the peaks, the highest counts. What the last
/// victim of the OOM killer held stays too, since that is what a reader of the sum would look for.
#[derive(Clone, Default)]
pub struct Levels {
    last_start_ns: u64,
    /// Each of these profiles has nothing but levels.
    current: Vec<Profile>,
    killed: Option<Profile>,
    peak: Option<(u64, Profile)>,
}

impl Levels {
    pub fn add(&mut self, profile: &Profile) {
        let mut levels = profile.only(Kind::Level, |_| true);
        for (path, cgroup) in profile.cgroups.iter().filter(|(_, it)| !it.open.is_empty() || it.memory.is_some()) {
            let Cgroup { open, memory, oom_kills, .. } = cgroup;
            let (open, memory, oom_kills) = (open.clone(), memory.clone(), oom_kills.clone());
            levels.cgroups.insert(path.clone(), Cgroup { open, memory, oom_kills, ..Cgroup::default() });
        }
        self.current.extend((!levels.stacks.is_empty() || !levels.cgroups.is_empty()).then_some(levels));
        self.last_start_ns = self.last_start_ns.max(profile.start_ns);
        let last = self.last_start_ns;
        self.drop_those(|it| {
            it.start_ns != 0 && it.start_ns != last && it.start_ns.saturating_add(it.duration_ns) <= last
        });

        let peaks = Vec::from_iter(profile.columns_of(Kind::Peak));
        let height = sum(profile.stacks.values().flat_map(|sums| peaks.iter().map(|&column| sums.values[column])));
        if height > self.peak.as_ref().map_or(0, |&(highest, _)| highest) {
            self.peak = Some((height, profile.only(Kind::Peak, |_| true)));
        }
    }

    /// Adds a profile that is known to follow all others, whatever the wall clock has been set to meanwhile.
    pub fn add_next(&mut self, profile: &Profile) {
        self.drop_those(|_| true);
        self.last_start_ns = 0;
        self.add(profile);
    }

    fn drop_those(&mut self, is_past: impl Fn(&Profile) -> bool) {
        for past in self.current.extract_if(.., |levels| is_past(levels)) {
            if past.last_kill_ns() > self.killed.as_ref().and_then(Profile::last_kill_ns) {
                self.killed = Some(past.victims());
            }
        }
    }

    /// Puts them in place of the levels of `whole`, which has the columns and cgroups of the same profiles.
    pub fn replace_in(self, whole: &mut Profile) {
        whole.clear_levels();
        let latest_kill = self.current.iter().filter_map(Profile::last_kill_ns).max();
        let killed = self.killed.filter(|killed| killed.last_kill_ns() > latest_kill);
        for levels in killed.into_iter().chain(self.current).chain(self.peak.map(|(_, peak)| peak)) {
            let own_index = |column: &Column| whole.columns.iter().position(|own| own.key == column.key);
            let columns = levels.columns.iter().map(own_index).collect();
            whole.add_stacks(&levels, &Places { columns, slices: Vec::new() });
            levels
                .cgroups
                .iter()
                .for_each(|(path, it)| whole.cgroups.entry(path.clone()).or_default().merge_levels(it));
        }
    }
}

impl Profile {
    fn columns_of(&self, kind: Kind) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(move |&index| self.columns[index].kind == kind)
    }

    /// Its time, and its columns of one `kind` in the stacks that are `wanted`.
    fn only(&self, kind: Kind, wanted: impl Fn(&Stack) -> bool) -> Self {
        let indices = Vec::from_iter(self.columns_of(kind));
        let columns = indices.iter().map(|&index| self.columns[index].clone()).collect();
        let mut part = Self { start_ns: self.start_ns, duration_ns: self.duration_ns, columns, ..Self::default() };
        if indices.is_empty() {
            return part;
        }
        let mut ids = vec![None; self.frames.len()];
        for (stack, sums) in self.stacks.iter().filter(|(stack, _)| wanted(stack)) {
            if indices.iter().any(|&index| sums.values[index] > 0) {
                let frames = part.copy_frames(self, stack.frames.iter(), &mut ids);
                let values = indices.iter().map(|&index| sums.values[index]).collect();
                part.stacks.insert(Stack { frames, ..stack.clone() }, Sums::new(0, values));
            }
        }
        part
    }

    fn last_kill_ns(&self) -> Option<u64> {
        self.cgroups.values().flat_map(Cgroup::victims).map(|kill| kill.time_ns).max()
    }

    /// The levels of the processes that were killed for memory.
    fn victims(mut self) -> Self {
        self.cgroups.retain(|_, cgroup| {
            let (victims, memory) = (cgroup.oom_kills.clone(), cgroup.memory.get_or_insert_default());
            memory.charged = None;
            memory.processes.retain(|&pid, _| victims.iter().any(|kill| kill.pid == pid));
            cgroup.open.clear();
            !memory.processes.is_empty()
        });
        let is_victim = |stack: &Stack| self.process_memory(&stack.cgroup, stack.pid).is_some();
        Self { cgroups: self.cgroups.clone(), ..self.only(Kind::Level, is_victim) }
    }

    /// Leaves only what is held at its end.
    pub fn retain_levels(&mut self) {
        let cgroups = std::mem::take(&mut self.cgroups).into_iter();
        let cgroups = cgroups.map(|(path, it)| {
            (path, Cgroup { container: it.container, memory: it.memory, processes: it.processes, ..Cgroup::default() })
        });
        *self = Self { cgroups: cgroups.collect(), notes: self.notes.clone(), ..self.only(Kind::Level, |_| true) };
    }

    fn clear_levels(&mut self) {
        self.cgroups.values_mut().for_each(|cgroup| (cgroup.open, cgroup.memory) = Default::default());
        let indices = Vec::from_iter(self.columns_of(Kind::Level).chain(self.columns_of(Kind::Peak)));
        if !indices.is_empty() {
            self.stacks.retain(|_, sums| {
                indices.iter().for_each(|&index| sums.values[index] = 0);
                sums.samples > 0 || sums.values.iter().any(|&value| value > 0)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::{BoundedSum, Frame, OomKill, ProcessMemory};

    /// An interval in which the process `number + 1` held `resident` bytes at the end and `peak` at most, and used 1 ns of CPU.
    fn interval(number: u32, (resident, peak, is_killed): (u64, u64, bool)) -> Profile {
        let column = |key: &str, kind| Column { key: key.into(), kind, ..Column::default() };
        let columns = vec![column("cpu", Kind::Sum), column("resident", Kind::Level), column("peak", Kind::Peak)];
        let mut profile =
            Profile { start_ns: 100 + 10 * u64::from(number), duration_ns: 10, columns, ..Profile::default() };
        let (pid, frames) = (number + 1, [profile.intern(Frame::marker("f"))].into());
        let stack = Stack { cgroup: "/a".into(), pid, tid: 0, comm: "".into(), frames, weight_page: None };
        profile.sums_mut(stack).values = vec![1, resident, peak];
        let cgroup = profile.cgroups.entry("/a".into()).or_default();
        cgroup.memory.get_or_insert_default().processes.insert(pid, ProcessMemory::default());
        cgroup.oom_kills.extend(is_killed.then_some(OomKill { pid, time_ns: profile.start_ns, resident }));
        profile
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_sum_has_the_last_level_the_highest_peak_and_the_last_victim(
            figures in prop::collection::vec((1..1000u64, 1..1000u64, prop::bool::weighted(0.3)), 1..8),
            shift: usize,
        ) {
            let parts: Vec<_> = (0..).zip(&figures).map(|(number, &figures)| interval(number, figures)).collect();
            let (mut pairwise, mut bounded, mut any_order) = (Profile::default(), BoundedSum::default(), Profile::default());
            let mut levels = Levels::default();
            for (index, part) in parts.iter().enumerate() {
                pairwise.merge(part);
                bounded.add(part, 1 << 20);
                let shifted = &parts[(index + shift % parts.len()) % parts.len()];
                any_order.merge_sums(shifted);
                levels.add(shifted);
            }
            levels.replace_in(&mut any_order);
            let (last, victim) = (figures.len() - 1, figures.iter().rposition(|figures| figures.2));
            let resident = figures[last].0 + victim.filter(|&victim| victim != last).map_or(0, |victim| figures[victim].0);
            let expected = vec![figures.len() as u64, resident, figures.iter().map(|figures| figures.1).max().unwrap()];
            for whole in [pairwise, bounded.finish(), any_order] {
                let mut total = Sums::default();
                whole.stacks.values().for_each(|sums| total.add(sums));
                prop_assert_eq!(&total.values, &expected);
                prop_assert_eq!(whole.cgroups["/a"].oom_kills.len(), figures.iter().filter(|figures| figures.2).count());
            }
        }
    }
}
