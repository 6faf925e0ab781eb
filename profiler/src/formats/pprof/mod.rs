//! The saved form: a gzipped pprof file that also holds the rest of the profile.

mod foreign;
mod head;
mod proto;
mod read;
mod slices;
mod write;

pub use head::Head;
pub use read::read;
pub use write::{TypeNames, unit_name, write, write_named};
