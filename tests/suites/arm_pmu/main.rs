//! Tests on the kernel's real Arm PMU driver, over the counters that QEMU emulates in the arm64 guest.

profiler_tests::guests_only!();

mod groups;
mod machine;
