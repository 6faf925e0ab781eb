//! What the records up to some time say of threads' names, processes' mappings and cgroups.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use indexmap::IndexSet;
use perf_event_open_sys::bindings as abi;

use super::file::{KERNEL, Record};
use crate::binaries::headers::hex;
use crate::formats::load::{self, MOST_RECORDS};
use crate::naming::{RecordedFile, RecordedKernel};
use crate::profile::Module;

/// Where an address leads, before it has a name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Code {
    Kernel,
    /// An index into [`Tasks::files`].
    File(usize),
    /// In no file, in this process.
    Generated(u32),
    Marker(&'static str),
}

#[derive(Clone, Copy)]
struct Mapping {
    end: u64,
    code: Code,
    address_to_offset: u64,
}

#[derive(Default)]
pub struct Tasks {
    /// By path.
    build_ids: HashMap<String, String>,
    pub files: IndexSet<RecordedFile>,
    pub kernel: RecordedKernel,
    pub cgroups: HashMap<u64, Arc<str>>,
    names: HashMap<u32, Arc<str>>,
    /// By process and start. A child shares its parent's until one of them maps something.
    mappings: HashMap<u32, Rc<BTreeMap<u64, Mapping>>>,
    copied_mappings: usize,
}

impl Tasks {
    pub fn new(build_ids: HashMap<String, String>) -> Self {
        let kernel = RecordedKernel { build_id: build_ids.get(KERNEL).cloned(), anchor: None };
        Self { build_ids, kernel, names: [(0, "swapper".into())].into(), ..Self::default() }
    }

    /// As in perf, one that no record names is called after its id.
    pub fn name(&mut self, tid: u32) -> Arc<str> {
        self.names.entry(tid).or_insert_with(|| format!(":{}", tid.cast_signed()).into()).clone()
    }

    /// The code at an address of a process, and the position in that.
    pub fn find(&self, pid: u32, address: u64) -> Option<(Code, u64)> {
        let (_, mapping) = self.mappings.get(&pid)?.range(..=address).next_back()?;
        (address < mapping.end).then_some((mapping.code, address.wrapping_add(mapping.address_to_offset)))
    }

    pub fn follow(&mut self, Record { kind, misc, mut body }: Record) -> Result<()> {
        let has = |flag: u32| u32::from(misc) & flag != 0;
        match kind {
            abi::PERF_RECORD_COMM => {
                let (pid, tid) = (body.u32()?, body.u32()?);
                self.names.insert(tid, body.text().into());
                if has(abi::PERF_RECORD_MISC_COMM_EXEC) {
                    self.mappings.remove(&pid);
                }
            }
            abi::PERF_RECORD_FORK => {
                let (pid, parent, tid, parent_tid) = (body.u32()?, body.u32()?, body.u32()?, body.u32()?);
                self.names.extend(self.names.get(&parent_tid).cloned().map(|name| (tid, name)));
                // perf makes up such a record, with this flag, for each process that was there before it.
                if pid != parent && !has(abi::PERF_RECORD_MISC_FORK_EXEC) {
                    self.mappings.insert(pid, self.mappings.get(&parent).cloned().unwrap_or_default());
                }
            }
            abi::PERF_RECORD_MMAP | abi::PERF_RECORD_MMAP2 if !has(abi::PERF_RECORD_MISC_MMAP_DATA) => {
                self.map(Record { kind, misc, body })?;
            }
            abi::PERF_RECORD_CGROUP => _ = self.cgroups.insert(body.u64()?, body.text().into()),
            _ => {}
        }
        Ok(())
    }

    fn map(&mut self, Record { kind, misc, mut body }: Record) -> Result<()> {
        let (pid, _tid, start, length, offset) = (body.u32()?, body.u32()?, body.u64()?, body.u64()?, body.u64()?);
        let (mut inode, mut build_id) = (None, None);
        if kind == abi::PERF_RECORD_MMAP2 {
            // The device, the inode and its generation, or else a build id after its size. Then the protection and the flags.
            let identity = body.bytes(32)?;
            match u32::from(misc) & abi::PERF_RECORD_MISC_MMAP_BUILD_ID {
                0 => inode = Some(u64::from_le_bytes(identity[8..16].try_into()?)).filter(|&inode| inode != 0),
                _ => build_id = hex(&identity[4..4 + usize::from(identity[0].min(20))]),
            }
        }
        let path = body.text();
        if u32::from(misc) & abi::PERF_RECORD_MISC_CPUMODE_MASK != abi::PERF_RECORD_MISC_USER {
            if let Some(symbol) = path.strip_prefix(KERNEL) {
                (self.kernel.anchor, self.kernel.build_id) =
                    (Some((symbol.into(), offset)), build_id.or(self.kernel.build_id.take()));
            }
            return Ok(());
        }
        let is_anonymous =
            ["//anon", "/anon_hugepage", "/dev/zero", "/memfd:", "/SYSV", "["].iter().any(|it| path.starts_with(it));
        let (code, address_to_offset) = if is_anonymous && path != "[vdso]" {
            (Code::Generated(pid), 0)
        } else {
            let module = Arc::new(Module { build_id: build_id.or_else(|| self.build_ids.get(&path).cloned()), path });
            (Code::File(self.files.insert_full(RecordedFile { module, inode }).0), offset.wrapping_sub(start))
        };
        let own = self.mappings.entry(pid).or_default();
        self.copied_mappings += if Rc::strong_count(own) > 1 { own.len() } else { 0 };
        load::limit(self.copied_mappings, MOST_RECORDS, "mappings")?;
        insert(Rc::make_mut(own), start, Mapping { end: start.saturating_add(length), code, address_to_offset });
        Ok(())
    }
}

/// Older mappings keep what the new one does not cover.
fn insert(mappings: &mut BTreeMap<u64, Mapping>, start: u64, new: Mapping) {
    if start == new.end {
        return;
    }
    while let Some((&older_start, &older)) = mappings.range(..new.end).next_back().filter(|(_, it)| it.end > start) {
        mappings.remove(&older_start);
        mappings.extend((older.end > new.end).then_some((new.end, older)));
        mappings.extend((older_start < start).then_some((older_start, Mapping { end: start, ..older })));
    }
    mappings.insert(start, new);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_address_is_in_the_last_mapping_that_covers_it(ranges in prop::collection::vec((0..40u64, 0..20u64), 0..12)) {
            let mut mappings = BTreeMap::new();
            for (index, &(start, length)) in ranges.iter().enumerate() {
                insert(&mut mappings, start, Mapping { end: start + length, code: Code::File(index), address_to_offset: 0 });
            }
            let tasks = Tasks { mappings: [(1, Rc::new(mappings))].into(), ..Tasks::default() };
            for address in 0..60 {
                let last = ranges.iter().rposition(|&(start, length)| (start..start + length).contains(&address));
                prop_assert!(tasks.find(1, address) == last.map(|index| (Code::File(index), address)));
            }
        }
    }
}
