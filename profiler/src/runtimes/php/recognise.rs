//! Telling whether a file holds PHP, and which version.

use profiler_common::runtimes::php::Layout;

use crate::binaries::image::{Part, RawSymbol};
use crate::runtimes::{Build, evaluator, native, symbols};

const KNOWN: &str = "PHP 8.1 to 8.5 is known";

/// No variable has the version, but every build has this header, which ends in it.
const HEADER: &[u8] = b"X-Powered-By: PHP/";

/// The offset of `global_request_time` in `sapi_globals`, where it follows a `struct stat`.
const REQUEST_TIME: u64 = 296 + size_of::<libc::stat>() as u64;

pub fn recognise(file: &Part) -> Option<Build> {
    let [evaluate, globals, per_thread] =
        symbols::exported(file, ["execute_ex", "executor_globals", "executor_globals_offset"]);
    let (evaluate, _) = evaluate.zip(globals.or(per_thread))?;
    let Some(version) = file.headers.section(".rodata").and_then(|data| version_in(data.of(file.bytes()))) else {
        return Some(Build::new("PHP".into(), Err::<Layout, _>(format!("its version cannot be told; {KNOWN}"))));
    };
    let layout = match (of_version(version), globals) {
        _ if !native::is_of_this_machine(&file.headers) => Err("it is for another CPU".into()),
        (None, _) => Err(KNOWN.into()),
        (_, None) => Err("it is a thread-safe build".into()),
        (Some(layout), Some(globals)) => place(file, layout, globals, evaluate).ok_or("it lacks unwind tables".into()),
    };
    Some(Build::new(format!("PHP {version}"), layout))
}

fn version_in(data: &[u8]) -> Option<&str> {
    let rest = &data[memchr::memmem::find(data, HEADER)? + HEADER.len()..];
    let len = rest.iter().take(32).position(|&byte| !byte.is_ascii_graphic())?;
    str::from_utf8(&rest[..len]).ok()
}

/// Here [`Layout::innermost`] is still an offset in `executor_globals`. A series keeps its layout, since extensions rely on that.
fn of_version(version: &str) -> Option<Layout> {
    let (innermost, function_length, function_opcodes, function_file) = match version.get(..4)? {
        "8.1." => (488, 68, 72, 144),
        "8.2." => (488, 80, 88, 152),
        "8.3." => (488, 76, 80, 144),
        "8.4." => (488, 96, 104, 168),
        "8.5." => (512, 96, 104, 168),
        _ => return None,
    };
    // Until a series has its first release candidate, its layout still changes.
    let is_early = version[4..].strip_prefix('0').is_some_and(|rest| !rest.is_empty() && !rest.starts_with("RC"));
    (!is_early).then(|| Layout { innermost, function_length, function_opcodes, function_file, ..Layout::default() })
}

/// Adds to `layout` the positions in this file.
fn place(file: &Part, layout: Layout, globals: RawSymbol, evaluate: RawSymbol) -> Option<Layout> {
    let function = evaluate.address..evaluate.address.checked_add(evaluate.size)?;
    // In Apache's module a subrequest has the time of its main request.
    let [server, apache] = symbols::exported(file, ["sapi_globals", "php_module"]);
    let request_time = server.filter(|_| apache.is_none()).map(|server| server.address.wrapping_add(REQUEST_TIME));
    Some(Layout {
        request_time: request_time.map_or(0, |address| symbols::position(file, address)),
        innermost: symbols::position(file, globals.address.wrapping_add(layout.innermost)),
        evaluator_body: symbols::position(file, evaluator::body(file, &function)?),
        evaluator: evaluator::place(file, function),
        ..layout
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_released_series_have_a_layout() {
        let has_layout = |header: &str| version_in(header.as_bytes()).and_then(of_version).is_some();
        for version in ["8.1.0", "8.2.37", "8.3.6-1ubuntu2", "8.5.0RC3", "8.4.10"] {
            assert!(has_layout(&format!("text\0X-Powered-By: PHP/{version}\0")), "{version}");
        }
        for version in ["8.0.30", "8.6.1", "8.10.1", "8.5.0beta1", "8.4.0-dev", "8", "8.€", ""] {
            assert!(!has_layout(&format!("X-Powered-By: PHP/{version}\0")), "{version}");
        }
    }
}
