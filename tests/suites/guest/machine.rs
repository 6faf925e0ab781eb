//! What other tests may take for granted about a guest.

use std::fs;
use std::path::Path;

use profiler_tests::Cgroup;

#[test]
fn it_has_loop_devices_and_overlayfs_but_no_mounted_tracefs() {
    assert!(Path::new("/dev/loop0").exists());
    assert!(fs::read_to_string("/proc/filesystems").unwrap().contains("overlay"));
    assert!(!fs::read_to_string("/proc/mounts").unwrap().contains("tracefs"));
}

#[test]
fn perf_event_is_in_the_cgroup_hierarchy_that_was_asked_for() {
    assert_eq!(Cgroup::is_v1(), fs::read_to_string("/proc/cmdline").unwrap().contains("profiler.cgroup=v1"));
}
