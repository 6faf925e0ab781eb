//! Resident memory by the stack that first touched it.

use anyhow::{Result, ensure};
use profiler_common::sources::memory::{CHECKS, FILTER_WORDS};

use super::{Check, Description, Lack, Part, Request};
use crate::bpf::{self, Needs};
use crate::profile::{Column, Kind};

/// Samples that the kernel side has room for beyond the limit, which is what can be taken before userspace has thinned them out.
const SPARE_SAMPLES: u32 = 32_768;

/// The tracepoints that tell of copied pages, with their programs. A kernel without migration or huge pages lacks some.
const MOVES: [(&str, &str); 6] = [
    ("mm_migrate_pages", "migration_ended"),
    ("mm_migrate_pages_start", "migration_began"),
    ("remove_migration_pte", "copy_mapped"),
    ("remove_migration_pmd", "huge_copy_mapped"),
    ("mm_collapse_huge_page", "collapse_ended"),
    ("mm_collapse_huge_page_isolate", "collapse_began"),
];

pub const RESIDENT: Description = Description {
    name: Column::RESIDENT,
    unit: "bytes",
    needs,
    check: Some(Check { name: "memory", run: |_| check() }),
    always_takes_stacks: true,
    parts: &[Part::of_bytes(Column::RESIDENT, Kind::Level), Part::of_bytes(Column::RESIDENT_PEAK, Kind::Peak)],
    ..Description::DEFAULT
};

fn check() -> Result<String, Lack> {
    let lack = Lack { detail: "`memory` cannot read how this kernel describes pages", fix: "upgrade profiler" };
    check_kernel().map(|()| "`memory` can follow pages".into()).map_err(|_| lack)
}

/// Fails unless the kernel's structures have all that the programs read.
pub fn check_kernel() -> Result<()> {
    let at = bpf::kernel_types()?.offsets;
    let of_pages = [at.page_struct_shift, at.page_head, at.page_mapping, at.page_index, at.page_mappings];
    let of_counters = [at.counter_size, at.counter_parts, at.array_per_cpu];
    ensure!(
        !of_pages.contains(&0)
            && ![at.folio_whole_mappings, at.mm_resident].contains(&0)
            && (at.plain_counts_size != 0 || !of_counters.contains(&0)),
        "this kernel describes its pages in a way that this version of profiler cannot read; upgrade profiler"
    );
    Ok(())
}

fn needs(request: &Request, needs: &mut Needs) {
    let has = |tracepoint| bpf::kernel_types().is_ok_and(|types| types.tracepoint(tracepoint).is_ok());
    needs
        .setting("RESIDENT", &request.spans[0].number)
        .map("SAMPLES", request.memory_samples + SPARE_SAMPLES)
        .map("SAMPLE_CHECKS", CHECKS)
        .map("SAMPLED_PAGES", FILTER_WORDS)
        .program("check_samples")
        .program("list_usage")
        .raw_tracepoint("mm_page_free", "page_freed")
        .raw_tracepoint("mm_page_alloc", "page_allocated")
        .tracepoint("sched_process_exit", "holder_ended")
        .tracepoint("signal_generate", "signal_sent")
        .tracepoint("mark_victim", "victim_marked");
    // The change that gave `sched_process_exit` this argument also moved it to before the process's memory goes.
    if request.config.offsets.exit_of_group == 0 {
        needs.tracepoint("rss_stat", "usage_changed");
    }
    for (tracepoint, program) in MOVES.into_iter().filter(|(tracepoint, _)| has(tracepoint)) {
        needs.raw_tracepoint(tracepoint, program);
    }
}
