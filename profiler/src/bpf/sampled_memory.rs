//! The kernel side's samples of memory: their rate, questions about them, and the kernel's count for each process.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use profiler_common::sources::memory::{CHECKS, Check, MOST_SEARCHES, State, Usage};

use super::{Kernel, Shared, map, sys, word};

pub struct SampledMemory {
    state: Shared<State>,
    checks: Shared<Check>,
}

impl SampledMemory {
    pub fn open(kernel: &Kernel) -> Result<Self> {
        Ok(Self { state: map(&kernel.object, "MEMORY")?, checks: map(&kernel.object, "SAMPLE_CHECKS")? })
    }

    /// Sets, by pool, the mean of the bytes between two samples.
    pub fn set_gaps(&self, gaps: [u64; 2]) {
        gaps.into_iter().enumerate().for_each(|(pool, gap)| word!(self.state, 0, State, gaps[pool]).store(gap, SeqCst));
    }

    /// How many samples could not be taken since the last call.
    pub fn take_lost(&self) -> u64 {
        word!(self.state, 0, State, lost).swap(0, SeqCst)
    }

    /// The same for the calls of allocators whose end was not seen.
    pub fn take_unfinished(&self) -> u64 {
        word!(self.state, 0, State, unfinished).swap(0, SeqCst)
    }

    /// Whether a storm of page faults has made a CPU sample more thinly since the last call.
    pub fn take_storm(&self) -> bool {
        word!(self.state, 0, State, has_had_storm).swap(0, SeqCst) != 0
    }

    /// Whether the programs have given up on following pages that the kernel migrates.
    pub fn loses_migrated_pages(&self) -> bool {
        word!(self.state, 0, State, first_page).load(SeqCst) == 0
            && word!(self.state, 0, State, searches).load(SeqCst) >= MOST_SEARCHES
    }

    /// Puts one `question` about each of `samples`, which are ids with their places. Gives the ids with their verdicts.
    pub fn ask(&self, kernel: &Kernel, question: u64, samples: &[(u64, u64)]) -> Result<Vec<(u64, u64)>> {
        let mut verdicts = Vec::with_capacity(samples.len());
        for some in samples.chunks(CHECKS as usize) {
            for (index, &(id, place)) in some.iter().enumerate() {
                word!(self.checks, index, Check, id).store(id, SeqCst);
                word!(self.checks, index, Check, place).store(place, SeqCst);
                word!(self.checks, index, Check, verdict).store(question, SeqCst);
            }
            word!(self.state, 0, State, checks).store(some.len() as u64, SeqCst);
            sys::run(kernel.object.program("check_samples")?, 0, None).context("BPF_PROG_TEST_RUN")?;
            let verdict = |(index, &(id, _)): (usize, &_)| (id, word!(self.checks, index, Check, verdict).load(SeqCst));
            verdicts.extend(some.iter().enumerate().map(verdict));
        }
        Ok(verdicts)
    }

    /// The kernel's count for each process of the target. One may come more than once.
    pub fn usage(&self, kernel: &Kernel) -> Result<Vec<Usage>> {
        let mut all = Vec::new();
        kernel.iterate("list_usage", |usage| all.push(usage))?;
        Ok(all)
    }
}
