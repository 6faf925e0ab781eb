//! A wait from its beginning to its row: when its stack is taken, and how much time that stack gets.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::sources::Cost;
use profiler_common::sources::wall::{self, Account, Budget, Clock, plan};
use profiler_common::tables::{RowKey, kind};
use profiler_common::threads::Thread;
use profiler_common::threads::state::{BLOCKED, RUNNABLE, RUNNING};

use super::{charge_state, counted, is_on_chosen_cpu, turn, turn_running};
use crate::kernel::arch;
use crate::kernel::sys::{self, Typed};
use crate::kernel::task::Task;
use crate::settings::Setting;
use crate::sources::scheduler::stays_runnable;
use crate::tables::maps::{self, Map};
use crate::tables::sums;
use crate::tables::threads::{THREADS, found_stack};
use crate::walk::stack;

/// 1 if [`wall_return`] runs when the scheduler returns, and 0 if it runs when a system call does.
#[unsafe(no_mangle)]
static WALL_AFTER_SCHEDULER: Setting<u8> = Setting(0);

#[map]
static WALL_CPUS: PerCpuArray<Cpu> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
struct Cpu {
    budget: Budget,
    due: Due,
}

/// The wait that the task on this CPU has just ended, until that has its user stack.
#[repr(C)]
struct Due {
    /// By state.
    ns: [u64; 3],
    kernel: u64,
    /// The address of the task, and its [`position`] during the wait.
    task: u64,
    position: u64,
}

impl Due {
    #[inline(always)]
    fn is_some(&self) -> bool {
        sys::load(&self.ns[RUNNABLE as usize]) | sys::load(&self.ns[BLOCKED as usize]) != 0
    }
}

/// Stands for where in user code a task is.
#[inline(always)]
fn position(task: Task) -> u64 {
    let registers = task.user_registers();
    registers.get::<u64>(arch::PC) ^ registers.get::<u64>(arch::SP).rotate_left(32)
}

#[btf_tracepoint(function = "sched_switch")]
pub fn wall_switch(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Wall, || {
        let context = context.as_ptr();
        let (from, to) = (Task(Typed(sys::argument(context, 1))), Task(Typed(sys::argument(context, 2))));
        let (cpu, mut now) = (WALL_CPUS.at(0)?, 0);
        if let Some(Thread { wall: account, .. }) = counted(from) {
            now = sys::now();
            account.plan = plan::NONE;
            let state = if stays_runnable(context, from) { RUNNABLE } else { BLOCKED };
            turn_running(account, Clock::new(state, now), now);
            let plan = plan_wait(account, cpu, state, now);
            if plan <= plan::TAKEN_FOR_OTHERS || cpu.due.is_some() {
                account.user = stack::at_entry();
                settle_due(account.user);
            }
            sys::store(&mut account.plan, plan);
        } else if cpu.due.is_some() {
            settle_due(0);
        }
        arrive(to, cpu, now)
    });
    0
}

/// Says how the wait that the current task begins in `state` is to get its user stack.
#[inline(always)]
fn plan_wait(account: &Account, cpu: &mut Cpu, state: u64, now: u64) -> u64 {
    if cpu.budget.admits(now) {
        return plan::TAKEN;
    }
    if WALL_AFTER_SCHEDULER.get() != 0 {
        return plan::AT_RETURN;
    }
    let task = Task::current();
    if task.is_kernel_thread() || arch::is_in_syscall(task.user_registers()) {
        plan::AT_RETURN
    } else if state == BLOCKED {
        plan::TAKEN
    } else if sys::load(&account.preempted_ns) > sys::random() & (4 * cpu.budget.period() - 1) {
        spend(cpu);
        plan::TAKEN_FOR_OTHERS
    } else {
        plan::NONE
    }
}

#[inline(always)]
fn spend(cpu: &mut Cpu) {
    if cpu.budget.spend()
        && let Some(control) = maps::control()
    {
        control.waits_sampled = 1;
    }
}

/// Ends the wait of a task that gets the CPU. `now` is 0 if the clock has not been read.
#[inline(always)]
fn arrive(task: Task, cpu: &mut Cpu, now: u64) -> Option<()> {
    let thread = counted(task)?;
    let now = if now == 0 { sys::now() } else { now };
    let found = found_stack(task, thread).map(|stack| stack.user);
    let account = &mut thread.wall;
    let runnable_ns = turn(account, Clock::new(RUNNING, now), now);
    if let Some(user) = found {
        (account.user, account.plan) = (user, plan::TAKEN);
    }
    end_wait(account, cpu, runnable_ns);
    if cpu.due.is_some() {
        (cpu.due.kernel, cpu.due.position) = (stack::in_kernel(task), position(task));
        cpu.due.task = task.0.address();
        if sys::load(&account.plan) != plan::AT_RETURN {
            charge_arrival(task, account.user);
        }
    }
    None
}

/// It has a frame of its own, so that its key is not on the stack during a walk.
#[inline(never)]
fn charge_arrival(task: Task, user: u64) -> u64 {
    let mut key = sums::key(0, task.place().cgroup());
    task.describe(&mut key);
    charge_due(&mut key, user)
}

/// Decides how much time the stack of a wait gets, and makes that due.
#[inline(always)]
fn end_wait(account: &mut Account, cpu: &mut Cpu, runnable_ns: u64) {
    let mut due = [0, runnable_ns, sys::swap(&mut account.blocked_ns, 0)];
    match account.plan {
        _ if !is_on_chosen_cpu() => return,
        plan::TAKEN => {}
        plan::TAKEN_FOR_OTHERS => due[RUNNABLE as usize] += sys::swap(&mut account.preempted_ns, 0),
        plan::AT_RETURN => {
            let period = cpu.budget.period();
            for state in [RUNNABLE as usize, BLOCKED as usize] {
                let (ns, owed) = (due[state], &mut account.owed_ns[state]);
                due[state] = match ns {
                    _ if ns >= period / 2 => ns,
                    _ => match wall::pass(&mut account.until_sample_ns[state], ns, period, sys::random) {
                        Some(after) => sys::swap(owed, after) + ns - after,
                        None => {
                            sys::add(owed, ns);
                            0
                        }
                    },
                };
            }
            if due[RUNNABLE as usize] | due[BLOCKED as usize] != 0 {
                spend(cpu);
            }
        }
        _ => {
            sys::add(&mut account.preempted_ns, runnable_ns);
            sys::add(&mut account.unseen_ns[BLOCKED as usize], due[BLOCKED as usize]);
            return;
        }
    }
    (cpu.due.ns[RUNNABLE as usize], cpu.due.ns[BLOCKED as usize]) = (due[RUNNABLE as usize], due[BLOCKED as usize]);
}

/// Charges what is due to the current task, whose user stack is `user`, unless that has changed since the wait.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn settle_due(user: u64) -> u64 {
    let Some(Cpu { due, .. }) = WALL_CPUS.at(0).filter(|cpu| cpu.due.is_some()) else { return 0 };
    let task = Task::current();
    // The task has left the CPU unseen, as in a pause.
    if due.task != task.0.address() {
        (due.ns[RUNNABLE as usize], due.ns[BLOCKED as usize]) = (0, 0);
        return 0;
    }
    let mut key = sums::key(0, task.place().cgroup());
    task.describe(&mut key);
    // As after `execve`.
    if due.position != position(task) && !task.is_kernel_thread() {
        key.kind = kind::PENDING;
    }
    charge_due(&mut key, user)
}

/// Adds what is due to the rows of `key`, with the stack `user` unless `key` is for unsampled time.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn charge_due(key: *mut RowKey, user: u64) -> u64 {
    // SAFETY: it is a key or null.
    let (Some(key), Some(Cpu { due, .. })) = (unsafe { key.as_mut() }, WALL_CPUS.at(0)) else { return 0 };
    if key.kind != kind::PENDING {
        (key.user, key.kernel) = (user, due.kernel);
        stack::set_kind(key);
    }
    for state in [RUNNABLE, BLOCKED] {
        // The program that takes the stack can be preempted, and the one at that switch then takes what is left.
        charge_state(key, state, sys::swap(&mut due.ns[state as usize], 0));
    }
    0
}

#[btf_tracepoint(function = "sys_exit")]
pub fn wall_return(context: BtfTracePointContext) -> i32 {
    // This runs for every task of the host, so it leaves as early as it can.
    if WALL_CPUS.at(0).is_none_or(|cpu| !cpu.due.is_some()) {
        return 0;
    }
    maps::run(context.as_ptr(), Cost::Wall, || {
        settle_due(stack::at_entry());
        None
    });
    0
}

#[btf_tracepoint(function = "sched_wakeup")]
pub fn wall_wakeup(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Wall, || {
        let account = &mut THREADS.at(sys::argument(context.as_ptr(), 0)).filter(|thread| thread.is_paused == 0)?.wall;
        if Clock(sys::load(&account.clock)).state() == BLOCKED && maps::is_running() {
            let now = sys::now();
            turn(account, Clock::new(RUNNABLE, now), now);
        }
        None
    });
    0
}
