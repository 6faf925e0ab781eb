//! Tests that watch or change the whole machine (`-a`, sysctls, CPU hotplug) or need a stock kernel, and so run only in
//! the guests.

profiler_tests::guests_only!();

mod agent;
mod events;
mod harm;
mod machine;
mod memory;
mod moves;
mod names;
mod whole_host;
