//! Adding up consecutive profiles within a limit on memory.

use super::time::{Cell, MOST_SLICES, Resolution};
use super::{Frame, FrameId, Levels, Profile, Samples, Stack, add};

/// What a row and a frame take besides their values and frame ids, on average.
const BYTES_PER_ROW: usize = 256;
const BYTES_PER_FRAME: usize = 192;

/// A sum that goes on counting when it has no room for more stacks.
#[derive(Clone, Default)]
pub struct BoundedSum {
    profile: Profile,
    levels: Levels,
    bytes: usize,
}

impl BoundedSum {
    /// Adds the profile that follows those so far. Past `most_bytes`, new stacks keep their values under
    /// [`Frame::TABLE_FULL`], and their samples count as dropped.
    pub fn add(&mut self, next: &Profile, most_bytes: usize) {
        let Self { profile, levels, bytes } = self;
        // The profiles are consecutive, so their durations simply add up, and the levels are the last one's.
        // `merge_figures` would look for an overlap in their start times, and could find a false one if the wall clock
        // was set between them.
        let start_ns = if profile.start_ns == 0 { next.start_ns } else { profile.start_ns };
        let duration_ns = profile.duration_ns.saturating_add(next.duration_ns);
        let places = profile.merge_figures(next);
        (profile.start_ns, profile.duration_ns) = (start_ns, duration_ns);
        levels.add_next(next);

        let mut ids: Vec<Option<FrameId>> = vec![None; next.frames.len()];
        for (stack, sums) in next.stacks.iter().filter(|(_, sums)| sums.has_any_of(&places.columns)) {
            // A row that is only a marker, such as `[unsampled]`, is always kept: moving it to `[table full]` would
            // save nothing.
            let has_room = *bytes < most_bytes || stack.pid == 0 && stack.frames.len() == 1;
            let (frames_before, rows_before) = (profile.frames.len(), profile.stacks.len());
            let own_id = |&id: &FrameId| {
                let (own, frame) = (&mut ids[id.0 as usize], next.shared_frame(id));
                *own = own.or_else(|| profile.find(frame)).or_else(|| has_room.then(|| profile.intern(frame.clone())));
                *own
            };
            let own =
                stack.frames.iter().map(own_id).collect::<Option<_>>().map(|frames| Stack { frames, ..stack.clone() });
            let own = own.filter(|own| has_room || profile.stacks.contains_key(own)).unwrap_or_else(|| {
                let moved = sums.samples.min(profile.samples.kept);
                profile.samples.kept -= moved;
                add(profile.samples.dropped.entry(Samples::OVER_MEMORY.into()).or_default(), moved);
                let frames = [profile.intern(Frame::marker(Frame::TABLE_FULL))].into();
                Stack { pid: 0, comm: "".into(), frames, ..stack.clone() }
            });
            let row_bytes = BYTES_PER_ROW + size_of_val(&*own.frames) + 8 * profile.columns.len();
            profile.add_sums(own, sums, &places);
            *bytes += (profile.stacks.len() - rows_before) * row_bytes
                + (profile.frames.len() - frames_before) * BYTES_PER_FRAME;
        }
        profile.coarsen_to(Resolution { most_slices: MOST_SLICES, most_cells: most_bytes / 2 / size_of::<Cell>() });
        if *bytes >= most_bytes {
            // Only a process that has a row needs its name.
            let pids: foldhash::HashSet<u32> = profile.stacks.keys().map(|stack| stack.pid).collect();
            for (path, cgroup) in &mut profile.cgroups {
                cgroup.processes.retain(|pid, _| pids.contains(pid) || next.process_memory(path, *pid).is_some());
            }
        }
    }

    /// If the wall clock was set before `next`, moves the sum so far to the new clock. All its slices then follow its start, by
    /// which its file is found.
    pub fn follow_clock(&mut self, next: &Profile) {
        /// A smaller step may be the moment in which one capture took over from another.
        const LEAST_STEP_NS: u64 = 1_000_000_000;
        let Some(last) = self.profile.covered().pop() else { return };
        if next.start_ns.abs_diff(last.end_ns) > LEAST_STEP_NS {
            self.profile.shift(next.start_ns.wrapping_sub(last.end_ns) as i64);
        }
    }

    pub fn duration_ns(&self) -> u64 {
        self.profile.duration_ns
    }

    pub fn finish(mut self) -> Profile {
        self.levels.replace_in(&mut self.profile);
        self.profile
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::testing::{SECOND, START_NS, arbitrary};
    use crate::profile::time::Span;
    use crate::profile::{OpenWaits, Sums, sum};

    #[test]
    fn the_open_waits_are_the_last_ones_although_the_clock_was_set_back() {
        let mut bounded = BoundedSum::default();
        for (start_ns, count) in [(100, 1), (105, 2), (50, 3)] {
            let (mut next, waits) =
                (Profile { start_ns, duration_ns: 10, ..Profile::default() }, OpenWaits { count, oldest_ns: 7 });
            next.cgroups.entry("/a".into()).or_default().open.insert("offcpu".into(), waits);
            bounded.add(&next, 1000);
        }
        assert_eq!(bounded.finish().cgroups["/a"].open["offcpu"], OpenWaits { count: 3, oldest_ns: 7 });
    }

    #[test]
    fn an_interval_stays_in_one_piece_when_the_clock_is_set_within_it() {
        for later_ns in [START_NS + 3600 * SECOND, START_NS - 3600 * SECOND] {
            let mut bounded = BoundedSum::default();
            for start_ns in [START_NS, later_ns] {
                let mut next = Profile { start_ns, duration_ns: SECOND, ..Profile::default() };
                next.ensure_slices();
                bounded.follow_clock(&next);
                bounded.add(&next, 1000);
            }
            let (sum, start_ns) = (bounded.finish(), later_ns - SECOND);
            assert_eq!((sum.start_ns, sum.covered()), (start_ns, vec![Span::new(start_ns, 2 * SECOND)]));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_value_is_lost_whatever_the_limit(parts in prop::collection::vec(arbitrary(), 1..4), limit in 0..4000usize) {
            let (mut bounded, mut whole) = (BoundedSum::default(), Profile::default());
            for part in &parts {
                bounded.add(part, limit);
                whole.merge(part);
            }
            let totals = |profile: &Profile| {
                let mut totals = Sums::default();
                profile.stacks.values().for_each(|sums| totals.add(sums));
                (totals, profile.samples.kept + sum(profile.samples.dropped.values().copied()))
            };
            prop_assert_eq!(totals(&bounded.profile), totals(&whole));
            let with_stacks = bounded.profile.stacks.keys().filter(|stack| stack.pid != 0).count();
            prop_assert!(with_stacks <= limit.div_ceil(BYTES_PER_ROW));
        }
    }
}
