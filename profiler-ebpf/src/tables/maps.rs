//! The maps that all sources share. Wherever a map is declared with one entry, the loader may choose its real size.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_NOEXIST};
use aya_ebpf::btf_maps::{self, ArrayOfMaps};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray, ProgramArray, RingBuf};
use profiler_common::sources::{Cost, TIMED_EVERY};
use profiler_common::tables::{self, Bucket, Control, Cpu, GroupState, Page, Row};

use crate::kernel::sys;
use crate::settings::config;

#[map]
static CONTROL: Array<Control> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static CPUS: Array<Cpu> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// By CPU, then group.
#[map]
pub static GROUP_STATES: Array<GroupState> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static ROWS: Array<Row> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static PAGES: Array<Page> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// A bit for each process in the target, by its PID in the profiler's namespace.
#[map]
pub static PROCESSES: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// The scopes of the cgroups that were named as targets.
#[map]
pub static SCOPES: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);

#[map]
pub static RING: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
pub static KNOWN_STACKS: Array<Bucket> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static KNOWN_OBJECTS: Array<Bucket> = Array::with_max_entries(tables::OBJECT_BUCKETS, BPF_F_MMAPABLE);
#[map]
pub static KNOWN_CGROUPS: Array<Bucket> = Array::with_max_entries(tables::CGROUP_BUCKETS, BPF_F_MMAPABLE);

/// One perf event array, by CPU, group and counter. It sits inside another map so that userspace can choose its size.
#[btf_map]
pub static COUNTERS: ArrayOfMaps<EventArray, 1> = ArrayOfMaps::new();
type EventArray = btf_maps::PerfEventArray;

/// A map's key and value types.
pub trait Map: Sized {
    type Key;
    type Value;

    #[inline(always)]
    fn raw(&self) -> *mut c_void {
        (&raw const *self).cast_mut().cast()
    }

    /// Other CPUs may hold the same value: change it only through the atomic functions of [`sys`], unless it is this
    /// CPU's or this task's own.
    #[inline(always)]
    fn at(&self, key: Self::Key) -> Option<&'static mut Self::Value> {
        // SAFETY: the map's values have this type, and outlive the program's run.
        unsafe { lookup(self.raw(), &key).cast::<Self::Value>().as_mut() }
    }

    #[inline(always)]
    fn put(&self, key: Self::Key, value: &Self::Value, replace: bool) -> bool {
        let flags = if replace { 0 } else { BPF_NOEXIST.into() };
        // SAFETY: both have the map's types.
        unsafe {
            helper::bpf_map_update_elem(self.raw(), (&raw const key).cast(), (&raw const *value).cast(), flags) == 0
        }
    }

    #[inline(always)]
    fn delete(&self, key: Self::Key) {
        // SAFETY: the key has the map's type.
        unsafe { helper::bpf_map_delete_elem(self.raw(), (&raw const key).cast()) };
    }
}

impl<V> Map for Array<V> {
    type Key = u32;
    type Value = V;
}

impl<V> Map for PerCpuArray<V> {
    type Key = u32;
    type Value = V;
}

impl<K, V> Map for HashMap<K, V> {
    type Key = K;
    type Value = V;
}

impl<K, V> Map for LruHashMap<K, V> {
    type Key = K;
    type Value = V;
}

/// The raw lookup, which also serves maps inside maps.
#[inline(always)]
pub fn lookup<M, K>(map: *const M, key: &K) -> *mut c_void {
    // SAFETY: the verifier checks that this is a map with keys of this size.
    unsafe { helper::bpf_map_lookup_elem(map.cast_mut().cast(), (&raw const *key).cast()) }
}

#[inline(always)]
pub fn control() -> Option<&'static mut Control> {
    CONTROL.at(0)
}

#[inline(always)]
pub fn this_cpu() -> Option<&'static mut Cpu> {
    CPUS.at(sys::cpu())
}

/// Whether the capture has begun and not ended. Programs are attached earlier, and must open no span until then.
#[inline(always)]
pub fn is_running() -> bool {
    control().is_some_and(|control| sys::load(&control.running) != 0)
}

/// Whether `cpu` is among those that were asked for.
#[inline(always)]
pub fn is_chosen(cpu: u32) -> bool {
    config!(some_cpus) == 0 || CPUS.at(cpu).is_some_and(|cpu| cpu.chosen != 0)
}

/// The half of the tables to write, if the capture is running on this CPU.
#[inline(always)]
pub fn running_half() -> Option<u32> {
    if config!(some_cpus) != 0 && !is_chosen(sys::cpu()) {
        return None;
    }
    let control = control()?;
    (sys::load(&control.running) != 0).then(|| sys::load(&control.epoch) as u32 & 1)
}

/// The half of the tables to write.
#[inline(always)]
pub fn half() -> u32 {
    control().map_or(0, |control| sys::load(&control.epoch) as u32 & 1)
}

/// The loader gives each program one of its own. It is empty until a runtime joins, and then holds the same program with
/// that runtime's step.
#[map]
static SUCCESSOR: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// Runs the body of a source's program, which is [`timed`]. If the program has a successor, that runs instead.
///
/// A uprobe's program needs this tail call even with no successor. Since Linux 6.13 a program that has none may keep its
/// variables in one area for each CPU. But a uprobe's program can be preempted, and the next thread to run it on that CPU
/// would overwrite them, pointers included.
#[inline(always)]
pub fn run(context: *mut c_void, cost: Cost, body: impl FnOnce() -> Option<()>) {
    // SAFETY: it is the program's context, and a successor is of the same type.
    unsafe { helper::bpf_tail_call(context, (&raw const SUCCESSOR).cast_mut().cast(), 0) };
    timed(cost, body);
}

/// Runs `body`, and times a fraction of its runs if that was asked for.
#[inline(always)]
pub fn timed<T>(cost: Cost, body: impl FnOnce() -> T) -> T {
    let mut start = 0;
    if config!(timed) != 0
        && let Some(cpu) = this_cpu()
    {
        cpu.runs[cost as usize] += 1;
        if cpu.runs[cost as usize] % TIMED_EVERY == 0 {
            start = sys::now();
        }
    }
    // Kept in memory, where the verifier does not tell the two cases apart.
    let start = core::hint::black_box(start);
    let result = body();
    if config!(timed) != 0
        && start != 0
        && let Some(cpu) = this_cpu()
    {
        cpu.timed_ns[cost as usize] += sys::now() - start;
    }
    result
}
