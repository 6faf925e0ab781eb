//! Refuses to build in a checkout whose eBPF objects do not match their sources. A packaged crate has no such sources.

#[path = "build/digest.rs"]
mod digest;

use std::path::Path;

fn main() {
    // Cargo runs this in the package's folder.
    let checkout = Path::new("..");
    println!("cargo::rerun-if-changed=build.rs");
    if !checkout.join("profiler-ebpf/Cargo.toml").exists() {
        return;
    }
    for path in digest::SOURCES.into_iter().chain([digest::RECORD]) {
        println!("cargo::rerun-if-changed=../{path}");
    }
    match digest::is_current(checkout) {
        Ok(true) => {}
        Ok(false) => println!("cargo::error=profiler/objects does not match the eBPF sources; run `cargo xtask ebpf`"),
        Err(error) => println!("cargo::error=cannot read the eBPF sources: {error}"),
    }
}
