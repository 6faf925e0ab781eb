//! The stacks of the runtimes. Each test runs on every build that `cargo xtask test` has installed. Those outside `on_host`
//! also run in guests, on Debian's builds.

mod alike;
mod java;
mod node;
mod on_host;
mod python;
mod sources;
mod waits;
mod woven;
