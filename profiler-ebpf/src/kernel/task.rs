//! Who a task is: its process, its cgroup, and whether it belongs to the target.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::generated as helper;
use profiler_common::config::filter;
use profiler_common::records::{self, CgroupName, Header, Record};
use profiler_common::tables::{self, CGROUP_SHIFT, RowKey, TaskName};

use super::sys::{self, Loop, Typed, peek};
use crate::settings::{config, offset};
use crate::tables::maps::{self, KNOWN_CGROUPS, Map, PROCESSES, RING, SCOPES};
use crate::tables::ring;

/// A `struct upid`: a process's number in one PID namespace. The number has 32 bits, and padding above them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Upid {
    number: u64,
    pub namespace: u64,
}

impl Upid {
    /// The one at this depth of namespaces, in the `struct pid` at the address `pid`.
    #[inline(always)]
    pub fn of(pid: u64, level: u32) -> Self {
        peek(pid, offset!(pid_numbers) + level * size_of::<Self>() as u32)
    }
}

/// A `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub Typed);

/// A task's cgroup and scopes in one word, as [`KNOWN_CGROUPS`] holds them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place(pub u64);

impl Place {
    /// Outside every scope, in a cgroup that was not looked up. Also the idle task's place.
    pub const NOWHERE: Self = Self(0);

    #[inline(always)]
    pub fn cgroup(self) -> u64 {
        self.0 >> CGROUP_SHIFT
    }

    #[inline(always)]
    pub fn scopes(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub fn in_target(self) -> bool {
        self.scopes() != 0
    }
}

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        #[cfg(feature = "remote")]
        return Self(Typed(sys::load(&crate::remote::sleeper().task) as _));
        #[cfg(not(feature = "remote"))]
        // SAFETY: no arguments.
        Self(Typed(unsafe { helper::bpf_get_current_task_btf() }.cast()))
    }

    /// The registers with which it entered the kernel.
    #[inline(always)]
    pub fn user_registers(self) -> Typed {
        #[cfg(feature = "remote")]
        return Typed(sys::load(&crate::remote::sleeper().registers) as _);
        #[cfg(not(feature = "remote"))]
        // SAFETY: the verifier checks that this is a task.
        Typed(unsafe { helper::bpf_task_pt_regs(self.0.0.cast_mut().cast()) } as _)
    }

    /// Whether it never runs user code: a kernel thread or an io_uring worker.
    #[inline(always)]
    pub fn is_kernel_thread(self) -> bool {
        const PF_IO_WORKER: u32 = 0x10;
        const PF_KTHREAD: u32 = 0x20_0000;
        self.0.get::<u32>(offset!(task_flags)) & (PF_KTHREAD | PF_IO_WORKER) != 0
    }

    /// Whether it has begun to exit.
    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        const PF_EXITING: u32 = 4;
        self.0.get::<u32>(offset!(task_flags)) & PF_EXITING != 0
    }

    /// Whether it runs or could. One that is preempted on its way to sleep does not seem to.
    #[inline(always)]
    pub fn is_runnable(self) -> bool {
        self.0.get::<u32>(offset!(task_state)) == 0
    }

    /// A kernel for one CPU does not say, but there no other task can be.
    #[inline(always)]
    pub fn is_on_cpu(self) -> bool {
        offset!(task_on_cpu) != 0 && self.0.get::<u8>(offset!(task_on_cpu)) != 0
    }

    /// The CPU that it runs on, or last ran on.
    #[inline(always)]
    pub fn cpu(self) -> u32 {
        self.0.get(offset!(task_cpu))
    }

    /// Its `mm_struct`, which may be null.
    #[inline(always)]
    pub fn memory(self) -> Typed {
        self.0.follow(offset!(task_mm))
    }

    /// The address that its thread-local data is found from.
    #[inline(always)]
    pub fn thread_pointer(self) -> u64 {
        self.0.get(offset!(task_thread_pointer))
    }

    /// Its thread id in the initial namespace.
    #[inline(always)]
    pub fn tid(self) -> u32 {
        self.0.get(offset!(task_tid))
    }

    /// Whether it is the first thread of its process.
    #[inline(always)]
    pub fn is_leader(self) -> bool {
        self.tid() == self.0.get::<u32>(offset!(task_tgid))
    }

    /// Its process's id in the profiler's namespace, or 0 if it has none there.
    #[inline(always)]
    pub fn pid(self) -> u32 {
        if config!(pid_namespace) == 0 {
            self.0.get(offset!(task_tgid))
        } else {
            nested_pid(sys::untyped(self.0.address()), 1) as u32
        }
    }

    /// The same for the thread's own id.
    #[inline(always)]
    pub fn visible_tid(self) -> u32 {
        if config!(pid_namespace) == 0 { self.tid() } else { nested_pid(sys::untyped(self.0.address()), 0) as u32 }
    }

    /// How often it has left a CPU.
    #[inline(always)]
    pub fn switches(self) -> u64 {
        self.0.get::<u64>(offset!(task_sleeps)) + self.0.get::<u64>(offset!(task_preemptions))
    }

    #[inline(always)]
    pub fn cgroup(self) -> Typed {
        let set = self.0.follow(offset!(task_cgroups));
        if config!(cgroup_v1) == 0 {
            set.follow(offset!(set_v2))
        } else {
            set.follow(offset!(set_v1)).follow(offset!(css_cgroup))
        }
    }

    #[inline(always)]
    pub fn place(self) -> Place {
        Place(place(self))
    }

    /// Fills in the process, its name and the thread's.
    #[inline(always)]
    pub fn describe(self, key: &mut RowKey) {
        key.pid = self.pid();
        let name = |task: Typed| TaskName([task.get(offset!(task_comm)), task.get(offset!(task_comm) + 8)]);
        (key.comm, key.process) = (name(self.0), name(self.0.follow(offset!(task_leader))));
    }
}

/// The id of the task at this address or of its leader, for a profiler that is not in the initial PID namespace.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn nested_pid(task: u64, of_leader: u64) -> u64 {
    let Some(control) = maps::control() else { return 0 };
    let pid: u64 = peek(if of_leader == 0 { task } else { peek(task, offset!(task_leader)) }, offset!(task_pid));
    let level = sys::load(&control.pid_level) as u32;
    if peek::<u32>(pid, offset!(pid_level)) < level {
        return 0;
    }
    let Upid { number, namespace } = Upid::of(pid, level);
    if namespace == sys::load(&control.pid_namespace) { number as u32 as u64 } else { 0 }
}

/// Whether the process `pid` is in the target's set of processes.
#[inline(always)]
pub fn is_followed(pid: u32) -> bool {
    PROCESSES.at(pid / 64).is_some_and(|word| sys::load(word) >> (pid % 64) & 1 != 0)
}

#[inline(always)]
fn place(task: Task) -> u64 {
    if config!(count_idle) == 0 && task.tid() == 0 {
        return Place::NOWHERE.0;
    }
    let mut scopes = 0;
    if config!(filter) == filter::PROCESSES {
        scopes = u64::from(is_followed(task.pid()));
        if scopes == 0 && config!(places_outsiders) == 0 {
            return Place::NOWHERE.0;
        }
    }
    let cgroup = task.cgroup();
    place_of_cgroup(cgroup.follow(offset!(cgroup_node)).get(offset!(node_id)), cgroup.address()).0 | scopes
}

/// The place of the cgroup at `address`, whose id is `id`. Userspace learns its path when it is first met.
#[inline(always)]
pub fn place_of_cgroup(id: u64, address: u64) -> Place {
    let first =
        KNOWN_CGROUPS.at(tables::bucket_of(id, tables::CGROUP_BUCKETS)).map_or(0, |bucket| sys::load(&bucket[0]));
    Place(if first >> CGROUP_SHIFT == id { first } else { meet_cgroup(id, sys::untyped(address)) })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn meet_cgroup(id: u64, address: u64) -> u64 {
    let Some(bucket) = KNOWN_CGROUPS.at(tables::bucket_of(id, tables::CGROUP_BUCKETS)) else { return 0 };
    if let Some(word) = bucket.iter().map(sys::load).find(|word| word >> CGROUP_SHIFT == id) {
        return word;
    }
    let scopes = config!(whole_host).into();
    let mut walk = CgroupWalk { id, at: address, scopes, unsent: 0 };
    walk.repeat(records::CGROUP_DEPTH);
    let word = id << CGROUP_SHIFT | walk.scopes & 0xffff;
    if walk.unsent == 0 {
        ring::remember(bucket, word);
    }
    word
}

/// A walk from a cgroup to the root, which gathers scopes and sends each name.
struct CgroupWalk {
    id: u64,
    at: u64,
    scopes: u64,
    unsent: u64,
}

impl Loop for CgroupWalk {
    #[inline(always)]
    fn round(&mut self, steps: u32) -> bool {
        let node: u64 = peek(self.at, offset!(cgroup_node));
        let id: u64 = peek(node, offset!(node_id));
        if let Some(scopes) = SCOPES.at(id) {
            self.scopes |= *scopes;
        }
        let ring = (&raw const RING).cast_mut().cast();
        // SAFETY: the reservation has the record's size, and is submitted before the round ends.
        unsafe {
            let reserved = helper::bpf_ringbuf_reserve(ring, size_of::<Record<CgroupName>>() as u64, 0);
            match reserved.cast::<Record<CgroupName>>().as_mut() {
                Some(record) => {
                    record.header = Header { kind: records::kind::CGROUP, detail: steps, id: self.id };
                    record.body.id = id;
                    sys::copy_string(&mut record.body.name, peek(node, offset!(node_name)));
                    // One wake-up per cgroup, with its last name.
                    let wake = if record.body.name[0] == 0 {
                        aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP
                    } else {
                        BPF_RB_NO_WAKEUP
                    };
                    helper::bpf_ringbuf_submit((&raw mut *record).cast(), wake.into());
                }
                None => self.unsent = 1,
            }
        }
        self.at = peek(peek(self.at, offset!(cgroup_parent)), offset!(css_cgroup));
        self.at != 0
    }
}
