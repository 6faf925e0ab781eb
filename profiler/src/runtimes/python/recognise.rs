//! Telling whether a file holds CPython, and which version.

use object::elf::STT_OBJECT;
use profiler_common::runtimes::python::{Layout, calls};

use super::layout;
use super::versions::{self, Counter};
use crate::binaries::image::{Part, RawSymbol};
use crate::runtimes::{Build, evaluator, symbols};

const KNOWN: &str = "CPython 3.9 to 3.14 is known";

/// From 3.11 the version is exported. Each of these is exported from the version beside it on.
const FIRST_EXPORTS: [(&str, u8, u8); 6] = [
    ("Py_NewRef", 3, 10),
    ("PyFrame_GetBack", 3, 9),
    ("PyCode_NewWithPosOnlyArgs", 3, 8),
    ("PyContext_New", 3, 7),
    ("_PyEval_EvalFrameDefault", 3, 6),
    ("PyString_FromString", 2, 7),
];

/// `PY_VERSION_HEX`.
#[derive(Clone, Copy)]
struct Version {
    major: u8,
    minor: u8,
    /// The micro version, and the release level with its serial number.
    rest: Option<[u8; 2]>,
}

impl Version {
    fn at(file: &Part, address: u64) -> Option<Self> {
        let [level, micro, minor, major] = *file.at(address)?.first_chunk()?;
        Some(Self { major, minor, rest: Some([micro, level]) })
    }

    /// Layouts still change in alphas and betas.
    fn is_early(self) -> bool {
        self.rest.is_some_and(|[_, level]| level < 0xc0)
    }

    fn title(self) -> String {
        let rest = self.rest.map(|[micro, level]| match level >> 4 {
            0xf => format!(".{micro}"),
            0xc => format!(".{micro}rc{}", level & 15),
            _ => format!(".{micro}{level:x}"),
        });
        format!("Python {}.{}{}", self.major, self.minor, rest.unwrap_or_default())
    }
}

pub fn recognise(file: &Part) -> Option<Build> {
    // A program that has Python built in need export nothing, but `_PyRuntime` is a large object in a section of its own.
    let is_large = |symbol: &RawSymbol| symbol.kind == STT_OBJECT && symbol.size >= 512;
    let [runtime, evaluate] = symbols::defined(file, ["_PyRuntime", "PyEval_EvalCode"], is_large);
    let section = file.headers.section(".PyRuntime").map(|section| section.addresses.start);
    let runtime = runtime.map(|symbol| symbol.address).or(section);
    if runtime.is_none() && evaluate.is_none() {
        return None;
    }
    let names = ["Py_Version", "_PyEval_EvalFrameDefault", "_Py_ForgetReference"];
    let [version, evaluator, traces_references] = symbols::defined(file, names, |_| true);
    let offsets = runtime.and_then(|address| file.at(address)).filter(|bytes| bytes.starts_with(layout::COOKIE));
    // Otherwise it is a program that only has a copy of one of the library's variables.
    evaluate.or(evaluator).map(drop).or(section.map(drop))?;

    let address = runtime.filter(|_| offsets.is_some()).map(|runtime| runtime + 8).or(version.map(|it| it.address));
    let Some(version) = address.and_then(|address| Version::at(file, address)).or_else(|| by_exports(file)) else {
        return Some(Build::new("Python".into(), Err::<Layout, _>(format!("its version cannot be told; {KNOWN}"))));
    };
    let layout = match (version.major, version.minor, offsets) {
        _ if !crate::runtimes::native::is_of_this_machine(&file.headers) => Err("it is for another CPU".into()),
        _ if version.is_early() => Err(format!("it is an alpha or a beta; {KNOWN}")),
        (3, 9..=12, _) if traces_references.is_some() => Err("it was built with Py_TRACE_REFS".into()),
        (3, 9..=12, _) => Ok(layout::of_version(version.minor)),
        (3, 13..=14, Some(offsets)) => {
            layout::from_debug_offsets(version.minor, offsets).ok_or("its offsets are not plausible".into())
        }
        _ => Err(KNOWN.into()),
    };
    let layout = layout.and_then(|layout| place(file, layout, runtime, evaluator).ok_or("it lacks symbols".into()));
    let threading = if offsets.is_some_and(layout::is_free_threaded) { " (free-threaded)" } else { "" };
    Some(Build::new(version.title() + threading, layout))
}

fn by_exports(file: &Part) -> Option<Version> {
    let index =
        symbols::defined(file, FIRST_EXPORTS.map(|(name, ..)| name), |_| true).iter().position(Option::is_some)?;
    Some(Version { major: FIRST_EXPORTS[index].1, minor: FIRST_EXPORTS[index].2, rest: None })
}

/// Adds to `layout` the positions in this file.
fn place(file: &Part, mut layout: Layout, runtime: Option<u64>, evaluator: Option<RawSymbol>) -> Option<Layout> {
    layout.interpreters = symbols::position(file, runtime?.wrapping_add(layout.interpreters));
    if layout.calls == calls::BY_EVALUATOR {
        let RawSymbol { address, size, .. } = evaluator?;
        layout.evaluator = evaluator::place(file, address..address.checked_add(size)?);
    }
    if matches!(layout.minor, 12 | 13) {
        match (layout.minor, versions::find_counter(file, layout.code_version)) {
            (12, Some(Counter::Global(address))) => layout.code_counter = symbols::position(file, address),
            (13, Some(Counter::Member(offset))) => layout.interpreter_counter = offset,
            // The walk then reads each function's version, which takes longer.
            _ => {}
        }
    }
    Some(layout)
}
