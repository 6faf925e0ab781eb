//! Python and Java stacks. Each test runs on every build that `cargo xtask test` has installed. Those outside `on_host`
//! also run in guests, on Debian's builds.

mod both;
mod java;
mod on_host;
mod python;
mod sources;
