//! Where the running kernel keeps the members of its structures that the programs read.

macro_rules! offsets {
    ($($name:ident = $($path:literal)|+,)*) => {
        /// Byte offsets of members of kernel structures, from the running kernel's BTF.
        #[repr(C)]
        #[derive(Clone, Copy, Default)]
        #[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
        pub struct Offsets {
            $(pub $name: u32,)*
        }

        impl Offsets {
            /// Fills every field from `find`, which gets the names that the member has had, as `type.member`.
            pub fn resolve<E>(mut find: impl FnMut(&[&str]) -> Result<u32, E>) -> Result<Self, E> {
                Ok(Self { $($name: find(&[$($path),+])?,)* })
            }
        }
    };
}

// An empty name marks a member that a kernel may lack; its offset is then 0. `[NAME]` indexes an array of pointers by
// a kernel enum. A structure's name alone stands for its size.
offsets! {
    task_state = "task_struct.__state",
    task_flags = "task_struct.flags",
    task_tid = "task_struct.pid",
    task_tgid = "task_struct.tgid",
    task_comm = "task_struct.comm",
    task_mm = "task_struct.mm",
    task_fs = "task_struct.fs",
    task_cgroups = "task_struct.cgroups",
    task_leader = "task_struct.group_leader",
    task_pid = "task_struct.thread_pid",
    task_start = "task_struct.start_time",
    task_exec_id = "task_struct.self_exec_id",
    task_sleeps = "task_struct.nvcsw",
    task_preemptions = "task_struct.nivcsw",
    task_cpu = "task_struct.thread_info.cpu",
    task_on_cpu = "task_struct.on_cpu" | "",
    task_ran_until = "task_struct.se.exec_start",
    task_arrived = "task_struct.sched_info.last_arrival" | "",
    task_queued = "task_struct.sched_info.last_queued" | "",
    task_fair_queue = "task_struct.se.cfs_rq" | "",
    fair_queue_cpu = "cfs_rq.rq" | "",
    cpu_clock = "rq.clock",
    cpu_task_clock = "rq.clock_task",
    task_parent = "task_struct.real_parent",
    task_events = "task_struct.perf_event_ctxp[perf_sw_context]" | "task_struct.perf_event_ctxp",
    task_thread_pointer = "task_struct.thread.fsbase" | "task_struct.thread.uw.tp_value",
    task_signal = "task_struct.signal",
    signal_live = "signal_struct.live.counter",
    pid_level = "pid.level",
    pid_numbers = "pid.numbers",
    set_v2 = "css_set.dfl_cgrp",
    set_v1 = "css_set.subsys[perf_event_cgrp_id]" | "",
    css_cgroup = "cgroup_subsys_state.cgroup",
    cgroup_parent = "cgroup.self.parent",
    cgroup_node = "cgroup.kn",
    cgroup_root = "cgroup.root",
    node_id = "kernfs_node.id",
    node_name = "kernfs_node.name",
    mm_tree = "mm_struct.mm_mt.ma_root",
    mm_vdso = "mm_struct.context.vdso",
    mm_changes = "mm_struct.mm_lock_seq" | "",
    mm_code = "mm_struct.start_code",
    mm_code_end = "mm_struct.end_code",
    mm_code_pages = "mm_struct.exec_vm",
    mm_stack = "mm_struct.start_stack",
    vma_start = "vm_area_struct.vm_start",
    vma_end = "vm_area_struct.vm_end",
    vma_mm = "vm_area_struct.vm_mm",
    vma_flags = "vm_area_struct.vm_flags",
    vma_page = "vm_area_struct.vm_pgoff",
    vma_file = "vm_area_struct.vm_file",
    file_inode = "file.f_inode",
    file_path = "file.f_path",
    inode_sb = "inode.i_sb",
    inode_number = "inode.i_ino",
    inode_generation = "inode.i_generation",
    inode_size = "inode.i_size",
    inode_mtime_s = "inode.i_mtime_sec" | "inode.__i_mtime.tv_sec" | "inode.i_mtime.tv_sec",
    inode_mtime_ns = "inode.i_mtime_nsec" | "inode.__i_mtime.tv_nsec" | "inode.i_mtime.tv_nsec",
    dentry_parent = "dentry.d_parent",
    dentry_name = "dentry.d_name.name",
    fs_root = "fs_struct.root",
    mount_inner = "mount.mnt",
    mount_root = "mount.mnt.mnt_root",
    mount_parent = "mount.mnt_parent",
    mount_point = "mount.mnt_mountpoint",
    sample_flags = "perf_sample_data.sample_flags",
    sample_weight = "perf_sample_data.weight",
    sample_source = "perf_sample_data.data_src",
    request_bio = "request.bio" | "",
    request_queue = "request.q" | "",
    bio_next = "bio.bi_next",
    bio_group = "bio.bi_blkg" | "",
    group_css = "blkcg_gq.blkcg" | "",
    page_shift = "PAGE_SHIFT",
    page_struct_shift = "STRUCT_PAGE_SHIFT" | "",
    page_head = "page.compound_head" | "page.compound_info" | "",
    page_mapping = "folio.mapping" | "",
    page_index = "folio.index" | "",
    page_mappings = "page._mapcount" | "",
    folio_whole_mappings = "folio._entire_mapcount" | "folio._compound_mapcount" | "folio._total_mapcount" | "",
    folio_mappings = "folio._large_mapcount" | "",
    folio_pages_mapped = "folio._nr_pages_mapped" | "",
    mm_users = "mm_struct.mm_users",
    mm_resident = "mm_struct.rss_stat" | "",
    plain_counts_size = "mm_rss_stat" | "",
    counter_size = "percpu_counter" | "",
    counter_count = "percpu_counter.count" | "",
    counter_parts = "percpu_counter.counters" | "",
    array_per_cpu = "bpf_array.pptrs" | "",
    exit_of_group = "trace_event_raw_sched_process_exit.group_dead" | "",
}
