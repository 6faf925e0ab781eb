//! Adding up saved profiles, which may come in any order and from any number of hosts.

use anyhow::{Result, bail};

use super::Overlaps;
use crate::formats::load;
use crate::profile::time::Resolution;
use crate::profile::{Kind, Levels, Profile};

pub struct Sum {
    /// `None` if slices are not wanted.
    resolution: Option<Resolution>,
    profile: Option<Profile>,
    levels: Levels,
    overlaps: Overlaps,
    count: usize,
    /// At least as many as the sum has.
    cells: usize,
}

impl Sum {
    pub fn new(resolution: Option<Resolution>) -> Self {
        Self { resolution, profile: None, levels: Levels::default(), overlaps: Overlaps::default(), count: 0, cells: 0 }
    }

    pub fn add(&mut self, mut next: Profile) -> Result<()> {
        self.count += 1;
        self.levels.add(&next);
        self.overlaps.add_profile(&next);
        if self.resolution.is_some() {
            next.ensure_slices()
        } else {
            next.forget_slices()
        }
        next.coarsen(self.profile.as_ref().map_or(0, |sum| sum.timeline.slice_ns));
        self.cells += next.cells();
        let sum = match &mut self.profile {
            Some(sum) => add(sum, &next).map(|()| sum)?,
            None => self.profile.insert(next),
        };
        if let Some(resolution) = self.resolution
            && (sum.timeline.len() > resolution.most_slices || self.cells > resolution.most_cells)
        {
            sum.coarsen_to(resolution);
            // Counting takes as long as the sum is large, so the next count is put off for a while.
            self.cells = sum.cells().min(resolution.most_cells / 4 * 3);
        }
        Ok(())
    }

    /// There is none if nothing was added.
    pub fn finish(self) -> Option<Profile> {
        let mut sum = self.profile?;
        self.levels.replace_in(&mut sum);
        self.overlaps.note().into_iter().for_each(|note| sum.note(note));
        if self.count > 1 && sum.columns.iter().any(|column| column.kind != Kind::Sum) {
            sum.note(
                "memory that is held is not added up: it is that of the last file, and its peak that of the highest"
                    .into(),
            );
        }
        Some(sum)
    }
}

fn add(sum: &mut Profile, profile: &Profile) -> Result<()> {
    if let Some((key, theirs, ours)) = profile.unit_conflict(sum) {
        bail!("its `{key}` is in {theirs} and theirs is in {ours}");
    }
    let new = profile.columns.iter().filter(|column| sum.columns.iter().all(|known| known.key != column.key));
    load::limit(sum.columns.len() + new.count(), load::MOST_COLUMNS, "kinds of value together with them")?;
    sum.merge_sums(profile);
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::OpenWaits;

    /// The start and the open waits of three intervals each from two hosts, and of a capture long before.
    const CAPTURES: [(u64, u64); 7] = [(100, 1), (110, 2), (120, 4), (103, 8), (113, 16), (123, 32), (5, 64)];

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn open_waits_are_each_hosts_last_in_any_order_of_files(captures in Just(CAPTURES.to_vec()).prop_shuffle()) {
            let mut sum = Sum::new(None);
            for (start_ns, count) in captures {
                let mut profile = Profile { start_ns, duration_ns: 10, ..Profile::default() };
                let waits = OpenWaits { count, oldest_ns: count };
                profile.cgroups.entry("/a".into()).or_default().open.insert("offcpu".into(), waits);
                sum.add(profile).unwrap();
            }
            let sum = sum.finish().unwrap();
            prop_assert_eq!(sum.cgroups["/a"].open["offcpu"], OpenWaits { count: 4 + 32, oldest_ns: 32 });
            prop_assert_eq!(sum.duration_ns, 10 + 33);
        }
    }
}
