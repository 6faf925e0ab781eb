//! What the eBPF programs and userspace share: memory layouts, and the pure logic that the kernel side runs, kept
//! here so that ordinary unit tests cover it. This crate is internal to `profiler` and promises no stable interface.

#![cfg_attr(not(test), no_std)]

pub mod bucket;
pub mod config;
pub mod frame;
pub mod hash;
pub mod maple;
pub mod memory_level;
pub mod offsets;
pub mod probe;
pub mod records;
pub mod remote;
pub mod runtimes;
pub mod slices;
pub mod sources;
pub mod tables;
pub mod threads;
pub mod unwind;

/// Settings that make a property test repeatable.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
