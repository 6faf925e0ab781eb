//! Unwind tables for the kernel side: built once for a file, however many processes map it.

mod snapshot;
mod space;
mod store;
pub(super) mod table;

pub use snapshot::{Snapshot, Walked};
pub use store::Store;
pub(super) use table::is_of_this_machine;
