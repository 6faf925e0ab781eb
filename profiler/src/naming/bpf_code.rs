//! Where the kernel has put the code of BPF programs.
//!
//! The `bpf` system call tells which program each function belongs to, though only with CAP_SYS_ADMIN.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use aya_obj::generated::{bpf_cmd, bpf_prog_info};

/// The kernel's limit on the functions of one program.
const MOST_FUNCTIONS: usize = 256;

/// The addresses of each function of each program, with the program's name as kallsyms spells it.
pub fn loaded() -> Vec<(Range<u64>, Arc<str>)> {
    let next = |id: &u32| {
        let mut attributes = [*id, 0, 0];
        // SAFETY: the command takes start_id, next_id and flags, with no pointers.
        unsafe { bpf(bpf_cmd::BPF_PROG_GET_NEXT_ID, &mut attributes) }.map(|_| attributes[1])
    };
    std::iter::successors(next(&0), next).filter_map(functions).flatten().collect()
}

fn functions(id: u32) -> Option<Vec<(Range<u64>, Arc<str>)>> {
    // SAFETY: the command takes an id, and returns a new descriptor that nothing else owns.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut [id, 0, 0])?) };
    let (mut starts, mut lengths) = ([0u64; MOST_FUNCTIONS], [0u32; MOST_FUNCTIONS]);
    // SAFETY: the structure is all integers.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    (info.nr_jited_ksyms, info.jited_ksyms) = (MOST_FUNCTIONS as u32, starts.as_mut_ptr() as u64);
    (info.nr_jited_func_lens, info.jited_func_lens) = (MOST_FUNCTIONS as u32, lengths.as_mut_ptr() as u64);
    #[repr(C)]
    struct Query(i32, u32, *mut bpf_prog_info);
    let mut query = Query(program.as_raw_fd(), size_of::<bpf_prog_info>() as u32, &mut info);
    // SAFETY: the query points at `info`, which points at two arrays of the stated length; all outlive the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut query) }?;

    let name: String =
        info.name.iter().take_while(|byte| **byte != 0).map(|byte| char::from(byte.to_ne_bytes()[0])).collect();
    let name: Arc<str> = format!("bpf_prog_{:016x}_{name}", u64::from_be_bytes(info.tag)).trim_end_matches('_').into();
    let known = starts.into_iter().zip(lengths).filter(|(start, _)| *start != 0);
    Some(known.map(|(start, length)| (start..start.saturating_add(length.into()), name.clone())).collect())
}

/// # Safety
/// `attributes` must be what `command` expects, with every pointer in it valid.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &mut T) -> Option<i32> {
    // SAFETY: by this function's contract.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, std::ptr::from_mut(attributes), size_of::<T>()) };
    (result >= 0).then_some(result as i32)
}
