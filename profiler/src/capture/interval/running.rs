//! Giving stacks to the running part of wall time.
//!
//! The kernel side counts it exactly, but only by thread name. It is divided here in proportion to the samples of the CPU clock. Had
//! each sample carried the time since the last, a function that runs in short bursts would get as little as half of its own.

use foldhash::HashMap;

use super::{Key, RawInterval, Shown};
use crate::capture::proportion::divide;
use crate::profile::{Column, Frame};

impl RawInterval {
    /// `clock` is the number of the group that samples the CPU clock. A thread that it never met keeps its time as unsampled.
    pub fn divide_running_time(&mut self, clock: u8) {
        let Some(column) = self.profile.columns.iter().position(|column| column.key == Column::WALL) else { return };
        let state = Some(Frame::STATES[0]);
        let mut sampled: HashMap<Key, Vec<(Shown, u64)>> = HashMap::default();
        for (key, sums) in self.rows.iter().filter(|(_, sums)| sums.samples > 0) {
            if matches!(key.shown, Shown::Stack(.., source) if source == clock) {
                let owner = Key { shown: Shown::Marker(Frame::UNSAMPLED), state, page: None, ..key.clone() };
                sampled.entry(owner).or_default().push((key.shown, sums.samples));
            }
        }
        for (owner, stacks) in sampled {
            let Some(total) = self.rows.remove(&owner) else { continue };
            let weights = || stacks.iter().map(|&(_, samples)| samples);
            self.profile.columns[column].samples += weights().sum::<u64>();
            for (&(shown, _), ns) in stacks.iter().zip(divide(total.values[column], weights().sum(), weights())) {
                self.sums(Key { shown, ..owner.clone() }).values[column] += ns;
            }
        }
    }
}
