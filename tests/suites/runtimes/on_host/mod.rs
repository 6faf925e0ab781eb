//! The tests that need more programs than a guest has.

mod barriers;
mod builds;
mod dropped_pages;
mod late_tables;
mod lifetimes;
mod memory;
mod outputs;
mod services;
mod soak;
