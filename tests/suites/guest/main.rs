//! Tests that watch or change the whole machine (`-a`, sysctls, CPU hotplug), and so run only in the guests.

profiler_tests::guests_only!();

mod agent;
mod events;
mod machine;
mod names;
mod whole_host;
