//! What the end-to-end suites share. Everything here panics on failure, which fails the calling test.

mod agent;
mod capture;
mod cgroup;
mod container;
mod guest;
mod live;
pub mod memory;
mod names;
mod perf_report;
mod process;
mod profile;
pub mod runtimes;
pub mod services;
pub mod soak;
pub mod sources;
mod stacks;
mod test_pmu;
pub mod time;
mod verifier;
pub mod waits;

pub use agent::{Agent, Answer, Metrics, http_get};
pub use capture::{Run, capture, profiler, profiler_path, workload, workload_folder};
pub use cgroup::Cgroup;
pub use container::Container;
pub use guest::{guest_name, in_guest, require_guest};
pub use live::{Gated, Live};
pub use names::{check_container, record_command};
pub use perf_report::{perf_in, perf_report, read_perf_data};
pub use process::{Guard, free_port, wait_for_port, wait_until};
pub use profile::{Profile, Stack, assert_near, assert_same_share};
pub use stacks::{check_go_switches, check_no_tables};
pub use test_pmu::{Delivered, TestPmu};
pub use verifier::most_steps;
