//! An eBPF profiler for whole containers. The product is the `profiler` binary; this library only hosts it.

mod agent;
mod binaries;
mod bpf;
mod capture;
mod cli;
mod clock_time;
mod denial;
mod descriptors;
mod event;
mod event_loop;
mod formats;
mod heap;
mod history;
mod http;
mod naming;
mod perf;
mod profile;
mod proportion;
mod runtimes;
mod scope;
mod sources;
#[cfg(test)]
mod stages;
mod sync;
mod text;
mod units;
mod usage;
mod views;

#[doc(hidden)]
pub use cli::command;
pub use cli::main;

/// Settings that make a property test repeatable.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
