//! Telling whether a file holds Node.js, and with which version of V8.
//!
//! V8 has constants for debuggers, but they lack half of what a walk needs and some builds hide them. So the layouts are
//! listed here. A release line of Node.js keeps its version of V8.

use object::elf::{EM_X86_64, STT_FUNC, STT_OBJECT};
use profiler_common::runtimes::node::Layout;
use profiler_common::runtimes::node::translation::Opcodes;

use super::collections;
use crate::binaries::image::{CallFrames, Part};
use crate::runtimes::{Build, native, symbols};

const KNOWN: &str = "Node.js 18, 20, 22 and 24 are known";
pub const ABIS: [u32; 4] = [108, 115, 127, 137];

/// `node::Start(int, char**)`.
const START: &str = "_ZN4node5StartEiPPc";
/// What follows the version of V8 that Node.js has patched.
const SUFFIX: &[u8] = b"-node.";
const FIRST_BUILTIN: &str = "Builtins_DeoptimizationEntry_Eager";
const LEAST_BUILTINS: u64 = 512 << 10;

pub fn recognise(file: &Part) -> Option<Build> {
    symbols::exported(file, [START])[0]?;
    let Some(version) = file.headers.section(".rodata").and_then(|data| version_in(data.of(file.bytes()))) else {
        return Some(Build::new("Node.js".into(), Err::<Layout, _>(format!("its version cannot be told; {KNOWN}"))));
    };
    let Some((line, layout)) = of_version(version, file.headers.machine == EM_X86_64) else {
        return Some(Build::new(format!("Node.js with V8 {version}"), Err::<Layout, _>(KNOWN.into())));
    };
    let layout = match () {
        () if !native::is_of_this_machine(&file.headers) => Err("it is for another CPU".into()),
        () if compresses_pointers(file) => Err("it is built with compressed pointers".into()),
        () => place(file, layout).ok_or("it lacks unwind tables".into()),
    };
    Some(Build::new(format!("Node.js {line} with V8 {version}"), layout))
}

/// The text before the suffix, as in `12.4.254.21-node.56`.
fn version_in(data: &[u8]) -> Option<&str> {
    memchr::memmem::find_iter(data, SUFFIX).find_map(|end| {
        let len = data[..end].iter().rev().take(24).take_while(|&&byte| byte == b'.' || byte.is_ascii_digit()).count();
        str::from_utf8(&data[end - len..end]).ok().filter(|version| version.split('.').count() >= 3)
    })
}

fn compresses_pointers(file: &Part) -> bool {
    let [size] = symbols::defined(file, ["v8dbg_TaggedSize"], |symbol| symbol.kind == STT_OBJECT && symbol.size == 4);
    size.and_then(|size| file.at(size.address)?.first()) == Some(&4)
}

/// The release line of Node.js, and the layout. Here [`Layout::heap_state`] is how far that is before the count.
fn of_version(version: &str, is_x86: bool) -> Option<(u32, Layout)> {
    let node_18 = Layout {
        page_heap: 16,
        heap_state: 40,
        function_shared: 24,
        shared_name: 16,
        shared_script: 32,
        shared_flags: 48,
        scope_flags_shift: 32,
        scope_variables: 32,
        module_scope: 3,
        bytecode_positions: 32,
        bytecode_start: 56,
        header_bytes: if is_x86 { 128 } else { 96 },
        code_data: 16,
        code_flags: 48,
        code_len: 40,
        baseline_kind: 11,
        type_of_header: 240,
        type_of_shared: 257,
        type_of_scope: 256,
        type_of_script: 170,
        type_of_debug_info: 156,
        builtin_exit: 44,
        ..Layout::default()
    };
    let node_20 = Layout {
        heap_state: 24,
        bytecode_start: 54,
        header_bytes: 16,
        header_code: 8,
        code_len: 56,
        type_of_header: 252,
        type_of_shared: 262,
        type_of_scope: 261,
        type_of_script: 167,
        type_of_debug_info: 153,
        builtin_exit: 50,
        ..node_18
    };
    let node_22 = Layout {
        opcodes: Opcodes::new("5333213432103311111111111111111101111121"),
        page_heap: 24,
        function_shared: 32,
        bytecode_positions: 24,
        bytecode_start: 64,
        header_bytes: 32,
        code_data: 8,
        code_len: 52,
        baseline_kind: 10,
        type_of_header: 210,
        type_of_shared: 274,
        type_of_scope: 272,
        type_of_debug_info: 0,
        builtin_exit: 52,
        ..node_20
    };
    let node_24 = Layout {
        opcodes: Opcodes::new("643321343331003311101111111111111111101111121"),
        page_metadata: 8,
        page_heap: 64,
        shared_name: 24,
        shared_script: 40,
        shared_flags: 56,
        scope_flags_shift: 0,
        scope_variables: 48,
        scope_position: 32,
        module_scope: 5,
        code_flags: 52,
        code_len: 56,
        has_protected_data: 1,
        safepoints_len: 4,
        type_of_header: 192,
        type_of_shared: 282,
        type_of_scope: 280,
        builtin_exit: 54,
        ..node_22
    };
    let known = [("10.2.", 18, node_18), ("11.3.", 20, node_20), ("12.4.", 22, node_22), ("13.6.", 24, node_24)];
    known.into_iter().find(|(start, ..)| version.starts_with(start)).map(|(_, line, layout)| (line, layout))
}

/// Adds to `layout` what depends on the build. The built-ins are the longest stretch of code with no unwind table.
fn place(file: &Part, layout: Layout) -> Option<Layout> {
    let frames = CallFrames::of(file);
    let gap =
        frames.gaps().max_by_key(|gap| gap.end - gap.start).filter(|gap| gap.end - gap.start >= LEAST_BUILTINS)?;
    let may_be = |symbol: &crate::binaries::image::RawSymbol| symbol.kind == STT_FUNC;
    let [first, mark_compact] = symbols::defined(file, [FIRST_BUILTIN, collections::MARK_COMPACT], may_be);
    let aligned = gap.start.next_multiple_of(if file.headers.machine == EM_X86_64 { 64 } else { 32 });
    let start = first.map(|first| first.address).filter(|first| gap.contains(first)).unwrap_or(aligned);
    // Without the count, each walk reads the heap for every frame, which takes longer.
    let count = mark_compact.and_then(|function| collections::offset_of_count(file, function));
    let (heap_state, heap_collections) =
        count.and_then(|count| Some((count.checked_sub(layout.heap_state)?, count))).unwrap_or_default();
    let builtins = symbols::position(file, start);
    Some(Layout { builtins, builtins_len: gap.end - start, heap_state, heap_collections, ..layout })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_versions_have_a_layout() {
        let line = |text: &str| of_version(version_in(text.as_bytes())?, true).map(|(line, _)| line);
        assert_eq!(line("-node.\0a-node.js\x0010.2.154.26-node.37\0"), Some(18));
        assert_eq!(line("\x0013.6.233-node.10\0"), Some(24));
        for text in
            ["\x0014.1.146.11-node.24\0", "\x00110.2.154-node.1", "10.20.1.1-node.", "10.2.154.26-electron.0", ""]
        {
            assert_eq!(line(text), None, "{text}");
        }
    }
}
