//! The measurements behind `docs/performance.md`. `cargo xtask bench` builds and runs this; it prints Markdown.
//!
//! Each figure stands beside a peer's from the same run, with the rounds of the two interleaved.

#[allow(dead_code, reason = "the page's tests use the rest")]
#[path = "../suites/host/browser.rs"]
mod browser;
mod budget;
mod emulated;
mod measure;
mod memory;
mod realistic;
mod receivers;
mod runtimes;
mod sampling;
mod scale;
mod servers;
mod slices;
mod switches;
mod waits;
mod watch;

const ON_THE_HOST: [(&str, fn()); 20] = [
    ("host", realistic::alone),
    ("storms", budget::storms),
    ("bystanders", budget::bystanders),
    ("sample", sampling::time_per_sample),
    ("start", sampling::start_up),
    ("derive", sampling::deriving_rules),
    ("redis", servers::record_redis),
    ("serve", servers::serve_redis),
    ("runq", switches::run_queue),
    ("switch", switches::group_reads),
    ("wall", waits::wall_time),
    ("threads", waits::threads),
    ("memory", memory::all),
    ("crowd", scale::crowd),
    ("growth", scale::growth),
    ("idle", scale::idle_containers),
    ("page", scale::page),
    ("slices", slices::all),
    ("frames", runtimes::time_per_frame),
    ("services", runtimes::services),
];
const IN_GUESTS: [(&str, fn()); 3] =
    [("otel", realistic::beside_otel), ("instructions", emulated::instructions), ("maps", emulated::map_memory)];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let rows = if profiler_tests::in_guest() { &IN_GUESTS[..] } else { &ON_THE_HOST };
    for (name, run) in rows.iter().filter(|(name, _)| wanted.iter().any(|wanted| wanted == name)) {
        println!("\n## {name}\n");
        run();
    }
}
