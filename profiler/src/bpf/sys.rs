//! The commands of `bpf(2)`.

use std::ffi::{CStr, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_map_type, bpf_prog_info, bpf_prog_type};

use super::shared::Plain;

/// Runs `command` on zeroed attributes that `fill` has set.
///
/// # Safety
/// Every address in the attributes must be valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<(i32, bpf_attr)> {
    // SAFETY: the attributes are plain integers.
    let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attr);
    // SAFETY: the caller answers for the attributes.
    Ok((unsafe { call(command, &mut attr) }?, attr))
}

/// # Safety
/// As for [`bpf`].
unsafe fn call(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the size is that of `attr`, and the caller answers for its content.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attr, size_of::<bpf_attr>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// Runs a command that takes no address and makes a descriptor.
fn open(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: callers set no address, and the new descriptor has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, fill)?.0)) }
}

/// As much of `name` as the kernel keeps, for tools such as bpftool to show.
fn short_name(name: &str) -> [c_char; 16] {
    let mut short = [0; 16];
    short[..15].iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as c_char);
    short
}

/// Makes a map. A map of maps takes an `example` of those.
pub fn create_map(name: &str, map: &aya_obj::Map, example: Option<BorrowedFd>) -> io::Result<OwnedFd> {
    open(bpf_cmd::BPF_MAP_CREATE, |attr| {
        // SAFETY: the attributes are plain integers.
        let attr = unsafe { &mut attr.__bindgen_anon_1 };
        (attr.map_type, attr.map_flags, attr.map_name) = (map.map_type(), map.map_flags(), short_name(name));
        // A perf event array is declared with no size, and gets one only when it is used.
        (attr.key_size, attr.value_size, attr.max_entries) =
            (map.key_size(), map.value_size(), map.max_entries().max(1));
        attr.inner_map_fd = example.map_or(0, |fd| fd.as_raw_fd() as u32);
    })
}

/// Makes an array with 32-bit keys.
pub fn create_array(kind: bpf_map_type, value_size: u32, len: u32, flags: u32) -> io::Result<OwnedFd> {
    create_map("", &aya_obj::Map::new_from_params(kind as u32, 4, value_size, len, flags), None)
}

/// Forbids userspace to change a map from now on.
pub fn freeze(map: BorrowedFd) -> io::Result<()> {
    // SAFETY: no address is set.
    unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, |attr| attr.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32) }.map(drop)
}

/// Gives the kernel the types of an object, which it needs to verify global functions.
pub fn load_btf(types: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the kernel only reads the types, and the new descriptor has no other owner.
    unsafe {
        let (fd, _) = bpf(bpf_cmd::BPF_BTF_LOAD, |attr| {
            (attr.__bindgen_anon_7.btf, attr.__bindgen_anon_7.btf_size) = (types.as_ptr() as u64, types.len() as u32);
        })?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// What the kernel needs to load a program.
pub struct ProgramLoad<'a> {
    pub name: &'a str,
    pub kind: bpf_prog_type,
    /// With all that it calls.
    pub function: &'a aya_obj::Function,
    pub license: &'a CStr,
    pub btf: BorrowedFd<'a>,
    /// For a program on a BTF tracepoint or an iterator: which of the two, and its id in the kernel's BTF.
    pub hook: Option<(bpf_attach_type, u32)>,
}

/// Has the verifier check a program. It explains itself in `log`, unless that is empty.
pub fn load_program(request: &ProgramLoad, log: &mut [u8]) -> io::Result<OwnedFd> {
    let function = request.function;
    let (functions, lines) = (function.func_info.func_info_bytes(), function.line_info.line_info_bytes());
    let mut fill = |attr: &mut bpf_attr| {
        // SAFETY: the attributes are plain integers.
        let attr = unsafe { &mut attr.__bindgen_anon_3 };
        (attr.prog_type, attr.prog_name) = (request.kind as u32, short_name(request.name));
        (attr.insns, attr.insn_cnt) = (function.instructions.as_ptr() as u64, function.instructions.len() as u32);
        (attr.license, attr.prog_btf_fd) = (request.license.as_ptr() as u64, request.btf.as_raw_fd() as u32);
        (attr.func_info, attr.func_info_cnt) = (functions.as_ptr() as u64, function.func_info.len() as u32);
        attr.func_info_rec_size = function.func_info_rec_size as u32;
        if let Some((kind, id)) = request.hook {
            (attr.attach_btf_id, attr.expected_attach_type) = (id, kind as u32);
        }
        if !log.is_empty() {
            (attr.log_buf, attr.log_size, attr.log_level) = (log.as_mut_ptr() as u64, log.len() as u32, 1);
            (attr.line_info, attr.line_info_cnt) = (lines.as_ptr() as u64, function.line_info.len() as u32);
            attr.line_info_rec_size = function.line_info_rec_size as u32;
        }
    };
    loop {
        // SAFETY: each address is that of a buffer of the size beside it, and the new descriptor has no other owner.
        match unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut fill).map(|(fd, _)| OwnedFd::from_raw_fd(fd)) } {
            // The verifier gives way to any signal.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

/// Has `program` run at the raw tracepoint `name`, or else at the BTF tracepoint that it was loaded for, until the result is closed.
pub fn attach(program: BorrowedFd, name: Option<&str>) -> io::Result<OwnedFd> {
    let name = name.map(std::ffi::CString::new).transpose()?;
    open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |attr| {
        attr.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
        attr.raw_tracepoint.name = name.as_ref().map_or(0, |name| name.as_ptr() as u64);
    })
}

/// A file whose content is what the iterator `program` writes. The kernel runs that as the file is read.
pub fn iterate(program: BorrowedFd) -> io::Result<OwnedFd> {
    let link = open(bpf_cmd::BPF_LINK_CREATE, |attr| {
        attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attr.link_create.attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
    })?;
    open(bpf_cmd::BPF_ITER_CREATE, |attr| attr.iter_create.link_fd = link.as_raw_fd() as u32)
}

/// Stores a descriptor in an array of perf events, of programs or of maps, or clears the slot.
///
/// For an array of maps, this returns only once every program that was running has ended.
pub fn set_descriptor(array: BorrowedFd, index: u32, fd: Option<BorrowedFd>) -> io::Result<()> {
    // SAFETY: such arrays have 32-bit keys and values.
    unsafe {
        match fd {
            Some(fd) => update(array, &index.to_ne_bytes(), &fd.as_raw_fd().to_ne_bytes()),
            None => delete(array, &index.to_ne_bytes()),
        }
    }
}

/// Calls `each` with every entry of a hash map. Unlike a walk from key to key, this never starts over.
///
/// # Safety
/// `K` and `V` must have the sizes of the map's keys and values.
pub unsafe fn for_each_entry<K: Plain, V: Plain>(map: BorrowedFd, mut each: impl FnMut(K, V)) -> io::Result<()> {
    const BATCH: usize = 1024;
    let (mut keys, mut values, mut bucket) = (vec![K::new_zeroed(); BATCH], vec![V::new_zeroed(); BATCH], 0u32);
    loop {
        // SAFETY: the attributes are plain integers.
        let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
        (attr.batch.in_batch, attr.batch.out_batch) = (&raw mut bucket as u64, &raw mut bucket as u64);
        (attr.batch.keys, attr.batch.values) = (keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64);
        (attr.batch.map_fd, attr.batch.count) = (map.as_raw_fd() as u32, BATCH as u32);
        // SAFETY: there is room for a batch, and the kernel writes back how much of it it filled.
        let (result, count) = unsafe { (call(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attr), attr.batch.count) };
        // The last batch comes with this error.
        let is_last = result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        if !is_last {
            result?;
        }
        keys.iter().zip(&values).take(count as usize).for_each(|(&key, &value)| each(key, value));
        if is_last {
            return Ok(());
        }
    }
}

/// Adds or replaces an entry.
///
/// # Safety
/// `key` and `value` must have the sizes of the map's.
pub unsafe fn update(map: BorrowedFd, key: &[u8], value: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel only reads them.
    let result = unsafe {
        bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, |attr| {
            (attr.__bindgen_anon_2.map_fd, attr.__bindgen_anon_2.key) = (map.as_raw_fd() as u32, key.as_ptr() as u64);
            attr.__bindgen_anon_2.__bindgen_anon_1.value = value.as_ptr() as u64;
        })
    };
    result.map(drop)
}

/// Removes an entry.
///
/// # Safety
/// `key` must have the size of the map's keys.
pub unsafe fn delete(map: BorrowedFd, key: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel only reads the key.
    let result = unsafe {
        bpf(bpf_cmd::BPF_MAP_DELETE_ELEM, |attr| {
            (attr.__bindgen_anon_2.map_fd, attr.__bindgen_anon_2.key) = (map.as_raw_fd() as u32, key.as_ptr() as u64);
        })
    };
    result.map(drop)
}

/// Has `program` run on the overflows of `event`, or on the hits of its tracepoint, until the result is closed.
pub fn link(program: BorrowedFd, event: BorrowedFd, cookie: u64) -> io::Result<OwnedFd> {
    open(bpf_cmd::BPF_LINK_CREATE, |attr| {
        attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attr.link_create.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
        attr.link_create.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
        attr.link_create.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
    })
}

/// Runs a raw tracepoint program once with one argument, in this thread or by interrupt on `cpu`, and gives its result.
pub fn run(program: BorrowedFd, argument: u64, cpu: Option<u32>) -> io::Result<u32> {
    // SAFETY: the kernel reads the argument, and fills in the result among the same attributes.
    unsafe {
        let (_, attr) = bpf(bpf_cmd::BPF_PROG_TEST_RUN, |attr| {
            attr.test.prog_fd = program.as_raw_fd() as u32;
            attr.test.ctx_in = &raw const argument as u64;
            attr.test.ctx_size_in = 8;
            attr.test.flags = cpu.is_some().into();
            attr.test.cpu = cpu.unwrap_or(0);
        })?;
        Ok(attr.test.retval)
    }
}

/// What the kernel says of a program, such as the number by which it lists it.
pub fn program_info(program: BorrowedFd) -> io::Result<bpf_prog_info> {
    // SAFETY: the description is plain integers, and the kernel writes no more than its length.
    unsafe {
        let mut info: bpf_prog_info = std::mem::zeroed();
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = program.as_raw_fd() as u32;
            (attr.info.info, attr.info.info_len) = (&raw mut info as u64, size_of::<bpf_prog_info>() as u32);
        })?;
        Ok(info)
    }
}
