//! From the eBPF object's file to maps and programs in the kernel.
//!
//! `aya_obj` parses and relocates the object. aya's own loader is not used, because it parses all of the kernel's BTF
//! twice and loads one program at a time, which together would be most of the time to the first sample.

use std::borrow::Cow;
use std::collections::HashMap;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use aya_obj::btf::BtfFeatures;
use aya_obj::generated::{BPF_PSEUDO_MAP_FD, bpf_attach_type, bpf_insn, bpf_map_type, bpf_prog_type, btf_ext_header};
use aya_obj::{EbpfSectionKind, Function, ProgramSection};
use object::{Object, ObjectSection};

use super::successors::Loaded;
use super::{Needs, Program, support, sys};
use crate::denial::{self, Call};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../objects/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../objects/aarch64.o");
#[cfg(target_arch = "x86_64")]
static REMOTE_OBJECT: &[u8] = aya::include_bytes_aligned!("../../objects/x86_64-remote.o");
#[cfg(target_arch = "aarch64")]
static REMOTE_OBJECT: &[u8] = aya::include_bytes_aligned!("../../objects/aarch64-remote.o");

/// Linux 6.1 knows every kind of type that an object can have.
const BTF_FEATURES: BtfFeatures = BtfFeatures::new(true, true, true, true, true, true, true, true);

/// The names of the runtimes' steps begin with this. They are left out of the programs unless they are asked for.
pub const OPTIONAL: &str = "step_";
/// The names of the maps that only those steps use begin with this. They are made when the first step is asked for.
const OPTIONAL_MAP: &str = "STEP_";

/// The maps of an object, and all else that is needed to load its programs.
pub(super) struct Loader {
    file: Cow<'static, [u8]>,
    /// Those that may be loaded. No other is linked.
    programs: Vec<&'static str>,
    btf: OwnedFd,
    maps: HashMap<String, Map>,
    /// Each as it is declared, and in the kernel once it has been made.
    optional_maps: HashMap<String, (aya_obj::Map, OnceLock<Map>)>,
}

/// A map in the kernel, with the sizes that it was made with.
pub struct Map {
    pub fd: OwnedFd,
    pub key_size: u32,
    pub value_size: u32,
    pub entries: u32,
}

/// The programs, each with all that it calls, and pointing at the maps.
pub(super) struct Linked(aya_obj::Object);

impl Linked {
    fn find(&self, name: &str) -> Result<(&aya_obj::Program, &Function)> {
        let program = self.0.programs.get(name).with_context(|| format!("the eBPF object has no program {name}"))?;
        Ok((program, &self.0.functions[&program.function_key()]))
    }

    pub fn len_of(&self, program: &Program) -> Result<usize> {
        Ok(self.find(program.name)?.1.instructions.len())
    }
}

impl Loader {
    /// Makes the maps, with the sizes and settings of `needs`, and links the programs with no optional function. `other`
    /// replaces the built-in object.
    pub fn new(needs: &Needs, other: Option<&Path>) -> Result<(Self, Linked)> {
        let read = |path: &Path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let file = other.map(read).transpose()?.map_or(Cow::Borrowed(OBJECT), Cow::Owned);
        Self::of_file(file, needs, None)
    }

    /// The same for the object that walks the stacks of sleeping threads. It shares the maps of this one, except for its variables,
    /// the optional maps and those that `needs` names.
    pub fn remote(&self, needs: &Needs) -> Result<(Self, Linked)> {
        Self::of_file(Cow::Borrowed(REMOTE_OBJECT), needs, Some(self))
    }

    fn of_file(file: Cow<'static, [u8]>, needs: &Needs, first: Option<&Self>) -> Result<(Self, Linked)> {
        let mut code = parse(&file)?;
        code.patch_map_data(needs.settings.iter().map(|(name, bytes)| (*name, (&bytes[..], true))).collect())?;
        for &(name, _) in &needs.maps {
            let largest =
                needs.maps.iter().filter(|(other, _)| *other == name).fold(1, |most, (_, len)| most.max(*len));
            code.maps
                .get_mut(name)
                .with_context(|| format!("the eBPF object has no map {name}"))?
                .set_max_entries(largest);
        }
        let make = || {
            let made = |(name, map): (&String, _)| {
                let is_own = name.starts_with('.') || needs.maps.iter().any(|(own, _)| own == name);
                let map = match first.and_then(|first| first.maps.get(name)).filter(|_| !is_own) {
                    Some(shared) => Map { fd: shared.fd.try_clone()?, ..*shared },
                    None => make_map(name, map).context(name.clone())?,
                };
                Ok((name.clone(), map))
            };
            let (optional, needed): (Vec<_>, Vec<_>) =
                code.maps.iter().partition(|(name, _)| name.starts_with(OPTIONAL_MAP));
            let maps = needed.into_iter().map(made).collect::<Result<_>>()?;
            let optional_maps =
                optional.into_iter().map(|(name, map)| (name.clone(), (map.clone(), OnceLock::new()))).collect();
            let types = code.btf.as_ref().context("the object has no BTF")?.to_bytes();
            let programs = needs.programs.iter().chain(&needs.spare_programs).map(|program| program.name).collect();
            anyhow::Ok(Self {
                file,
                programs,
                btf: sys::load_btf(&types).context("BPF_BTF_LOAD")?,
                maps,
                optional_maps,
            })
        };
        let loader = make().with_context(|| {
            let otherwise = || "this needs CAP_BPF and CAP_PERFMON, and free memory".into();
            format!("cannot make the eBPF maps: {}", denial::obstacle(Call::Bpf).unwrap_or_else(otherwise))
        })?;
        let linked = loader.relocate(code, &[])?;
        Ok((loader, linked))
    }

    pub fn map(&self, name: &str) -> Result<&Map> {
        self.maps.get(name).with_context(|| format!("the eBPF object has no map {name}"))
    }

    /// Links the programs anew, with the optional functions that are `wanted`.
    pub fn link(&self, wanted: &[String]) -> Result<Linked> {
        for (name, (declared, made)) in self.optional_maps.iter().filter(|(_, (_, made))| made.get().is_none()) {
            let _ = made.set(make_map(name, declared).context(name.clone())?);
        }
        self.relocate(parse(&self.file)?, wanted)
    }

    fn relocate(&self, mut code: aya_obj::Object, wanted: &[String]) -> Result<Linked> {
        if let Some(name) = wanted.iter().find(|&name| code.functions.values().all(|function| function.name != *name)) {
            bail!("the eBPF object has no function {name}");
        }
        let (declared, text) =
            (std::mem::take(&mut code.maps), code.functions.keys().map(|&(section, _)| section).collect());
        // Code that refers to a map which has not been made is not linked.
        let made = |name| self.maps.get(name).or_else(|| self.optional_maps[name].1.get());
        let descriptor = |name| made(name).map_or(-1, |map| map.fd.as_raw_fd());
        code.relocate_maps(declared.iter().map(|(name, map)| (&**name, descriptor(name), map)), &text)?;
        for function in code.functions.values_mut() {
            if function.name.starts_with(OPTIONAL) && !wanted.contains(&function.name) {
                empty(function)?;
            }
        }
        code.programs.retain(|name, _| self.programs.contains(&&**name));
        code.relocate_calls(&text)?;
        Ok(Linked(code))
    }

    /// Loads a program into the kernel.
    pub fn verify(&self, code: &Linked, &program: &Program) -> Result<Loaded> {
        let (name, (declared, function)) = (program.name, code.find(program.name)?);
        let mut function = function.clone();
        let successor = self.give_successor_array(&mut function.instructions)?;
        let request = sys::ProgramLoad {
            name,
            kind: match declared.section {
                ProgramSection::PerfEvent => bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT,
                ProgramSection::TracePoint => bpf_prog_type::BPF_PROG_TYPE_TRACEPOINT,
                ProgramSection::RawTracePoint => bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT,
                ProgramSection::BtfTracePoint | ProgramSection::Iter { .. } => bpf_prog_type::BPF_PROG_TYPE_TRACING,
                ProgramSection::UProbe { .. } => bpf_prog_type::BPF_PROG_TYPE_KPROBE,
                ref other => bail!("the program {name} is of a kind that is not supported: {other:?}"),
            },
            function: &function,
            license: &declared.license,
            btf: self.btf.as_fd(),
            hook: match (program.tracepoint.filter(|_| !program.is_raw), &declared.section, support::kernel_types()?) {
                (Some(name), _, types) => Some((bpf_attach_type::BPF_TRACE_RAW_TP, types.tracepoint(name)?)),
                (None, ProgramSection::Iter { .. }, types) => Some((
                    bpf_attach_type::BPF_TRACE_ITER,
                    types.task_iterator.context("this kernel cannot list tasks")?,
                )),
                _ => None,
            },
        };
        let started = Instant::now();
        let result = sys::load_program(&request, &mut []);
        let fd =
            result.map_err(|error| anyhow!("the kernel refused the program {name}: {error}; {}", verdict(&request)))?;
        log::debug!("the verifier took {} steps and {:.1?} for the program {name}", steps(&fd), started.elapsed());
        Ok(Loaded { program, fd, successor })
    }

    /// Points a program's tail call, if it has one, at a new array. The kernel lets only programs of one type and one
    /// tracepoint share such an array.
    fn give_successor_array(&self, instructions: &mut [bpf_insn]) -> Result<Option<OwnedFd>> {
        const LOAD_IMMEDIATE: u8 = 0x18;
        let declared = self.map("SUCCESSOR")?.fd.as_raw_fd();
        let is_it = |it: &&mut bpf_insn| {
            (it.code, it.src_reg().into(), it.imm) == (LOAD_IMMEDIATE, BPF_PSEUDO_MAP_FD, declared)
        };
        let Some(instruction) = instructions.iter_mut().find(is_it) else { return Ok(None) };
        let array = sys::create_array(bpf_map_type::BPF_MAP_TYPE_PROG_ARRAY, 4, 1, 0).context("BPF_MAP_CREATE")?;
        instruction.imm = array.as_raw_fd();
        Ok(Some(array))
    }
}

/// How many instructions the verifier went through for a program.
fn steps(program: &OwnedFd) -> String {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_raw_fd())).unwrap_or_default();
    info.lines().find_map(|line| line.strip_prefix("verified_insns:")).unwrap_or("0").trim().into()
}

fn parse(file: &[u8]) -> Result<aya_obj::Object> {
    let smaller = (!log::log_enabled!(log::Level::Debug)).then(|| without_lines(file)).flatten();
    let mut code = aya_obj::Object::parse(smaller.as_deref().unwrap_or(file)).context("this is no eBPF object")?;
    code.fixup_and_sanitize_btf(&BTF_FEATURES)?;
    Ok(code)
}

/// A copy of an object that lists no source lines. Only the verifier's log shows those, and `aya_obj` gives each function room for
/// the lines of all, which takes 50 MB.
fn without_lines(file: &[u8]) -> Option<Vec<u8>> {
    let (start, _) = object::File::parse(file).ok()?.section_by_name(".BTF.ext")?.file_range()?;
    let mut copy = file.to_vec();
    copy.get_mut(start as usize + offset_of!(btf_ext_header, line_info_len)..)?.get_mut(..size_of::<u32>())?.fill(0);
    Some(copy)
}

/// Has a function do nothing but give 1, which to the walk says to stop. Whatever only it called is then not linked.
fn empty(function: &mut Function) -> Result<()> {
    const GIVE_ONE: [u8; 16] = [0xb7, 0, 0, 0, 1, 0, 0, 0, 0x95, 0, 0, 0, 0, 0, 0, 0];
    function.instructions = aya_obj::copy_instructions(&GIVE_ONE)?;
    function.line_info.line_info.truncate(1);
    function.line_info.num_info = function.line_info.line_info.len() as u32;
    Ok(())
}

fn make_map(name: &str, map: &aya_obj::Map) -> Result<Map> {
    // A map of maps is made with an example of the maps that it will hold.
    let example = map.inner().map(|inner| sys::create_map(name, &inner, None)).transpose()?;
    let fd = sys::create_map(name, map, example.as_ref().map(AsFd::as_fd))?;
    let made = Map { fd, key_size: map.key_size(), value_size: map.value_size(), entries: map.max_entries() };
    if !map.data().is_empty() {
        // SAFETY: the data of a section is the one value of an array.
        unsafe { sys::update(made.fd.as_fd(), &0u32.to_ne_bytes(), map.data()) }?;
    }
    // Only then does the verifier take the settings for constants.
    if map.section_kind() == EbpfSectionKind::Rodata {
        sys::freeze(made.fd.as_fd())?;
    }
    Ok(made)
}

/// Asks the verifier again, this time for its log, which can be megabytes, and gives the end of that.
fn verdict(request: &sys::ProgramLoad) -> String {
    let mut log = vec![0; 16 << 20];
    let _ = sys::load_program(request, &mut log);
    let log = String::from_utf8_lossy(log.split(|&byte| byte == 0).next().unwrap_or_default());
    log::debug!("{log}");
    let lines: Vec<_> = log.lines().collect();
    format!("-vv shows all it said, with source lines\n{}", lines[lines.len().saturating_sub(4)..].join("\n"))
}

#[cfg(test)]
mod tests {
    use object::read::elf::{FileHeader, SectionHeader};
    use object::{LittleEndian as Le, elf};

    /// The most calls that nest from the function at `start`, and the most stack that they take together, as Linux 6.1 counts it.
    fn deepest(code: &[super::bpf_insn], start: usize) -> [usize; 2] {
        const CALL: u8 = 0x85;
        const LOAD_IMMEDIATE: u8 = 0x18;
        const MOVE: u8 = 0xbf;
        const ADD: u8 = 0x07;
        const FRAME_POINTER: u8 = 10;
        let callee = |at: usize| {
            let is_function = matches!((code[at].code, code[at].src_reg()), (CALL, 1) | (LOAD_IMMEDIATE, 4));
            is_function.then(|| (at + 1).wrapping_add_signed(code[at].imm as isize))
        };
        let end = (0..code.len()).filter_map(callee).filter(|&other| other > start).min().unwrap_or(code.len());
        let (mut bytes, mut points_at_stack) = (1, [false; 16]);
        for it in &code[start..end] {
            let is_on_stack = [it.src_reg(), it.dst_reg()].contains(&FRAME_POINTER);
            let was_copy =
                std::mem::replace(&mut points_at_stack[it.dst_reg() as usize], it.code == MOVE && is_on_stack);
            bytes = bytes.max(if was_copy && it.code == ADD {
                -it.imm
            } else {
                -i32::from(it.off) * i32::from(is_on_stack)
            });
        }
        let callees: std::collections::BTreeSet<_> = (start..end).filter_map(callee).collect();
        let below = callees.into_iter().map(|callee| deepest(code, callee));
        let [calls, stack] = below.fold([0, 0], |most, one| [most[0].max(one[0]), most[1].max(one[1])]);
        [calls + 1, stack + (bytes as usize).next_multiple_of(32)]
    }

    /// Newer kernels allow more, and the verifier counts only the code that a capture's settings leave.
    #[test]
    fn every_program_fits_the_oldest_kernels_stack() {
        for name in ["x86_64", "aarch64", "x86_64-remote", "aarch64-remote"] {
            let file = std::fs::read(format!("{}/objects/{name}.o", env!("CARGO_MANIFEST_DIR"))).unwrap();
            let mut object = super::parse(&file).unwrap();
            object.relocate_calls(&object.functions.keys().map(|&(section, _)| section).collect()).unwrap();
            let code = |program: &aya_obj::Program| &object.functions[&program.function_key()].instructions;
            for (name, program) in &object.programs {
                let [calls, bytes] = deepest(code(program), 0);
                assert!(calls <= 8 && bytes <= 512, "{name} nests {calls} calls, which take {bytes} bytes");
            }
            let walker = if name.ends_with("remote") { "walk_sleeper" } else { "overflow" };
            assert!(deepest(code(&object.programs[walker]), 0) >= [7, 400]);
        }
    }

    /// Without it, two threads in a timed function can share the program's variables, on a kernel that preempts.
    #[test]
    fn the_uprobe_program_has_a_tail_call() {
        const TAIL_CALL: [u8; 8] = [0x85, 0, 0, 0, 12, 0, 0, 0];
        let sections = elf::FileHeader64::<Le>::parse(super::OBJECT).unwrap().sections(Le, super::OBJECT).unwrap();
        let code = sections.section_by_name(Le, b"uprobe").unwrap().1.data(Le, super::OBJECT).unwrap();
        assert!(code.chunks(8).any(|instruction| instruction == TAIL_CALL));
    }
}
