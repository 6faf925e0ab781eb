//! Telling a throw-away guest from a real machine.

use std::{fs, process};

/// The name of the guest that this is, such as `arm64-6.12`, which `cargo xtask` puts on the kernel's command line.
pub fn guest_name() -> Option<String> {
    let arguments = fs::read_to_string("/proc/cmdline").ok()?;
    arguments.split_whitespace().find_map(|word| word.strip_prefix("profiler.guest=")).map(str::to_owned)
}

/// Whether tests may change the whole machine.
pub fn in_guest() -> bool {
    guest_name().is_some()
}

/// Ends the process with a failure unless it runs in a guest.
pub extern "C" fn require_guest() {
    if !in_guest() {
        eprintln!("error: these tests change the whole machine, so they run only in a guest; use `cargo xtask test`");
        process::exit(1);
    }
}

/// Makes a suite fail before `main` outside a guest, so that no test in it can forget the check.
#[macro_export]
macro_rules! guests_only {
    () => {
        #[used]
        #[unsafe(link_section = ".init_array")]
        static REQUIRE_GUEST: extern "C" fn() = $crate::require_guest;
    };
}
