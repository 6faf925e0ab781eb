//! The kernel's own count of each process's memory: now, when the process ends, and when it is killed for memory.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::records::{Header, Record, kind};
use profiler_common::sources::memory::{Usage, event};

use super::owner;
use crate::kernel::resident_size::count_resident;
use crate::kernel::sys::{self, Typed, peek};
use crate::kernel::task::Task;
use crate::settings::offset;
use crate::tables::maps::{self, Map};
use crate::tables::{ring, sums};

/// The `mm_struct` whose end this CPU reported last, and that process's thread id.
#[map]
static LAST_ENDED: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);
#[map]
static LAST_KILLED: PerCpuArray<Kill> = PerCpuArray::with_max_entries(1, 0);

/// The last SIGKILL that the kernel sent on this CPU.
#[repr(C)]
struct Kill {
    /// The thread that sent it; 0 if the receiver is outside the target.
    sender: u64,
    record: Record<Usage>,
}

/// Fills in `usage` for the process of `task`, whose `mm_struct` is at `memory`, if that is in the target.
#[inline(always)]
fn read(task: Task, memory: u64, usage: &mut Usage) -> Option<()> {
    const PF_FORKNOEXEC: u32 = 0x40;
    let place = task.place();
    if !place.in_target() || task.is_kernel_thread() {
        return None;
    }
    let mut key = sums::key(0, place.cgroup());
    task.describe(&mut key);
    owner(task, &key, &mut usage.owner);
    let leader = task.0.follow(offset!(task_leader));
    usage.is_fork = (leader.get::<u32>(offset!(task_flags)) & PF_FORKNOEXEC != 0).into();
    usage.read_ns = sys::now();
    // A child of `vfork` runs in its parent's memory.
    let parent = task.0.follow(offset!(task_parent));
    let is_own = sys::untyped(parent.follow(offset!(task_mm)).address()) != memory;
    count_resident(usage, if is_own { memory } else { 0 });
    Some(())
}

#[inline(always)]
fn memory_of(task: Task) -> u64 {
    peek(task.0.address(), offset!(task_mm))
}

/// Writes the [`Usage`] of each process. One whose first thread has ended comes once for each other thread.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
pub fn list_usage(context: *mut c_void) -> i32 {
    let task = Task(Typed(sys::argument(context, 1)));
    if task.0.0.is_null()
        || task.is_exiting()
        || !task.is_leader() && !Task(task.0.follow(offset!(task_leader))).is_exiting()
    {
        return 0;
    }
    // SAFETY: it is plain integers.
    let mut usage: Usage = unsafe { core::mem::zeroed() };
    if read(task, memory_of(task), &mut usage).is_some() {
        let output = Typed(sys::argument(context, 0)).follow(0).0.cast_mut().cast();
        // SAFETY: the size is that of the value.
        unsafe { helper::bpf_seq_write(output, (&raw const usage).cast(), size_of::<Usage>() as u32) };
    }
    0
}

#[inline(always)]
fn is_last_thread(task: Task) -> bool {
    task.0.follow(offset!(task_signal)).get::<u32>(offset!(signal_live)) == 0
}

#[inline(always)]
fn report_end(task: Task, memory: u64) {
    // SAFETY: it is plain integers.
    let mut record: Record<Usage> = unsafe { core::mem::zeroed() };
    record.header = Header { kind: kind::MEMORY, detail: event::ENDED, id: 0 };
    if maps::is_running() && read(task, memory, &mut record.body).is_some() {
        ring::send(&raw const record.header, size_of::<Record<Usage>>() as u64, false);
    }
}

/// From Linux 6.16 this runs before the process's memory goes. Before, it runs after that, and has nothing to count.
#[btf_tracepoint(function = "sched_process_exit")]
pub fn holder_ended(_: BtfTracePointContext) -> i32 {
    let task = Task::current();
    if is_last_thread(task) {
        report_end(task, memory_of(task));
    }
    0
}

/// For those older kernels: the first pages of a process that is ending have been unmapped, and none has been freed yet.
#[btf_tracepoint(function = "rss_stat")]
pub fn usage_changed(context: BtfTracePointContext) -> i32 {
    let (task, memory) = (Task::current(), Typed(sys::argument(context.as_ptr(), 0)));
    if task.is_exiting()
        && memory.get::<u32>(offset!(mm_users)) == 0
        && is_last_thread(task)
        && let Some([last_memory, last_tid]) = LAST_ENDED.at(0)
    {
        let (memory, tid) = (sys::untyped(memory.address()), task.tid().into());
        if (*last_memory, *last_tid) != (memory, tid) {
            (*last_memory, *last_tid) = (memory, tid);
            report_end(task, memory);
        }
    }
    0
}

/// The OOM killer sends SIGKILL, and then marks its victim. It holds a lock meanwhile, which keeps it on its CPU and the victim's memory
/// in place. Only the first step has the victim's task on all kernels, and only the second says that it is for memory.
#[btf_tracepoint(function = "signal_generate")]
pub fn signal_sent(context: BtfTracePointContext) -> i32 {
    const SIGKILL: u32 = 9;
    /// In place of the details of a signal that a process has sent.
    const FROM_THE_KERNEL: u64 = 1;
    if sys::argument::<u64>(context.as_ptr(), 0) as u32 == SIGKILL
        && sys::untyped(sys::argument(context.as_ptr(), 1)) == FROM_THE_KERNEL
        && let Some(kill) = LAST_KILLED.at(0)
    {
        let victim = Task(Typed(sys::argument(context.as_ptr(), 2)));
        kill.sender =
            read(victim, memory_of(victim), &mut kill.record.body).map_or(0, |()| Task::current().tid().into());
    }
    0
}

#[btf_tracepoint(function = "mark_victim")]
pub fn victim_marked(_: BtfTracePointContext) -> i32 {
    /// The killer also marks a task that is dying anyway, and sends that no signal. An older SIGKILL is then not its own.
    const LONGEST_NS: u64 = 1_000_000_000;
    if let Some(kill) = LAST_KILLED.at(0)
        && core::mem::take(&mut kill.sender) == u64::from(Task::current().tid())
        && sys::now() - kill.record.body.read_ns < LONGEST_NS
        && maps::is_running()
    {
        kill.record.header = Header { kind: kind::MEMORY, detail: event::KILLED, id: 0 };
        ring::send(&raw const kill.record.header, size_of::<Record<Usage>>() as u64, true);
    }
    0
}
