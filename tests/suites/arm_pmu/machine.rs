//! What other tests may take for granted about the arm64 guest.

use std::fs;

#[test]
fn its_pmu_offers_cycles_and_instructions() {
    let mut pmus = fs::read_dir("/sys/bus/event_source/devices").unwrap().map(|entry| entry.unwrap());
    let core = pmus.find(|pmu| pmu.file_name().to_string_lossy().starts_with("armv8")).expect("a core PMU");
    for event in ["cpu_cycles", "inst_retired"] {
        assert!(core.path().join("events").join(event).exists(), "{event}");
    }
}
