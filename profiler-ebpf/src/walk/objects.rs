//! The ids of the objects that frames are in, and telling userspace about each object once.

use core::mem::offset_of;

use profiler_common::frame::ObjectId;
use profiler_common::hash;
use profiler_common::records::{FileMapping, Header, NAME_BYTES, PATH_BYTES};
use profiler_common::tables::{self, Bucket};

use crate::kernel::sys::{self, Loop, peek};
use crate::kernel::task::Task;
use crate::settings::{config, offset};
use crate::tables::maps::{KNOWN_OBJECTS, Map};
use crate::tables::ring;

/// The id of the `struct file` at this address. It is the same for every mapping of one inode, whatever its path, until
/// the file is written to.
#[inline(always)]
pub fn file_id(file: u64) -> ObjectId {
    let inode: u64 = peek(file, offset!(file_inode));
    let mut state = config!(seed);
    for offset in [offset!(inode_sb), offset!(inode_number), offset!(inode_size), offset!(inode_mtime_s)] {
        state = hash::mix(state, peek(inode, offset));
    }
    for offset in [offset!(inode_generation), offset!(inode_mtime_ns)] {
        state = hash::mix(state, peek::<u32>(inode, offset).into());
    }
    ObjectId(hash::finish(state))
}

/// Whether the `struct file` at this address was made by `memfd_create`, which begins its name so.
#[inline(always)]
pub fn is_memfd(file: u64) -> bool {
    let name = peek(peek::<Path>(file, offset!(file_path)).dentry, offset!(dentry_name));
    peek::<u64>(name, 0) << 16 == u64::from_le_bytes(*b"\0\0memfd:")
}

/// Userspace has no 32-bit vDSO of its own, so it copies that of a process, which may have changed it. Each cgroup has its own id
/// for it, and so can spoil only its own stacks.
#[inline(always)]
pub fn id_of_32_bit_vdso() -> ObjectId {
    let cgroup = Task::current().cgroup().follow(offset!(cgroup_node)).get(offset!(node_id));
    ObjectId(hash::finish(hash::mix(config!(seed) ^ ObjectId::VDSO.0, cgroup)))
}

/// What tells one process, from one exec to the next, from all others.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process {
    tgid: u64,
    start_time: u64,
    exec_id: u64,
}

impl Process {
    #[inline(always)]
    pub fn current() -> Self {
        let leader = Task::current().0.follow(offset!(task_leader));
        let tgid = leader.get::<u32>(offset!(task_tgid)).into();
        Self { tgid, start_time: leader.get(offset!(task_start)), exec_id: leader.get(offset!(task_exec_id)) }
    }

    /// It is also the id of the process's generated code.
    #[inline(always)]
    pub fn id(self) -> ObjectId {
        ObjectId(hash::finish([self.tgid, self.start_time, self.exec_id].into_iter().fold(config!(seed), hash::mix)))
    }
}

#[inline(always)]
fn bucket(id: ObjectId) -> Option<&'static mut Bucket> {
    KNOWN_OBJECTS.at(tables::bucket_of(id.0, tables::OBJECT_BUCKETS))
}

/// Whether userspace has been told about the object, and has not forgotten it.
#[inline(always)]
pub fn is_known(id: ObjectId) -> bool {
    bucket(id).is_some_and(|bucket| ring::holds(bucket, id.0))
}

/// If the object `id` is new to userspace, has `describe` write a record about it, and sends that. `describe` gives the
/// record's start and length. Says whether userspace now knows the object.
#[inline(always)]
pub fn announce(id: ObjectId, is_urgent: bool, describe: impl FnOnce() -> (*const Header, u64)) -> bool {
    bucket(id).is_some_and(|bucket| ring::send_once(bucket, id.0, is_urgent, describe))
}

/// A `struct path`: the addresses of a `struct vfsmount` and of a `struct dentry`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Path {
    mount: u64,
    dentry: u64,
}

/// Room for the record about a mapping, and for the walk up its file's path.
#[repr(C)]
pub struct Announcement {
    /// Where that walk is: a `struct mount`, a `struct dentry`, and the bytes of `names` in use.
    mount: u64,
    dentry: u64,
    written: u64,
    header: Header,
    mapping: FileMapping,
    names: [u8; PATH_BYTES + NAME_BYTES],
}

impl Announcement {
    /// Says which kind of record the next object needs.
    #[inline(always)]
    pub fn set_kind(&mut self, kind: u32) {
        self.header.kind = kind;
    }
}

/// Announces the object that the current process maps from `start` to `end`, so that userspace can open it while it is
/// there. `file` is the address of a `struct file`, or 0 if there is none.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn announce_mapped(room: *mut Announcement, id: u64, file: u64, start: u64, end: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(room) = (unsafe { room.as_mut() }) else { return 0 };
    announce(ObjectId(id), true, || {
        (room.header.detail, room.header.id) = (Task::current().pid(), id);
        room.mapping = FileMapping { start, end };
        let Path { mount, dentry } = peek(file, offset!(file_path));
        (room.mount, room.dentry, room.written) = (mount.wrapping_sub(offset!(mount_inner).into()), dentry, 0);
        if file != 0 {
            PathWalk(room).repeat(128);
        }
        let names = sys::opaque(room.written).min((PATH_BYTES + NAME_BYTES) as u64);
        (&raw const room.header, (offset_of!(Announcement, names) - offset_of!(Announcement, header)) as u64 + names)
    });
    0
}

/// Writes the names from a file up to the current process's root directory.
struct PathWalk<'a>(&'a mut Announcement);

impl Loop for PathWalk<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Announcement { mount, dentry, written, names, .. } = self.0;
        let root: Path = peek(peek(Task::current().0.address(), offset!(task_fs)), offset!(fs_root));
        if root.mount == *mount + u64::from(offset!(mount_inner)) && root.dentry == *dentry {
            return false;
        }
        if *dentry == peek::<u64>(*mount, offset!(mount_root)) {
            let parent = peek(*mount, offset!(mount_parent));
            *dentry = peek(*mount, offset!(mount_point));
            return core::mem::replace(mount, parent) != parent;
        }
        let name = peek(*dentry, offset!(dentry_name));
        let at = sys::opaque(*written) as usize % PATH_BYTES;
        *written += sys::copy_string(&mut names[at..at + NAME_BYTES], name).max(0) as u64;
        let parent = peek(*dentry, offset!(dentry_parent));
        core::mem::replace(dentry, parent) != parent && *written < PATH_BYTES as u64
    }
}
