//! The programs, in one file for each source. A source says when a value arises, and leaves stacks to `walk`.

mod block;
mod function;
mod lock;
mod memory;
mod overflow;
mod scheduler;
mod syscall;
mod wall;

// These serve several sources.
mod counters;
mod membership;
mod processes;
mod spans;
mod sweep;
mod symbols;
mod turns;
