//! Decoding what the programs send through the ring.

use std::ffi::{CStr, OsStr};
use std::iter::once;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::records::{CgroupName, CodeRange, FileMapping, Header, kind, unfinished};
use profiler_common::runtimes::FrameKind;
use profiler_common::sources::memory::{Sample, Usage, event};
use zerocopy::FromBytes;

use super::Plain;

/// The path of the code that the kernel maps into every process.
pub const VDSO: &str = "[vdso]";

/// One record. See `profiler_common::records` for the layouts.
#[derive(Debug, PartialEq)]
pub enum Record {
    UserStack {
        id: u64,
        frames: Box<[Frame]>,
        flags: u32,
    },
    KernelStack {
        id: u64,
        addresses: Box<[u64]>,
        flags: u32,
    },
    File {
        id: ObjectId,
        pid: u32,
        addresses: std::ops::Range<u64>,
        path: PathBuf,
    },
    Generated {
        id: ObjectId,
        pid: u32,
    },
    Object {
        id: ObjectId,
        kind: FrameKind,
        pid: u32,
        description: Box<[u8]>,
    },
    /// One of the parts that are needed to finish the walk of the stack `id`.
    Unfinished {
        id: u64,
        part: SnapshotPart,
    },
    LayoutWanted {
        pid: u32,
        file: ObjectId,
        bias: u64,
    },
    PageWanted {
        pid: u32,
        address: u64,
    },
    /// The name of the ancestor `steps` above the cgroup `id`.
    CgroupName {
        id: u64,
        steps: u32,
        ancestor: u64,
        name: String,
    },
    DrainSoon,
    /// A value of `profiler_common::records::change`.
    Process {
        pid: u32,
        change: u64,
    },
    Memory(MemoryEvent),
}

/// See `profiler_common::sources::memory::event`. The first number is the id of a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemoryEvent {
    Sampled(u64, Sample),
    Freed(u64),
    Void(u64),
    LostRace(u64),
    Moved(u64, u64),
    Ended(Usage),
    Killed(Usage),
}

/// See `profiler_common::records::unfinished`.
#[derive(Debug, PartialEq)]
pub enum SnapshotPart {
    Registers { origin: u64, slot: u64, words: Box<[u64]> },
    Mappings { is_first: bool, ranges: Box<[CodeRange]> },
    Stack { address: u64, words: Box<[u64]> },
}

impl Record {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (Header { kind, detail, id }, body) = Header::read_from_prefix(bytes).ok()?;
        Some(match kind {
            kind::USER_STACK => Self::UserStack { id, frames: slice(body)?.into(), flags: detail },
            kind::KERNEL_STACK => Self::KernelStack { id, addresses: slice(body)?.into(), flags: detail },
            kind::FILE | kind::VDSO => {
                let (FileMapping { start, end }, names) = FileMapping::read_from_prefix(body).ok()?;
                let names = names.split(|&byte| byte == 0).rev().map(OsStr::from_bytes);
                Self::File {
                    id: ObjectId(id),
                    pid: detail,
                    addresses: start..end,
                    path: if kind == kind::VDSO { VDSO.into() } else { once(OsStr::new("/")).chain(names).collect() },
                }
            }
            kind::GENERATED => Self::Generated { id: ObjectId(id), pid: detail },
            kind::OBJECT => Self::Object {
                id: ObjectId(id),
                kind: FrameKind((detail >> 24) as u8),
                pid: detail & 0xff_ffff,
                description: body.into(),
            },
            kind::UNFINISHED => {
                let ([start, _len, top], rest) = <[u64; 3]>::read_from_prefix(body).ok()?;
                let part = match detail {
                    unfinished::REGISTERS => {
                        SnapshotPart::Registers { origin: start, slot: top, words: slice(rest)?.into() }
                    }
                    unfinished::MAPPINGS => {
                        SnapshotPart::Mappings { is_first: start == 0, ranges: slice(rest)?.into() }
                    }
                    _ => SnapshotPart::Stack { address: start, words: slice(rest)?.into() },
                };
                Self::Unfinished { id, part }
            }
            kind::LAYOUT_WANTED => {
                Self::LayoutWanted { pid: detail, file: ObjectId(id), bias: u64::read_from_bytes(body).ok()? }
            }
            kind::PAGE_WANTED => Self::PageWanted { pid: detail, address: id },
            kind::CGROUP => {
                let CgroupName { id: ancestor, name } = CgroupName::read_from_bytes(body).ok()?;
                let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into();
                Self::CgroupName { id, steps: detail, ancestor, name }
            }
            kind::DRAIN_SOON => Self::DrainSoon,
            kind::PROCESS => Self::Process { pid: detail, change: id },
            kind::MEMORY => Self::Memory(match detail {
                event::SAMPLED => MemoryEvent::Sampled(id, Sample::read_from_bytes(body).ok()?),
                event::FREED => MemoryEvent::Freed(id),
                event::VOID => MemoryEvent::Void(id),
                event::LOST_RACE => MemoryEvent::LostRace(id),
                event::MOVED => MemoryEvent::Moved(id, u64::read_from_bytes(body).ok()?),
                event::ENDED => MemoryEvent::Ended(Usage::read_from_bytes(body).ok()?),
                _ => MemoryEvent::Killed(Usage::read_from_bytes(body).ok()?),
            }),
            _ => return None,
        })
    }
}

/// Records in the ring are aligned to eight bytes.
fn slice<T: Plain>(body: &[u8]) -> Option<&[T]> {
    <[T]>::ref_from_bytes(body).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_arrives_last_name_first() {
        let words = [7 << 32 | u64::from(kind::FILE), 9, 0x1000, 0x2000];
        let bytes: Vec<_> = words.into_iter().flat_map(u64::to_ne_bytes).chain(*b"libc.so\0lib\0").collect();
        let expected = Record::File { id: ObjectId(9), pid: 7, addresses: 0x1000..0x2000, path: "/lib/libc.so".into() };
        assert_eq!(Record::decode(&bytes), Some(expected));
        assert_eq!(Record::decode(&bytes[..31]), None);
    }
}
