//! Confining the worker: no capabilities, limited memory, and no system call that takes a path or reaches outside.
//!
//! None of this needs a privilege or a security module.

use std::ffi::{CStr, c_int, c_long};
use std::io;

use anyhow::Context;
use libc::sock_filter;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};

/// On the heap. Mapped files do not count: the kernel can drop their pages.
pub const MEMORY_LIMIT: u64 = 512 << 20;

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
const F_SETSIG: c_int = 10;

const ALLOWED: &[c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_fstat,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_madvise,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_ppoll,
    libc::SYS_pread64,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_sendmsg,
];

/// Confines this process for good. It must have one thread.
pub fn enter(name: &CStr) -> anyhow::Result<()> {
    // Both are courtesies: a name in `ps` other than "exe", and being the first to go when memory runs out.
    let _ = rustix::thread::set_name(name);
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // Its parent could ask for this only at the price of a `fork`, after which each page that it writes to takes a fault.
    std::env::set_current_dir("/").context("chdir")?;
    for (resource, limit) in [(Resource::Data, MEMORY_LIMIT), (Resource::Core, 0)] {
        let limit = Some(rustix::process::getrlimit(resource).maximum.map_or(limit, |given| given.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit }).context("setrlimit")?;
    }
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none }).context("capset")?;
    // A core pattern that is a pipe ignores the limit above.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).context("prctl")?;
    die_with_parent().context("fcntl")?;
    handle_signals().context("sigaction")?;
    set_no_new_privs(true).context("prctl")?;
    install(&filter()).context("seccomp")
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Has the kernel send SIGKILL when the pipe on standard input closes. `PR_SET_PDEATHSIG` would fire as soon as the
/// parent's *thread* ends.
fn die_with_parent() -> io::Result<()> {
    let owner = std::process::id() as c_int;
    [(libc::F_SETOWN, owner), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)].into_iter().try_for_each(
        // SAFETY: these commands take an integer and touch no memory.
        |(command, value)| check(unsafe { libc::fcntl(libc::STDIN_FILENO, command, value) }),
    )
}

fn handle_signals() -> io::Result<()> {
    // Faults must kill at once, for the runtime's handlers make calls that the filter refuses. A service manager
    // sends SIGTERM to the whole unit, just when the parent needs its last names.
    let handlers = [
        (libc::SIGSEGV, libc::SIG_DFL),
        (libc::SIGBUS, libc::SIG_DFL),
        (libc::SIGTERM, libc::SIG_IGN),
        (libc::SIGINT, libc::SIG_IGN),
    ];
    handlers.into_iter().try_for_each(|(signal, handler)| {
        // SAFETY: all zeroes is a valid sigaction, and no handler is a function.
        check(unsafe {
            let action = libc::sigaction { sa_sigaction: handler, ..std::mem::zeroed() };
            libc::sigaction(signal, &action, std::ptr::null_mut())
        })
    })
}

fn filter() -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0, 0);
    let equal = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    let give = |verdict: u32| step(libc::BPF_RET | libc::BPF_K, verdict, 0, 0);

    let mut program = vec![
        load(std::mem::offset_of!(libc::seccomp_data, arch)),
        step(equal, AUDIT_ARCH, 1, 0),
        give(libc::SECCOMP_RET_KILL_PROCESS),
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
    ];
    for &call in ALLOWED {
        program.extend([step(equal, call as u32, 0, 1), give(libc::SECCOMP_RET_ALLOW)]);
    }
    // To everything else the world is empty.
    program.push(give(libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32));
    program
}

fn install(program: &[sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads `len` instructions, and copies them.
    check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::c_ulong::from(libc::SECCOMP_MODE_FILTER), &program) })
}
