//! From a VM's tables to the layout that the step reads.

use profiler_common::runtimes::java::{HEAPS, Heap, Layout, Range, debug_data};

use super::tables::Tables;
use crate::runtimes::Memory;

/// The most of a blob's header, and of the smaller structures, that the step copies.
const BLOB: u16 = 512;
const SMALL: u16 = 128;
/// Of a structure that is read a member at a time.
const ANY: u16 = 4096;
/// The interpreter has about 300.
const MOST_CODELETS: usize = 2048;
const MOST_COUNTERS: u64 = 2048;

/// `None` while the VM has not yet generated its interpreter.
pub fn read(tables: &Tables, major: u64, memory: &Memory) -> Result<Option<Layout>, String> {
    let reader = Reader { tables, memory };
    let mut layout = offsets(tables, major)?;
    layout.call_stub_return = reader.variable("StubRoutines::_call_stub_return_address")?;
    let queue = reader.variable("AbstractInterpreter::_code")?;
    let size = |member| reader.member::<u32>(queue, member).map(u64::from);
    // The queue is cut down to what is in it once the interpreter is complete.
    if layout.call_stub_return == 0 || queue == 0 || size("StubQueue::_buffer_limit")? != size("StubQueue::_queue_end")?
    {
        return Ok(None);
    }
    layout.interpreter =
        Range { start: reader.member(queue, "StubQueue::_stub_buffer")?, len: size("StubQueue::_queue_end")? };
    layout.method_entries = reader.method_entries(layout.interpreter)?;
    reader.heaps(&mut layout)?;
    layout.changes = ["java.cls.loadedClasses", "sun.ci.totalCompiles"].map(|name| reader.counter(name).unwrap_or(0));
    // Once all counters are there, one that is missing has nothing to count, as with `-Xint`.
    if layout.changes.contains(&0) && reader.is_making_counters() {
        return Ok(None);
    }
    Ok(Some(layout))
}

fn offsets(tables: &Tables, major: u64) -> Result<Layout, String> {
    let (blob, small) = (|names| tables.offset(names, BLOB), |names| tables.offset(names, SMALL));
    let debug_data = match (tables.has("nmethod::_immutable_data"), tables.has("CodeBlob::_mutable_data")) {
        (false, _) => debug_data::IN_BLOB,
        (true, false) => debug_data::METHODS_IN_BLOB,
        (true, true) => debug_data::OUTSIDE,
    };
    let (metadata_base, metadata, pcs_end) = match debug_data {
        debug_data::IN_BLOB => ("CodeBlob::_size", "nmethod::_metadata_offset", "nmethod::_dependencies_offset"),
        debug_data::METHODS_IN_BLOB => {
            ("CodeBlob::_data_offset", "nmethod::_metadata_offset", "nmethod::_scopes_data_offset")
        }
        _ => ("CodeBlob::_mutable_data", "CodeBlob::_relocation_size", "nmethod::_scopes_data_offset"),
    };
    let pool_source_file = small("ConstantPool::_source_file_name_index").unwrap_or(0);
    let [thread_stack_base, thread_stack_size, thread_state, thread_pending_monitor] =
        thread_offsets(tables).unwrap_or_default();
    Ok(Layout {
        debug_data,
        excluded_bytes: (major >= 20).into(),
        sender_sp_register: match major {
            _ if cfg!(target_arch = "x86_64") => 16,
            ..20 => 13 * 8,
            _ => 19 * 8,
        },
        block_header_bytes: small("HeapBlock")?,
        blob_name: blob("CodeBlob::_name")?,
        blob_header_bytes: blob("CodeBlob::_header_size")?,
        blob_frame_words: blob("CodeBlob::_frame_size")?,
        blob_frame_complete: blob("CodeBlob::_frame_complete_offset")?,
        blob_code: blob("CodeBlob::_code_begin CodeBlob::_code_offset")?,
        nmethod_bytes: blob("nmethod")?,
        nmethod_id: blob("nmethod::_compile_id")?,
        nmethod_method: blob("nmethod::_method CompiledMethod::_method")?,
        nmethod_verified_entry: blob("nmethod::_verified_entry_point nmethod::_verified_entry_offset")?,
        nmethod_deopt_handlers: [
            blob("CompiledMethod::_deopt_handler_begin nmethod::_deopt_handler_offset")?,
            blob("CompiledMethod::_deopt_mh_handler_begin nmethod::_deopt_mh_handler_offset")?,
        ],
        nmethod_stubs: blob("nmethod::_stub_offset")?,
        nmethod_exception_handler: blob("nmethod::_exception_offset")?,
        nmethod_original_pc: blob("nmethod::_orig_pc_offset")?,
        nmethod_immutable_data: blob("nmethod::_immutable_data").unwrap_or(0),
        nmethod_pcs: blob("nmethod::_scopes_pcs_offset")?,
        nmethod_pcs_end: blob(pcs_end)?,
        nmethod_scopes: blob("CompiledMethod::_scopes_data_begin nmethod::_scopes_data_offset")?,
        nmethod_metadata_base: blob(metadata_base)?,
        nmethod_metadata: blob(metadata)?,
        method_const: small("Method::_constMethod")?,
        const_bytes: small("ConstMethod")?,
        const_pool: small("ConstMethod::_constants")?,
        const_words: small("ConstMethod::_constMethod_size")?,
        const_flags: small("ConstMethod::_flags ConstMethod::_flags._flags")?,
        const_code_bytes: small("ConstMethod::_code_size")?,
        const_name: small("ConstMethod::_name_index")?,
        const_signature: small("ConstMethod::_signature_index")?,
        pool_bytes: small("ConstantPool")?,
        pool_class: small("ConstantPool::_pool_holder")?,
        pool_source_file,
        class_source_file: match pool_source_file {
            0 => tables.offset("InstanceKlass::_source_file_name_index", ANY)?,
            _ => 0,
        },
        class_name: tables.offset("Klass::_name", ANY)?,
        symbol_length: small("Symbol::_length")?,
        symbol_body: small("Symbol::_body")?,
        thread_stack_base,
        thread_stack_size,
        thread_state,
        thread_pending_monitor,
        ..Layout::default()
    })
}

fn thread_offsets(tables: &Tables) -> Result<[u16; 4], String> {
    Ok([
        tables.offset("JavaThread::_stack_base Thread::_stack_base", ANY)?,
        tables.offset("JavaThread::_stack_size Thread::_stack_size", ANY)?,
        tables.offset("JavaThread::_thread_state", ANY)?,
        tables.offset("JavaThread::_current_pending_monitor Thread::_current_pending_monitor", ANY)?,
    ])
}

const UNREADABLE: &str = "its memory cannot be read";

struct Reader<'a> {
    tables: &'a Tables,
    memory: &'a Memory,
}

impl Reader<'_> {
    fn variable(&self, name: &str) -> Result<u64, String> {
        Ok(self.memory.word(self.tables.address(name)?).ok_or(UNREADABLE)?)
    }

    fn place(&self, object: u64, member: &str) -> Result<u64, String> {
        Ok(object.wrapping_add(self.tables.offset(member, ANY)?.into()))
    }

    fn member<T: zerocopy::FromBytes + zerocopy::IntoBytes>(&self, object: u64, member: &str) -> Result<T, String> {
        Ok(self.memory.read(self.place(object, member)?).ok_or(UNREADABLE)?)
    }

    /// The interpreter is a row of codelets, each with its size and a description. Those that enter methods lie together.
    fn method_entries(&self, interpreter: Range) -> Result<Range, String> {
        let (mut codelet, mut entries) = (interpreter.start, Range::default());
        for _ in 0..MOST_CODELETS {
            if !interpreter.holds(codelet) {
                break;
            }
            let description = self.memory.string_at(self.place(codelet, "InterpreterCodelet::_description")?);
            let end = codelet.wrapping_add(self.member::<u32>(codelet, "InterpreterCodelet::_size")?.into());
            if description.is_some_and(|text| text.starts_with("method entry point")) {
                let start = if entries.len == 0 { codelet } else { entries.start };
                entries = Range { start, len: end.wrapping_sub(start) };
            }
            codelet = end;
        }
        Ok(entries)
    }

    /// The address of one of the counters that the VM keeps for `jstat`, unless it was started with `-XX:-UsePerfData`.
    fn counter(&self, name: &str) -> Result<u64, String> {
        let number = |object, member| self.member::<u32>(object, member).map(u64::from);
        let prologue = self.variable("PerfMemory::_prologue")?;
        let mut entry = prologue.wrapping_add(number(prologue, "PerfDataPrologue::entry_offset")?);
        for _ in 0..number(prologue, "PerfDataPrologue::num_entries")?.min(MOST_COUNTERS) {
            if self.memory.string(entry.wrapping_add(number(entry, "PerfDataEntry::name_offset")?)).as_deref()
                == Some(name)
            {
                return Ok(entry.wrapping_add(number(entry, "PerfDataEntry::data_offset")?));
            }
            entry = entry.wrapping_add(number(entry, "PerfDataEntry::entry_length")?);
        }
        Err(format!("it has no counter {name}"))
    }

    fn is_making_counters(&self) -> bool {
        let is_accessible = |prologue| self.member::<u8>(prologue, "PerfDataPrologue::accessible");
        self.variable("PerfMemory::_prologue").and_then(is_accessible) == Ok(0)
    }

    fn heaps(&self, layout: &mut Layout) -> Result<(), String> {
        let list = self.variable("CodeCache::_heaps")?;
        let count: u32 = self.member(list, "GrowableArrayBase::_len GenericGrowableArray::_len")?;
        let items: u64 = self.member(list, "GrowableArray<int>::_data")?;
        let heaps = layout.heaps.get_mut(..count as usize).ok_or(format!("its code cache has over {HEAPS} heaps"))?;
        for (index, heap) in (0..).zip(heaps) {
            let address = self.memory.word(items.wrapping_add(8 * index)).ok_or(UNREADABLE)?;
            let (code, map) = (self.place(address, "CodeHeap::_memory")?, self.place(address, "CodeHeap::_segmap")?);
            let start: u64 = self.member(code, "VirtualSpace::_low_boundary")?;
            let len = self.member::<u64>(code, "VirtualSpace::_high_boundary")?.wrapping_sub(start);
            *heap = Heap { code: Range { start, len }, segment_map: self.member(map, "VirtualSpace::_low_boundary")? };
            layout.segment_bits = self.member(address, "CodeHeap::_log2_segment_size")?;
        }
        Ok(())
    }
}
