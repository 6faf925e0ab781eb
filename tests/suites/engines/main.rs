//! Real container engines, and the agent's image and unit, in a guest that systemd has booted.
//!
//! The working folder has `deploy`, `docs` and `target/dist` as a checkout does, and in `container` the files of an image with Python.

profiler_tests::guests_only!();

mod containers;
mod deployed;
mod shop;
