//! HotSpot, the virtual machine of OpenJDK and of the JDKs that are built from it.
//!
//! The VM describes its own structures in tables, but fills those in only as it is loaded. So its library's layout says
//! just where the tables are, and each process gets a layout from its own. One process cannot then mislead the walks of
//! another.

mod continuations;
mod layout;
mod names;
mod tables;

use std::path::{Path, PathBuf};

use profiler_common::runtimes::FrameKind;

use super::{Build, Description, Memory, Runtime, from_words, native, symbols};
use crate::binaries::image::Part;
use crate::profile::Frame;
use tables::Tables;

const KNOWN_VERSIONS: std::ops::RangeInclusive<u64> = 11..=25;
const KNOWN: &str = "HotSpot 11 to 25 is known";

/// The positions of the library's variables: those that lead to its tables, and those about virtual threads or else 0.
type Library = [u64; tables::VARIABLES.len() + continuations::VARIABLES.len()];

pub struct Java;

impl Runtime for Java {
    fn name(&self) -> &'static str {
        "java"
    }

    fn kind(&self) -> FrameKind {
        FrameKind::JAVA
    }

    fn recognise(&self, file: &Part) -> Option<Build> {
        symbols::exported(file, ["JNI_CreateJavaVM"])[0]?;
        let of_tables = symbols::exported(file, tables::VARIABLES);
        let is_variable = |symbol: &crate::binaries::image::RawSymbol| symbol.kind == object::elf::STT_OBJECT;
        let all = of_tables.into_iter().chain(symbols::defined(file, continuations::VARIABLES, is_variable));
        let mut positions = all.map(|symbol| symbol.map_or(0, |symbol| symbols::position(file, symbol.address)));
        let library: Library = std::array::from_fn(|_| positions.next().unwrap_or(0));
        let layout = match of_tables.iter().all(Option::is_some) {
            _ if !native::is_of_this_machine(&file.headers) => Err("it is for another CPU".into()),
            true => Ok(library),
            false => Err(format!("it is not HotSpot; {KNOWN}")),
        };
        Some(Build::new("a Java VM".into(), layout))
    }

    fn name_frames(&self, description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
        names::name_frames(description, positions)
    }

    fn files_of(&self, program: &Path) -> Vec<PathBuf> {
        Vec::from_iter(program.ends_with("bin/java").then(|| program.with_file_name("../lib/server/libjvm.so")))
    }

    fn generates_code(&self, file_name: &str) -> bool {
        file_name == "libjvm.so"
    }

    fn reads_process(&self) -> bool {
        true
    }

    fn read_process(&self, library: &[u64], bias: u64, memory: &Memory) -> Option<Build> {
        let addresses = from_words::<Library>(library)?.map(|at| if at == 0 { 0 } else { at.wrapping_add(bias) });
        let (of_tables, of_continuations) = addresses.split_first_chunk()?;
        let tables = Tables::read(of_tables, memory)?;
        let release = memory.string_at(tables.address("Abstract_VM_Version::_s_vm_release").ok()?)?;
        let title = format!("HotSpot {}", crate::binaries::text(release.as_bytes()));
        let major = tables.address("Abstract_VM_Version::_vm_major_version").ok().and_then(|at| memory.read::<u32>(at));
        let major = major.map_or(0, u64::from);
        if !KNOWN_VERSIONS.contains(&major) {
            return Some(Build { title, layout: Err(KNOWN.into()), lacks: None });
        }
        let (mut layout, mut lacks) = (layout::read(&tables, major, memory).transpose()?, None);
        if let Some(layout) = layout.as_mut().ok().filter(|_| major >= continuations::FIRST_VERSION) {
            match continuations::read(of_continuations.first_chunk()?, &tables, major, memory) {
                Some(found) if found.tail == 0 => return None,
                Some(found) => layout.continuations = found,
                None => lacks = Some("its library is stripped, so stacks of virtual threads may be truncated".into()),
            }
        }
        Some(Build { lacks, ..Build::new(title, layout) })
    }
}
