//! Tests that need Debian's programs, such as perf, redis and Go, and so run on the host alone. They may profile only
//! processes and cgroups that they made.

mod agent;
mod allocators;
mod annotate;
mod browser;
mod claims;
mod compilers;
mod diff;
mod like_perf;
mod limits;
mod names;
mod native_builds;
mod open_waits;
mod page;
mod page_in_time;
mod pairs;
mod perf_data;
mod pprof;
mod real_programs;
mod soak;
mod storms;
mod svg;
mod time;
mod top;
mod top_ten;
mod true_calls;
mod unwind_worker;
mod viewers;
