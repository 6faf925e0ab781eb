//! Giving stacks to the running part of wall time.
//!
//! The kernel side counts it exactly, but only by thread name. It is divided here in proportion to the samples of the CPU clock. Had
//! each sample carried the time since the last, a function that runs in short bursts would get as little as half of its own.

use foldhash::HashMap;

use super::{Key, RawInterval, Shown};
use crate::profile::time::part;
use crate::profile::{Column, Frame};
use crate::proportion::divide;

impl RawInterval {
    /// `clock` is the number of the group that samples the CPU clock. A thread that it never met keeps its time as unsampled.
    pub fn divide_running_time(&mut self, clock: u8) {
        let Some(column) = self.profile.columns.iter().position(|column| column.key == Column::WALL) else { return };
        let state = Some(Frame::STATES[0]);
        // With the samples of each stack in each of its slices, or in all together if there are none.
        let mut sampled: HashMap<Key, Vec<(Shown, Option<u32>, u64)>> = HashMap::default();
        for (key, sums) in self.rows.iter().filter(|(_, sums)| sums.samples > 0) {
            if matches!(key.shown, Shown::Stack(.., source) if source == clock) {
                let owner = Key { shown: Shown::Marker(Frame::UNSAMPLED), state, page: None, ..key.clone() };
                let parts = sampled.entry(owner).or_default();
                parts.extend(sums.by_slice.of(part::SAMPLES).map(|(slice, samples)| (key.shown, Some(slice), samples)));
                parts.extend(sums.by_slice.cells().is_empty().then_some((key.shown, None, sums.samples)));
            }
        }
        for (owner, parts) in sampled {
            let Some(total) = self.rows.remove(&owner) else { continue };
            let weights = || parts.iter().map(|&(.., samples)| samples);
            self.profile.columns[column].samples += weights().sum::<u64>();
            for (&(shown, slice, _), ns) in parts.iter().zip(divide(total.values[column], weights().sum(), weights())) {
                let sums = self.sums(Key { shown, ..owner.clone() });
                sums.values[column] += ns;
                slice.into_iter().for_each(|slice| sums.by_slice.add(slice, part::column(column), ns));
            }
        }
    }
}
