//! Where results go: the maps, the rows and histograms in them, and the ring.

pub mod maps;
pub mod ring;
pub mod sums;
pub mod threads;
