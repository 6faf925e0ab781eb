//! Adding to rows and histograms.
//!
//! Both tables are open-addressed arrays. A slot is claimed by swapping the key's hash into its tag, and is only ever
//! added to atomically, so no program waits for another. A value always lands somewhere: a full table takes away its
//! stack first, and its cgroup last.

use profiler_common::config::{NO_SOURCE, NO_STACKS, SOURCES};
use profiler_common::slices::{CROSSING_SPANS, IN_LAST_SLICE, Period, Slicing};
use profiler_common::tables::{self, Page, Row, RowKey, SPILL_ROWS, TaskName, UNKNOWN_CGROUP, kind};
use profiler_common::{bucket, hash};

use super::maps::{self, Map, PAGES, ROWS};
use super::ring;
use crate::kernel::sys;
use crate::settings::config;

/// Slots tried before a table counts as full. At half full, all are taken once in 65,000 times.
const PROBES: u32 = 16;

#[inline(always)]
fn tag_of(key: &RowKey) -> u64 {
    let rest = u64::from(key.pid) | u64::from(key.source) << 32 | u64::from(key.kind) << 40 | u64::from(key.page) << 48;
    // The two parts are mixed apart, so that the CPU can work on both at once.
    let fold = |seed, words: [u64; 3]| words.into_iter().fold(seed, hash::mix);
    let (who, what) = ([key.comm.0[0], key.comm.0[1], rest], [key.cgroup, key.user, key.kernel]);
    hash::finish(fold(config!(seed), who) ^ fold(!config!(seed), what))
}

/// Counts a newly claimed slot, and asks for a drain when a quarter of the table is taken.
#[inline(always)]
fn count_claim(used: &mut [u64; 2], half: u32, slots: u32) {
    if sys::add(&mut used[sys::opaque(half.into()) as usize & 1], 1) == u64::from(slots / 4) {
        ring::drain_soon();
    }
}

#[inline(always)]
fn write_key(row: &mut Row, key: &RowKey) {
    // Word by word, since a copy of the whole would go byte by byte.
    let (from, to) = ((&raw const *key).cast::<u64>(), (&raw mut row.key).cast::<u64>());
    for word in 0..size_of::<RowKey>() / 8 {
        // SAFETY: a key is aligned words with no padding.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}

/// In place of a row's index. No table is this large.
const NO_ROW: u64 = u32::MAX as u64;

/// In place of the length of a span: the row belongs to no slice.
const TIMELESS: u64 = u64::MAX;

#[inline(always)]
fn slicing() -> Slicing {
    let offset_ns = maps::control().map_or(0, |control| sys::load(&control.clock_offset_ns));
    Slicing { length_ns: config!(slice_ns), offset_ns }
}

/// The time, if anything depends on it.
#[inline(always)]
pub fn now_for_slices() -> u64 {
    if config!(slice_ns) == 0 { 0 } else { sys::now() }
}

/// Finds or claims the row for `key` among `slots` rows from `first`, and gives its index. The row is for the last `span_ns` up to now.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn claim_row(key: *const RowKey, half: u32, first: u32, slots: u32, span_ns: u64) -> u64 {
    // SAFETY: it is a key or null.
    let Some(key) = (unsafe { key.as_ref() }) else { return NO_ROW };
    let (mut tag, mut period, mut now) = (tag_of(key), Period::default(), 0);
    if config!(slice_ns) != 0 && span_ns != TIMELESS {
        now = sys::now();
        period = slicing().period(now, span_ns);
        tag = hash::finish(hash::mix(hash::mix(tag, period.first_ns), period.last_ns));
    }
    for attempt in 0..PROBES {
        let index = first + hash::probe(tag, attempt, slots);
        let Some(row) = ROWS.at(index) else { break };
        let mut held = sys::load(&row.tag);
        if held == 0 {
            held = sys::replace(&mut row.tag, 0, tag);
            if held == 0 {
                write_key(row, key);
                (row.period, held) = (period, tag);
                if let Some(control) = maps::control() {
                    count_claim(&mut control.rows_used, half, config!(rows));
                }
            }
        }
        if held == tag {
            if period.first_ns != period.last_ns {
                sys::add(&mut row.sums.values[CROSSING_SPANS], 1);
                sys::add(&mut row.sums.values[IN_LAST_SLICE], now.wrapping_sub(period.last_ns));
            }
            return index.into();
        }
    }
    NO_ROW
}

/// The row for `key` and for the last `span_ns`, which is 0 for what happens at one moment. If there is no room, `key` is cut down
/// until there is.
#[inline(always)]
pub fn row(key: &mut RowKey, half: u32, span_ns: u64) -> Option<&'static mut Row> {
    let first = half * tables::rows_per_half(config!(rows));
    let mut index = claim_row(key, half, first, config!(rows), span_ns);
    if index == NO_ROW {
        index = spill(key, half, first + config!(rows));
    }
    ROWS.at(index as u32)
}

/// A row that belongs to no slice, so that [`existing_row`] finds it in a later one.
#[inline(always)]
pub fn timeless_row(key: &mut RowKey, half: u32) -> Option<&'static mut Row> {
    row(key, half, TIMELESS)
}

/// The index of a row for a key that found no room in the main slots. The slots for such keys begin at `first`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn spill(key: *mut RowKey, half: u32, first: u32) -> u64 {
    // SAFETY: it is a key or null.
    let Some(key) = (unsafe { key.as_mut() }) else { return NO_ROW };
    match sys::load(&key.kind) {
        kind::STACK | kind::BARE => key.kind = kind::TABLE_FULL,
        _ => {}
    }
    let [first_name, second_name] = &mut key.comm.0;
    for word in [&mut key.user, &mut key.kernel, first_name, second_name] {
        sys::store(word, 0);
    }
    (key.pid, key.page) = (0, 0);
    let index = claim_row(key, half, first, SPILL_ROWS, TIMELESS);
    if index != NO_ROW {
        return index;
    }
    key.cgroup = UNKNOWN_CGROUP;
    let reserved = u32::from(key.source) % SOURCES as u32 * kind::COUNT + u32::from(key.kind) % kind::COUNT;
    let index = first + SPILL_ROWS + reserved;
    let Some(row) = ROWS.at(index) else { return NO_ROW };
    write_key(row, key);
    row.tag = 1;
    index.into()
}

/// The [`timeless_row`] for `key`, if it has one already.
#[inline(always)]
pub fn existing_row(key: &RowKey, half: u32) -> Option<&'static mut Row> {
    ROWS.at(find_row(tag_of(key), half) as u32)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_row(tag: u64, half: u32) -> u64 {
    let first = half * tables::rows_per_half(config!(rows));
    for attempt in 0..PROBES {
        let index = first + hash::probe(tag, attempt, config!(rows));
        let Some(row) = ROWS.at(index) else { break };
        match sys::load(&row.tag) {
            0 => break,
            held if held == tag => return index.into(),
            _ => {}
        }
    }
    NO_ROW
}

/// Which histogram of a cgroup a value belongs to, and the half of the tables in use.
#[derive(Clone, Copy)]
pub struct Series(u64);

impl Series {
    #[inline(always)]
    pub fn new(source: u8, level: u8, half: u32) -> Self {
        Self(u64::from(source) | u64::from(level) << 8 | u64::from(half) << 32)
    }
}

#[inline(always)]
fn claim_page(cgroup: u64, series: Series, number: u8, slice_ns: u64) -> Option<&'static mut Page> {
    let (source, level, half) = (series.0 as u8, (series.0 >> 8) as u8, (series.0 >> 32) as u32);
    let first = half * tables::pages_per_half(config!(pages), config!(source_count));
    let tag =
        hash::finish([cgroup, slice_ns, series.0 | u64::from(number) << 16].into_iter().fold(config!(seed), hash::mix));
    for attempt in 0..PROBES {
        let page = PAGES.at(first + hash::probe(tag, attempt, config!(pages)))?;
        let mut held = sys::load(&page.tag);
        if held == 0 {
            held = sys::replace(&mut page.tag, 0, tag);
            if held == 0 {
                (page.cgroup, page.source, page.level, page.page) = (cgroup, source, level, number);
                page.slice_ns = slice_ns;
                count_claim(&mut maps::control()?.pages_used, half, config!(pages));
                return Some(page);
            }
        }
        if held == tag {
            return Some(page);
        }
    }
    let page = PAGES.at(first + config!(pages) + u32::from(source) * bucket::PAGES as u32 + u32::from(number))?;
    (page.tag, page.cgroup, page.source, page.page) = (1, UNKNOWN_CGROUP, source, number);
    Some(page)
}

/// Raises `word` to `value`. It gives up only if other CPUs raise it eight times meanwhile, each by less.
#[inline(always)]
fn raise(word: &mut u64, value: u64) {
    let mut held = sys::load(word);
    for _ in 0..8 {
        if held >= value {
            break;
        }
        held = sys::replace(word, held, value);
    }
}

/// Adds `value` to a histogram at the time `now`; `idle` is the part of a run-queue wait with nothing running. Gives the
/// value of [`RowKey::page`] for it.
#[inline(always)]
pub fn observe(cgroup: u64, series: Series, value: u64, idle: u64, now: u64) -> u16 {
    add_to_histogram(cgroup, series.0, value, idle, now) as u16
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_to_histogram(cgroup: u64, series: u64, value: u64, idle: u64, now: u64) -> u64 {
    // Before Linux 6.8 a global function is verified even if no call of it can be reached.
    if config!(pages) == 0 {
        return 0;
    }
    let index = sys::opaque(bucket::index(value).into());
    let number = (index / bucket::PER_PAGE as u64) as u8;
    if let Some(page) = claim_page(cgroup, Series(series), number, slicing().start_of(now)) {
        sys::add(&mut page.counts[index as usize % bucket::PER_PAGE], 1);
        sys::add(&mut page.sum, value);
        if idle != 0 {
            sys::add(&mut page.idle, idle);
        }
        raise(&mut page.max, value);
        raise(&mut page.not_min, !value);
    }
    u64::from(number) + 1
}

/// The least weight for which `source` takes a stack.
#[inline(always)]
pub fn threshold(source: u8) -> u64 {
    config!(thresholds[sys::opaque(source.into()) as usize % SOURCES])
}

/// Whether any span of `source` gets a stack.
#[inline(always)]
pub fn takes_stacks(source: u8) -> bool {
    wants_stack(source, NO_STACKS - 1)
}

/// Whether a span of this length gets a stack.
#[inline(always)]
pub fn wants_stack(source: u8, weight: u64) -> bool {
    config!(span_stacks) != 0 && source != NO_SOURCE && weight >= threshold(source)
}

/// Adds a span that ends now to the row for `key`.
#[inline(always)]
pub fn add_span(key: &mut RowKey, half: u32, ns: u64) {
    if let Some(row) = row(key, half, ns) {
        sys::add(&mut row.sums.samples, 1);
        sys::add(&mut row.sums.weight, ns);
    }
}

/// Adds a sample of this moment.
#[inline(always)]
pub fn add_sample(key: &mut RowKey, half: u32, weight: u64) {
    if let Some(row) = row(key, half, 0) {
        sys::add(&mut row.sums.samples, 1);
        sys::add(&mut row.sums.weight, weight);
    }
}

/// Adds time that ends now, and is no sample of its own.
#[inline(always)]
pub fn add_time(key: &mut RowKey, half: u32, ns: u64) {
    if let Some(row) = row(key, half, ns) {
        sys::add(&mut row.sums.weight, ns);
    }
}

/// A key with only its source and cgroup set.
#[inline(always)]
pub fn key(source: u8, cgroup: u64) -> RowKey {
    let zero = || sys::opaque(0);
    let (comm, process) = (TaskName([zero(), zero()]), TaskName([zero(), zero()]));
    RowKey { cgroup, user: zero(), kernel: zero(), comm, process, pid: 0, source, kind: kind::BARE, page: 0 }
}
