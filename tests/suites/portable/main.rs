//! Tests that run on the host and in every guest. They may use only our workloads and busybox applets, and may
//! profile only processes and cgroups that they made.

mod agent;
mod attribution;
mod breakpoints;
mod events;
mod failures;
mod functions;
mod harness;
mod latency;
mod locks;
mod memory;
mod names;
mod native_frames;
mod promises;
mod report;
mod standalone;
mod symbol_worker;
mod time;
mod waits;
