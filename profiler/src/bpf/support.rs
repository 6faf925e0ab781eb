//! What the programs need of the kernel and of this process, checked before anything is loaded.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use profiler_common::maple;
use profiler_common::offsets::Offsets;
use rustix::thread::{CapabilitySet, capabilities};

use super::btf::Btf;

const BTF: &str = "/sys/kernel/btf/vmlinux";

/// Fails, naming the capabilities, unless this process may load tracing programs.
pub fn check_rights() -> Result<()> {
    let held = capabilities(None).context("capget")?.effective;
    let needed = [("CAP_BPF", CapabilitySet::BPF), ("CAP_PERFMON", CapabilitySet::PERFMON)];
    let missing: Vec<_> = needed.iter().filter(|(_, bit)| !held.contains(*bit)).map(|(name, _)| *name).collect();
    ensure!(
        missing.is_empty() || held.contains(CapabilitySet::SYS_ADMIN),
        "profiling needs {}, which this process lacks; run it with sudo, or see `profiler doctor`",
        missing.join(" and ")
    );
    Ok(())
}

/// All that is needed of the kernel's BTF, which itself takes megabytes.
pub struct KernelTypes {
    pub offsets: Offsets,
    tracepoints: HashMap<Box<[u8]>, u32>,
    /// The id of the function that stands for the iterator over tasks.
    pub(super) task_iterator: Option<u32>,
}

impl KernelTypes {
    /// The id of the type of a tracepoint's arguments.
    pub fn tracepoint(&self, name: &str) -> Result<u32> {
        self.tracepoints.get(name.as_bytes()).copied().with_context(|| format!("this kernel has no tracepoint {name}"))
    }
}

/// Those of the running kernel. Its BTF is read by the first call.
pub fn kernel_types() -> Result<&'static KernelTypes> {
    static TYPES: OnceLock<KernelTypes> = OnceLock::new();
    match TYPES.get() {
        Some(types) => Ok(types),
        None => read_types().map(|types| TYPES.get_or_init(|| types)),
    }
}

fn read_types() -> Result<KernelTypes> {
    let blob = std::fs::read(BTF).with_context(|| {
        format!("this kernel offers no BTF; use one built with CONFIG_DEBUG_INFO_BTF=y, with sysfs mounted: {BTF}")
    })?;
    let btf = Btf::parse(&blob).with_context(|| format!("{BTF} is not valid BTF"))?;
    let offsets = Offsets::resolve(|names| {
        let find = |&name: &&str| match name {
            "" => Some(0),
            "PAGE_SHIFT" => Some(rustix::param::page_size().ilog2()),
            "STRUCT_PAGE_SHIFT" => btf.size("page").filter(|size| size.is_power_of_two()).map(u32::ilog2),
            _ if !name.contains('.') => btf.size(name),
            _ => btf.offset(name),
        };
        names
            .iter()
            .find_map(find)
            .with_context(|| format!("this kernel has no `{}`; Linux 6.1 or later is needed", names[0]))
    })?;
    let slots = |node_type| Some(8 + 8 * maple::pivots(node_type) as u32);
    let copied =
        [offsets.vma_start, offsets.vma_end, offsets.vma_mm, offsets.vma_flags, offsets.vma_page, offsets.vma_file];
    ensure!(
        btf.offset("maple_range_64.slot") == slots(maple::LEAF)
            && btf.offset("maple_arange_64.slot") == slots(maple::BRANCH_WITH_GAPS)
            && btf.constant("maple_leaf_64") == Some(maple::LEAF as u32)
            && btf.constant("maple_arange_64") == Some(maple::BRANCH_WITH_GAPS as u32)
            && copied.iter().all(|&offset| (offset as usize) < size_of::<maple::Node>()),
        "this kernel keeps its memory mappings in a way that this version of profiler cannot read; upgrade profiler"
    );
    let tracepoints = btf.tracepoints().map(|(name, id)| (name.into(), id)).collect();
    Ok(KernelTypes { offsets, tracepoints, task_iterator: btf.function("bpf_iter_task") })
}
