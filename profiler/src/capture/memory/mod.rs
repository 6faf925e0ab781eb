//! Memory in a capture: checking the samples that the programs report, keeping their number bounded, and reading the kernel's figures.
//!
//! ```text
//! ring --events--> tally --> ledger: bytes by owner --+
//!                    ^                                +--> account --> an interval's rows
//! checks --verdicts--+      the kernel's figures -----+
//! ```

mod account;
mod ledger;
mod tally;

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use foldhash::HashMap;
use profiler_common::config::filter;
use profiler_common::sources::memory::{BLOCK_GAP, PAGE_GAP, STORM_GAP, Usage, pool, pool_of, verdict};
use profiler_common::tables::RowKey;
use rustix::time::{ClockId, clock_gettime};

use super::Capture;
use super::interval::Drain;
use super::layout::Layout;
use crate::bpf::{Kernel, MemoryEvent, SampledMemory};
use crate::profile::{Column, OomKill, ProcessMemory};
use crate::units::{amount, counted};
use tally::{Reading, Tally};

/// By pool: the least gap, and what the samples are of.
const POOLS: [(u64, &str); 2] = [(PAGE_GAP, "pages"), (BLOCK_GAP, "live blocks")];
/// The programs' arithmetic overflows past this.
const LARGEST_GAP: u64 = 1 << 31;
/// No event tells when a part of a huge page is given back, so all samples are checked now and then. This much time passes between two
/// such checks for each sample, which is about a thousand times what checking it takes.
const WAIT_PER_SAMPLE: Duration = Duration::from_micros(200);

pub struct Memory {
    kernel_side: SampledMemory,
    tally: Tally,
    /// The numbers of the sources. That of the peak follows that of `resident`.
    resident: u8,
    live: Option<u8>,
    most_samples: usize,
    /// By pool: the mean of the bytes between two samples, and the largest that it has been in this interval.
    gaps: [u64; 2],
    widest_gaps: [u64; 2],
    /// By pool: the gap while samples are few.
    least_gaps: [u64; 2],
    all_checked: Instant,
    /// From the drain that ends the interval.
    reading: Reading,
}

fn monotonic_ns() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).map_or(0, |time| time.as_nanos() as u64)
}

fn resident(usage: &Usage) -> u64 {
    usage.anonymous + usage.file + usage.shared
}

impl Memory {
    /// There is one if the capture samples memory.
    pub fn new(kernel: &Kernel, layout: &Layout, most_samples: u32) -> Result<Option<Self>> {
        let number = |key| layout.weights.iter().position(|it| it.as_ref().is_some_and(|it| it.key == key));
        let Some(resident) = number(Column::RESIDENT) else { return Ok(None) };
        let (live, gaps) = (number(Column::LIVE).map(|live| live as u8), POOLS.map(|(gap, _)| gap));
        let kernel_side = SampledMemory::open(kernel)?;
        kernel_side.set_gaps(gaps);
        Ok(Some(Self {
            kernel_side,
            tally: Tally::new(monotonic_ns()),
            resident: resident as u8,
            live,
            most_samples: most_samples as usize / (1 + usize::from(live.is_some())),
            gaps,
            widest_gaps: gaps,
            least_gaps: gaps,
            all_checked: Instant::now(),
            reading: Reading::default(),
        }))
    }

    fn keys(&self) -> impl Iterator<Item = &RowKey> {
        self.tally.keys()
    }

    /// Samples more thinly while there are too many samples, and more densely again once they are few.
    fn keep_bounds(&mut self) {
        for (pool, ledger) in self.tally.ledgers.iter_mut().enumerate() {
            let gap = &mut self.gaps[pool];
            while ledger.samples.len() > self.most_samples && *gap < LARGEST_GAP {
                *gap *= 2;
                self.tally.dropped.extend(ledger.thin(*gap, super::random()));
            }
            self.widest_gaps[pool] = self.widest_gaps[pool].max(*gap);
            if ledger.samples.len() < self.most_samples / 8 && *gap > self.least_gaps[pool] {
                *gap /= 2;
            }
        }
        self.kernel_side.set_gaps(self.gaps);
    }

    fn enter(&mut self, entry: &mut Drain) {
        let has_had_storm = self.kernel_side.take_storm();
        let page_gap = self.widest_gaps[pool::PAGES].max(if has_had_storm { STORM_GAP } else { 0 });
        let statement = self.tally.close(&self.reading, page_gap);
        let sources = [Some(self.resident), Some(self.resident + 1), self.live];
        for (source, mut rows) in sources.into_iter().zip([statement.resident, statement.peak, statement.live]) {
            // If the interval has no room for all, the smallest lose their stacks.
            rows.sort_unstable_by_key(|row| std::cmp::Reverse(row.bytes));
            for (row, source) in rows.iter().filter(|row| row.bytes > 0).filter_map(|row| Some((row, source?))) {
                entry.add_level(RowKey { source, page: 0, ..row.key }, self.resident, row.marker, row.bytes);
            }
        }
        for (&id, &charged) in &self.reading.charged {
            entry.cgroup(id).into_iter().for_each(|it| it.memory.get_or_insert_default().charged = Some(charged));
        }
        for account in statement.accounts.iter().filter(|account| account.usage.is_counted != 0 || account.sampled > 0)
        {
            let (usage @ Usage { owner, anonymous, file, shared, .. }, sampled) = (account.usage, account.sampled);
            let process = ProcessMemory {
                resident: resident(&usage),
                anonymous,
                file,
                shared,
                sampled,
                has_ended: account.has_ended,
            };
            entry.name_process(&owner.key);
            if let Some(cgroup) = entry.cgroup(owner.key.cgroup) {
                cgroup.memory.get_or_insert_default().processes.insert(owner.key.pid, process);
            }
        }
        for usage in &statement.kills {
            let now_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            let time_ns = now_ns.saturating_sub(monotonic_ns().saturating_sub(usage.read_ns));
            let kill = OomKill { pid: usage.owner.key.pid, time_ns, resident: resident(usage) };
            entry.cgroup(usage.owner.key.cgroup).into_iter().for_each(|cgroup| cgroup.oom_kills.push(kill));
        }
        self.explain(entry, page_gap, statement.has_left_out_ended);
    }

    fn explain(&mut self, entry: &mut Drain, page_gap: u64, has_left_out_ended: bool) {
        let (profile, gaps) = (&mut entry.interval.profile, std::mem::replace(&mut self.widest_gaps, self.gaps));
        for column in &mut profile.columns {
            column.sample_bytes = match &*column.key {
                Column::RESIDENT | Column::RESIDENT_PEAK => page_gap,
                Column::LIVE => gaps[pool::BLOCKS],
                Column::ALLOCATED => BLOCK_GAP,
                _ => continue,
            };
        }
        let pools = gaps.into_iter().zip(self.least_gaps).zip(POOLS);
        for ((gap, least), (_, what)) in pools.filter(|&((gap, least), _)| gap > least) {
            let [gap, least] = [gap, least].map(|bytes| amount(bytes, "bytes"));
            profile.note(format!(
                "--memory-samples was reached, so {what} are sampled more thinly: one in {gap}, not {least}"
            ));
        }
        if page_gap > gaps[pool::PAGES] {
            let gap = amount(page_gap, "bytes");
            profile.note(format!(
                "the target took over 500 MB a second on one CPU, so pages were sampled more thinly meanwhile: one in {gap}"
            ));
        }
        if self.kernel_side.take_lost() > 0 {
            profile.note("memory was taken faster than its samples could be kept, so stacks lack some of it".into());
        }
        if let calls @ 1.. = self.kernel_side.take_unfinished() {
            let calls = counted(calls, "call");
            profile.note(format!("{calls} of an allocator ended unseen, as by an exception; such blocks are missing"));
        }
        if self.kernel_side.loses_migrated_pages() {
            profile.note("pages that this kernel migrates cannot be followed, and so lose their stacks".into());
        }
        if has_left_out_ended {
            profile.note("very many processes ended, and only the largest of them are shown".into());
        }
    }
}

impl Capture {
    /// Notes what is resident as the capture begins.
    pub(super) fn begin_memory(&mut self) -> Result<()> {
        self.follow_memory(true)?;
        self.memory.iter_mut().for_each(|memory| _ = memory.tally.close(&memory.reading, PAGE_GAP));
        Ok(())
    }

    /// Samples pages this many times more thinly, which is a power of two. Each sample then stands for more bytes.
    pub fn thin_memory(&mut self, divisor: u32) {
        let Some(memory) = &mut self.memory else { return };
        let least = PAGE_GAP * u64::from(divisor);
        let before = std::mem::replace(&mut memory.least_gaps[pool::PAGES], least);
        // A gap beyond the least is there to bound the number of samples.
        let gap = if memory.gaps[pool::PAGES] > before { memory.gaps[pool::PAGES].max(least) } else { least };
        (memory.gaps[pool::PAGES], memory.widest_gaps[pool::PAGES]) = (gap, gap);
        memory.kernel_side.set_gaps(memory.gaps);
    }

    /// Keeps the catalog from forgetting the stacks and cgroups of the memory that is held.
    pub(super) fn keep_memory_keys(&mut self) {
        for key in self.memory.iter().flat_map(Memory::keys) {
            self.catalog.stack(key.user);
            self.catalog.cgroup(key.cgroup);
        }
    }

    /// Ends the interval's memory at the last drain, and adds its figures there.
    pub(super) fn enter_memory(&mut self) {
        if let Some(mut memory) = self.memory.take() {
            memory.enter(&mut self.entry(&[], self.clock.drained));
            self.memory = Some(memory);
        }
    }

    /// Brings the levels up to date. If this `ends_interval`, it checks every sample and reads the kernel's figures.
    pub(super) fn follow_memory(&mut self, ends_interval: bool) -> Result<()> {
        let Some(mut memory) = self.memory.take() else { return Ok(()) };
        let result = self.replay_events(&mut memory, ends_interval);
        self.memory = Some(memory);
        result
    }

    fn replay_events(&mut self, memory: &mut Memory, ends_interval: bool) -> Result<()> {
        let known = memory.tally.ledgers.iter().flat_map(|ledger| &ledger.samples);
        let checks_all =
            ends_interval || memory.all_checked.elapsed() >= WAIT_PER_SAMPLE * known.clone().count() as u32;
        if checks_all {
            memory.all_checked = Instant::now();
        }
        let unsure = known.filter(|(_, sample)| checks_all || !sample.is_confirmed);
        let mut asked: HashMap<u64, u64> = unsure.map(|(&id, sample)| (id, sample.place)).collect();
        let (mut events, mut verdicts) = (Vec::new(), Vec::new());
        // The second round is for the samples that were taken during the first. It is short, so hardly any are left for the next drain.
        for round in 0..2 {
            if round == 1 && ends_interval {
                memory.reading.running = memory.kernel_side.usage(&self.kernel)?;
            }
            self.receive();
            for &event in &self.catalog.memory_events {
                match event {
                    MemoryEvent::Sampled(id, sample) if pool_of(sample.place) == pool::PAGES => {
                        _ = asked.insert(id, sample.place)
                    }
                    MemoryEvent::Moved(id, place) => _ = asked.insert(id, place),
                    MemoryEvent::Freed(id) | MemoryEvent::Void(id) | MemoryEvent::LostRace(id) => _ = asked.remove(&id),
                    _ => {}
                }
            }
            events.append(&mut self.catalog.memory_events);
            verdicts.extend(memory.kernel_side.ask(&self.kernel, verdict::ASKED, &Vec::from_iter(asked.drain()))?);
        }
        // A check may have seen the effect of an event that has not been read yet, such as the end of a process.
        self.receive();
        events.append(&mut self.catalog.memory_events);
        memory.tally.replay(&events, &verdicts);
        memory.keep_bounds();
        memory.kernel_side.ask(&self.kernel, verdict::FORGET, &std::mem::take(&mut memory.tally.dropped))?;
        if ends_interval {
            let of_running = memory.reading.running.iter().map(|usage| usage.owner.key.cgroup);
            let ids: std::collections::BTreeSet<_> = memory.keys().map(|key| key.cgroup).chain(of_running).collect();
            let charged = |id| Some((id, self.scopes.hierarchy.charged(&self.catalog.cgroup(id)?, id)?));
            memory.reading.charged = ids.into_iter().filter_map(charged).collect();
            memory.reading.is_of_cgroups = self.scopes.filter == filter::CGROUPS;
        }
        Ok(())
    }
}
