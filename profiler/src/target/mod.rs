//! What is to be profiled: commands, processes, cgroups and containers.

pub mod container;
