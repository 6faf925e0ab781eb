//! The tests that need more programs than a guest has.

mod builds;
mod late_tables;
mod lifetimes;
mod memory;
mod outputs;
mod services;
