//! What the kernel offers to the programs: helpers, tasks and saved registers.

pub mod arch;
pub mod futex;
pub mod scheduler_clock;
pub mod sys;
pub mod task;
