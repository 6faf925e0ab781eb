//! Unwind tables for the kernel side: built from a file's `.eh_frame`, once however many processes map it.

mod rules;
mod space;
mod store;
pub(super) mod table;

pub use store::Store;
pub(super) use table::is_of_this_machine;
