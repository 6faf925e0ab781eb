//! The walk of a thread that is asleep; see `profiler_common::remote`.
//!
//! It is the usual walk, built once more into an object of its own. There the *current* task is that thread, and its memory is
//! read from the profiler's copies. So the programs that take samples pay nothing for it.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use profiler_common::remote::{Copied, Exchange, MOST_COPIES, PAGE, outcome};
use profiler_common::sources::lock::{JavaThread, hint};
use profiler_common::tables::kind;
use profiler_common::threads::Sleeper;

use crate::kernel::task::Task;
use crate::kernel::{futex, sys};
use crate::settings::Setting;
use crate::tables::maps::Map;
use crate::tables::threads::THREADS;
use crate::walk::stack;

#[map]
static EXCHANGE: Array<Exchange> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// By the address of their first page in the thread's process.
#[map]
static COPIES: HashMap<u64, Copied> = HashMap::with_max_entries(MOST_COPIES, 0);

/// 1 if locks are timed. Finding a hint can take many times as long as the walk.
#[unsafe(no_mangle)]
static WANTS_FUTEX_HINTS: Setting<u8> = Setting(0);

/// Variables need no lookup, for which the deepest functions of the walk have no stack to spare. Only one run is under way at a time.
static mut SLEEPER: Sleeper = Sleeper { task: 0, registers: 0, switches: 0 };
static mut LACKS_MEMORY: u64 = 0;

#[inline(always)]
pub fn sleeper() -> &'static mut Sleeper {
    // SAFETY: see above.
    unsafe { &mut *(&raw mut SLEEPER).cast() }
}

#[inline(always)]
fn lack() -> &'static mut u64 {
    // SAFETY: see above.
    unsafe { &mut *(&raw mut LACKS_MEMORY).cast() }
}

/// Whether this run has met memory that has no copy yet. All that it finds from then on is void.
#[inline(always)]
pub fn lacks_memory() -> bool {
    sys::load(lack()) != 0
}

/// The address of the copy of the `len` bytes at `address`, if at least the first `least` of them could be read; or else 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_copy(address: u64, len: u64, least: u64) -> u64 {
    let (page, offset) = (address & !(PAGE - 1), address % PAGE);
    if lacks_memory() || page == 0 {
        return 0;
    }
    if let Some(copy) = COPIES.at(page).filter(|copy| offset + len <= copy.len) {
        return if offset + least <= copy.readable { copy.address + offset } else { 0 };
    }
    if let Some(exchange) = EXCHANGE.at(0) {
        (exchange.wanted, exchange.wanted_len) = (page, offset + len);
    }
    sys::store(lack(), 1);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_still_asleep() -> u64 {
    let task = Task::current();
    (!task.is_on_cpu() && task.switches() == sys::load(&sleeper().switches)).into()
}

/// aya's `#[raw_tracepoint]` would return 0 whatever this does.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub fn walk_sleeper(_: *mut c_void) -> i32 {
    let Some(exchange) = EXCHANGE.at(0) else { return outcome::FAILED as i32 };
    sys::assign(sleeper(), &exchange.sleeper);
    sys::store(lack(), 0);
    if is_still_asleep() == 0 {
        return outcome::FAILED as i32;
    }
    finish_walk(stack::of_sleeper()) as i32
}

/// Keeps the stack `user` with its thread, if all went well. Gives the program's outcome.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn finish_walk(user: u64) -> u64 {
    let (Some(exchange), Some(thread)) = (EXCHANGE.at(0), THREADS.at(sleeper().task)) else {
        return outcome::FAILED.into();
    };
    let mut java = JavaThread { address: thread.lock.java.address, searched_ns: 0 };
    let wants_hint =
        WANTS_FUTEX_HINTS.get() != 0 && !lacks_memory() && futex::is_in_futex(Task::current().user_registers());
    let hint = if wants_hint { futex::hint(&mut java) } else { hint::NONE };
    if lacks_memory() {
        return outcome::LACKS_MEMORY.into();
    }
    if user == stack::UNSENT || is_still_asleep() == 0 || thread.sleep.switches != sleeper().switches {
        return outcome::FAILED.into();
    }
    (exchange.stack, thread.sleep.futex_hint, thread.sleep.walks) = (user, hint, thread.sleep.walks + 1);
    sys::store(&mut thread.sleep.stack.user, user);
    sys::store(&mut thread.sleep.stack.kind, kind::STACK.into());
    outcome::WALKED.into()
}
