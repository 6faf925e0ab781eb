//! Tests on the test PMU, a kernel module that only the x86-64 guests load.

profiler_tests::guests_only!();

mod module;
mod names;
mod pairs;
mod precision;
mod skid;
mod verifier;
mod weights;
