//! The saved form: a gzipped pprof file that also holds the rest of the profile.

mod proto;
mod write;

pub use write::write;
