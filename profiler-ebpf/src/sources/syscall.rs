//! Timing system calls. A call's stack is taken at its end, and so only if it was long enough.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::config::{NO_SOURCE, SYSCALLS, filter};
use profiler_common::sources::Cost;
use profiler_common::threads::{Thread, state};

use super::spans;
use super::sweep::Visit;
use crate::kernel::task::{self, Task};
use crate::kernel::{arch, sys};
use crate::settings::{Setting, config};
use crate::tables::maps::{self, Map};
use crate::tables::threads::{self, THREADS};
use crate::walk::stack::Start;

/// The number of any source that times system calls.
#[unsafe(no_mangle)]
static SYSCALL: Setting<u8> = Setting(NO_SOURCE);
/// The set of the sources that time all calls, and by call, of those that have it by name.
#[unsafe(no_mangle)]
static ALL_SYSCALLS: Setting<u64> = Setting(0);
#[unsafe(no_mangle)]
static NAMED_SYSCALLS: [Setting<u64>; SYSCALLS] = [const { Setting(0) }; _];

/// The sources that time the call `number` of `task`.
#[inline(always)]
fn sources_of(task: Task, number: u64) -> u64 {
    let number = sys::opaque(number) as usize;
    let named = if number < SYSCALLS { NAMED_SYSCALLS[number].get() } else { 0 };
    // 32-bit programs number their system calls differently.
    ALL_SYSCALLS.get() | if named != 0 && arch::is_64_bit(task.user_registers()) { named } else { 0 }
}

/// Whether the open span is of a call that `task` has left. The kernel may skip the program at a call's end, and when calls are chosen
/// by name, the next call then begins no span in its place.
#[inline(always)]
fn has_ended_unseen(task: Task, thread: &Thread) -> bool {
    let (began, present) = (thread.syscall_number as i32, arch::syscall(task.user_registers()));
    // `rt_sigreturn` ends with no number, and a call that runs a new program may end with another.
    ALL_SYSCALLS.get() == 0 && present != began && present >= 0 && began != arch::EXECS[0] && began != arch::EXECS[1]
}

#[btf_tracepoint(function = "sys_enter")]
pub fn syscall_entered(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Syscall, || {
        let (task, number) = (Task::current(), sys::argument::<i64>(context.as_ptr(), 1));
        let sources = sources_of(task, number as u64);
        if sources == 0 || !task.place().in_target() || !maps::is_running() {
            return None;
        }
        let thread = threads::thread(task)?;
        (thread.syscall_sources, thread.syscall_number) = (sources, number);
        spans::open(&mut thread.syscall, sys::now(), 0);
        None
    });
    0
}

#[btf_tracepoint(function = "sys_exit")]
pub fn syscall_left(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Syscall, || {
        let task = Task::current();
        // A task can leave a cgroup during a call, and its span must then be closed all the same.
        if config!(filter) == filter::PROCESSES && !task::is_followed(task.pid()) {
            return None;
        }
        let thread = THREADS.at(task.0.address()).filter(|thread| spans::is_open(&thread.syscall))?;
        let span = spans::end(&mut thread.syscall, sys::now()).filter(|_| !has_ended_unseen(task, thread))?;
        spans::close(context.as_ptr(), Start::Entry, SYSCALL.get(), thread.syscall_sources, span)
    });
    0
}

/// Drops a call that ended unseen, and opens one that began so. That is taken to be as old as the sleep that it is in.
#[inline(always)]
pub fn discover(task: Task, thread: &mut Thread, visit: &Visit) {
    if SYSCALL.get() == NO_SOURCE {
        return;
    }
    let (registers, counted_ns) = (task.user_registers(), sys::load(&thread.syscall.counted_ns));
    if has_ended_unseen(task, thread) {
        // This leaves alone a span that the thread has opened meanwhile.
        sys::replace(&mut thread.syscall.counted_ns, counted_ns, 0);
    }
    if visit.report.state == state::BLOCKED
        && !spans::is_open(&thread.syscall)
        && !task.is_kernel_thread()
        && arch::is_in_syscall(registers)
    {
        thread.syscall_number = arch::syscall(registers).into();
        thread.syscall_sources = sources_of(task, thread.syscall_number as u64);
        if thread.syscall_sources != 0 {
            spans::open(&mut thread.syscall, visit.now, visit.report.state_ns);
        }
    }
}

#[inline(always)]
pub fn count_open(thread: &mut Thread, visit: &mut Visit) {
    if SYSCALL.get() != NO_SOURCE {
        visit.count(&mut thread.syscall, SYSCALL.get(), thread.syscall_sources, 0);
    }
}
