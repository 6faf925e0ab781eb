//! The tests that need more programs than a guest has.

mod builds;
mod lifetimes;
mod outputs;
mod services;
