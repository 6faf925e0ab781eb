//! What the kernel offers to the programs: helpers, tasks and saved registers.

pub mod arch;
pub mod futex;
#[cfg(not(feature = "remote"))]
pub mod page;
#[cfg(not(feature = "remote"))]
pub mod resident_size;
pub mod scheduler_clock;
pub mod sys;
pub mod task;
