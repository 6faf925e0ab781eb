//! Attaching the programs that a capture needs, besides those on its events, and no others.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use profiler_common::config::{NO_SOURCE, filter};

use super::layout::Layout;
use super::plan::Latency;
use crate::bpf::Kernel;
use crate::symbols::{self, Binary, Root};

/// Attaches to tracepoints. A span's end comes first, so that no start is left open.
pub fn tracepoints(kernel: &mut Kernel, layout: &Layout) -> Result<()> {
    let config = &kernel.config;
    let follows_processes = config.filter == filter::PROCESSES;
    let waits = config.runq != NO_SOURCE || config.offcpu != NO_SOURCE;
    let syscalls = layout.has(|latency| matches!(latency, Latency::Syscall(_)));
    let wanted = [
        ("fork", "sched_process_fork", follows_processes),
        ("exec", "sched_process_exec", follows_processes || config.stacks != 0),
        ("task_freed", "sched_process_free", waits || syscalls),
        ("switch", "sched_switch", waits || config.books != 0),
        ("moved", "cgroup_attach_task", config.books != 0),
        ("wakeup", "sched_wakeup", waits),
        ("wakeup_new", "sched_wakeup_new", config.runq != NO_SOURCE),
        ("syscall_left", "sys_exit", syscalls),
        ("syscall_entered", "sys_enter", syscalls),
        ("request_done", "block_rq_complete", config.block != NO_SOURCE),
        ("request_made", "block_getrq", config.block != NO_SOURCE),
    ];
    for (program, tracepoint, _) in wanted.into_iter().filter(|&(.., wanted)| wanted) {
        kernel.object.attach(program, tracepoint)?;
    }
    kernel.object.done_attaching();
    Ok(())
}

/// Probes each timed function, in every different file that one of `pids` has at its path. With no processes the path
/// is our own.
pub fn functions(kernel: &mut Kernel, layout: &Layout, pids: &[u32]) -> Result<()> {
    for (source, latency) in &layout.spans {
        let Latency::Function { path, symbol } = latency else { continue };
        let (mut identifier, mut files) = (kernel.identifier()?, std::collections::BTreeMap::new());
        let path = std::path::absolute(path)?;
        for root in pids.iter().filter_map(|&pid| Root::of_process(pid).ok()).chain(pids.is_empty().then(Root::host)) {
            let Ok(file) = root.open(&path) else { continue };
            // Two containers of one image share the inode behind their overlays, and a probe is on the inode.
            let binary = |file| Arc::new(Binary::new(file, path.to_string_lossy().into(), Some(Arc::new(root))));
            files.entry(identifier.identify(&file)).or_insert_with(|| binary(file));
        }
        ensure!(!files.is_empty(), "the target has no file {}; write the path as its processes see it", path.display());
        for binary in files.values() {
            let offset = symbols::find_function(binary, symbol)?;
            let opened = format!("/proc/self/fd/{}", binary.file().as_raw_fd());
            kernel
                .object
                .attach_function(Path::new(&opened), offset, *source)
                .with_context(|| format!("cannot time {symbol}"))?;
        }
    }
    Ok(())
}
