//! Telling threads that wait for work from those that wait in the middle of it.
//!
//! Both may sleep in the same call, so this goes by the names on the stack. A wait that it knows nothing about is not idle.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::RegexSet;

use super::{Column, Frame, Place, Profile, Stack, Sums, add};
use crate::units::amount;

/// What a frame's name can show, each a bit with its pattern in [`PATTERNS`].
mod sign {
    pub const PARKS: u8 = 1;
    pub const POLLS: u8 = 2;
    pub const CONDITION: u8 = 4;
    pub const MANAGED_PARK: u8 = 8;
    pub const IN_WORK: u8 = 16;
    pub const EXCHANGE: u8 = 32;
    pub const SEMAPHORE: u8 = 64;
    pub const POOL_TASK: u8 = 128;
}

static PATTERNS: LazyLock<RegexSet> = LazyLock::new(|| {
    RegexSet::new([
        // Calls in which a thread waits for new work, and Go's own timer.
        r"(^|_sys_|^__|^do_)(epoll_p?wait2?|accept4?|(rt_)?sig(timedwait|suspend|wait)|pause|wait4|waitid)$|^(ep_poll|inet_csk_accept|runtime\.sysmon)$",
        // These serve a server's main loop as well as one exchange with a peer.
        r"(^|_sys_|^__)(p?poll|p?select6?)$",
        // Condition variables and their kin, in C, Rust and Go. A thread that joins others has left the work to them.
        r"pthread_cond_\w*wait|pthread_\w*join|cnd_\w*wait|Condvar.*::wait|[tT]hread(>?::\w+)*::park|^uv_sem_wait$|^runtime\.notet?sleep",
        // The same in the standard libraries of Java, Python and Ruby, whose locks use one too.
        r"^(jdk\.internal\.misc\.Unsafe\.park|java\.lang\.Object\.wait0?|java\.lang\.ref\.Reference\.waitFor\w+)$|^(Condition\.wait|_worker) \(|Queue#(pop|shift|deq)|ConditionVariable#wait",
        // What is waited for is a lock, a connection, a child or the result of other work.
        r"^(LockAcquire\w*|WaitOnLock|ProcSleep|SyncRepWaitForLSN|ConditionVariable\w*Sleep|take_gil)$|Lock(\$\w+)?\.(lock|tryLock)\w*$|Semaphore\.\w*[aA]cquire|Future\w*\.(get|join|result)\b|[fF]uture.*::(wait|get)\b|Thread[.#]join|\.getConnection$|ConnectionPool#|QueuePool\.|^(spawn|exec|execFile)Sync |^Popen\.|^Kernel#(sleep|system|`)",
        // What a client does on one connection.
        r"(?i)(^|[^a-z])(recv|read|send|write|connect|query|request|exec)|getresult|curl_|SocketImpl\.timed(Read|Finish)",
        // A virtual machine's own threads wait for work on these. An application's may use them as locks.
        r"sem_(timed|clock)?wait|^PosixSemaphore::",
        // A pool has given the thread a task.
        r"^_WorkItem\.run |FutureTask\.run$",
    ])
    .expect("the patterns are valid")
});

/// The columns whose waits are of any kind. Whoever times one call or one lock wants to see it.
const FOLDED: [&str; 2] = [Column::WALL, "offcpu"];
/// How many callers of `poll` may show that it serves one exchange. Further out is the application's own loop.
const NEAR_POLL: usize = 6;

/// Says of each stack of one profile whether its thread was idle.
pub struct Idleness<'a> {
    profile: &'a Profile,
    /// By frame.
    signs: Vec<u8>,
}

impl Idleness<'_> {
    pub fn of(&self, stack: &Stack) -> bool {
        if self.profile.state(stack).is_some_and(|state| state != 2) {
            return false;
        }
        let frames = || stack.frames.iter().rev().map(|&id| (self.profile.frame(id), self.signs[id.0 as usize]));
        let has = |sign| frames().any(|(_, signs)| signs & sign != 0);
        let user = || frames().filter(|(frame, _)| !["kernel", "marker"].contains(&frame.kind()));
        let is_named = |name| frames().any(|(frame, _)| frame.symbols.iter().any(|symbol| &*symbol.name == name));
        // A runtime sleeps on a condition variable for all kinds of reason. Its innermost function tells which.
        let mut managed = user().filter(|(frame, _)| matches!(frame.place, Place::Managed(_)));
        let is_parked = match managed.next() {
            Some((_, signs)) => signs & sign::MANAGED_PARK != 0 && !has(sign::POOL_TASK),
            None => has(sign::CONDITION) || has(sign::SEMAPHORE) && user().any(|(frame, _)| frame.is_runtime),
        };
        let is_listening = has(sign::POLLS) && user().take(NEAR_POLL).all(|(_, signs)| signs & sign::EXCHANGE == 0);
        let is_idle_in_kernel =
            is_named("kthread") && frames().filter(|(frame, _)| frame.place == Place::Kernel).count() <= 7;
        !has(sign::IN_WORK) && (has(sign::PARKS) || is_parked || is_listening || is_idle_in_kernel)
    }
}

impl Profile {
    pub fn idleness(&self) -> Idleness<'_> {
        let signs = |frame: &Frame| {
            frame.symbols.iter().flat_map(|it| PATTERNS.matches(&it.name)).fold(0, |all, bit| all | 1 << bit)
        };
        Idleness { profile: self, signs: self.all_frames().map(signs).collect() }
    }

    /// The profile with the waits of idle threads under one frame, and a note that says so.
    pub fn folding_idle(&self) -> Cow<'_, Self> {
        let folds: Vec<bool> = self.columns.iter().map(|column| FOLDED.contains(&&*column.key)).collect();
        if !folds.contains(&true) || self.is_of_threads() {
            return Cow::Borrowed(self);
        }
        let (idleness, mut shown) = (self.idleness(), self.without_stacks());
        let (idle, mut totals) = (shown.intern(Frame::marker(Frame::IDLE)), vec![0; folds.len()]);
        let mut ids = vec![None; self.frames.len()];
        let mut keep = |shown: &mut Self, stack: &Stack, sums: &Sums| {
            let frames = shown.copy_frames(self, stack.frames.iter(), &mut ids);
            shown.sums_mut(Stack { frames, ..stack.clone() }).merge(sums);
        };
        for (stack, sums) in &self.stacks {
            let part = |folded: bool| {
                sums.values.iter().zip(&folds).map(move |(&value, &folds)| value * u64::from(folds == folded))
            };
            if part(true).all(|value| value == 0) || !idleness.of(stack) {
                keep(&mut shown, stack, sums);
                continue;
            }
            let has_rest = part(false).any(|value| value > 0);
            if has_rest {
                keep(&mut shown, stack, &sums.only(|column| !folds[column], true));
            }
            let folded = sums.only(|column| folds[column], !has_rest);
            totals.iter_mut().zip(&folded.values).for_each(|(total, &value)| add(total, value));
            shown.sums_mut(Stack { frames: [idle].into(), ..stack.clone() }).merge(&folded);
        }
        let Some((total, column)) = totals.into_iter().zip(&self.columns).find(|&(total, _)| total > 0) else {
            return Cow::Borrowed(self);
        };
        let (idle, total, key) = (Frame::IDLE, amount(total, &column.unit), &column.key);
        shown.note(format!("{idle} is {total} of {key} in which threads waited for work; --idle shows their stacks"));
        Cow::Owned(shown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Language, Symbol};

    /// From root to leaf. `k:` marks the kernel's frames, and `m:` a runtime's.
    fn profile_of(stacks: &[&str]) -> Profile {
        let column = Column { key: Column::WALL.into(), unit: "ns".into(), estimate: true, ..Column::default() };
        let mut profile = Profile { columns: vec![column], ..Profile::default() };
        for stack in stacks {
            let frame = |name: &str| match name.split_at_checked(2) {
                Some(("k:", name)) => Frame::new(Place::Kernel, vec![Symbol::named(name)]),
                Some(("m:", name)) => Frame::new(Place::Managed(Language::Java), vec![Symbol::named(name)]),
                _ => Frame::marker(name),
            };
            let frames = stack.split(';').map(|name| profile.intern(frame(name))).collect();
            let stack = Stack { cgroup: "/".into(), pid: 1, tid: 0, comm: "app".into(), frames, weight_page: None };
            profile.sums_mut(stack).add(&Sums::new(1, vec![10]));
        }
        profile
    }

    #[test]
    fn waits_for_work_fold_and_waits_within_work_stay() {
        let idle = [
            "main;aeMain;epoll_wait;k:__x64_sys_epoll_wait;[blocked]",
            "main;[libc+0x10];k:__arm64_sys_accept4;[blocked]",
            "PostmasterMain;ServerLoop;__select;[blocked]",
            "worker;pthread_cond_wait;k:futex_wait;[blocked]",
            "m:java.util.concurrent.locks.LockSupport.park;m:jdk.internal.misc.Unsafe.park;pthread_cond_wait;[blocked]",
            "m:Queue.get (python3.11/queue.py);m:Condition.wait (python3.11/threading.py);sem_wait;[blocked]",
            "k:ret_from_fork;k:kthread;k:worker_thread;[blocked]",
        ];
        let working = [
            "main;aeMain;epoll_wait;[running]",
            "main;aeMain;epoll_wait;[runnable]",
            "LockAcquireExtended;ProcSleep;WaitLatch;epoll_wait;[blocked]",
            "PQgetResult;pqWait;poll;[blocked]",
            "transfer;pthread_mutex_lock;k:futex_wait;[blocked]",
            "m:Bank.transfer;pthread_cond_wait;[blocked]",
            "m:java.util.concurrent.locks.ReentrantLock.lock;m:jdk.internal.misc.Unsafe.park;[blocked]",
            "m:Future.result (futures/_base.py);m:Condition.wait (python3.11/threading.py);[blocked]",
            "fetch;clock_nanosleep;[blocked]",
            "m:execSync (node:child_process);epoll_pwait;[blocked]",
            "m:_WorkItem.run (futures/thread.py);m:borrow (a.py);m:Condition.wait (python3.11/threading.py);[blocked]",
        ];
        let profile = profile_of(&[&idle[..], &working].concat());
        let found: Vec<_> = profile.stacks.keys().map(|stack| profile.idleness().of(stack)).collect();
        assert_eq!(found, [vec![true; idle.len()], vec![false; working.len()]].concat());

        let shown = profile.folding_idle();
        let values: Vec<_> = shown.stacks.values().map(|sums| sums.values[0]).collect();
        assert_eq!(values, [vec![10 * idle.len() as u64], vec![10; working.len()]].concat());
        assert!(shown.notes[0].contains("--idle"));
    }
}
