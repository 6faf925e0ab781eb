//! CPython.

mod layout;
mod lines;
mod names;
mod recognise;
mod source;
mod versions;

use std::path::{Path, PathBuf};

use profiler_common::runtimes::FrameKind;
use profiler_common::runtimes::python::FIRST_QUALIFIED;

use super::{Build, Description, Runtime, SourceFile};
use crate::binaries::image::Part;
use crate::profile::{Frame, Place};

pub struct Python;

impl Runtime for Python {
    fn name(&self) -> &'static str {
        "python"
    }

    fn kind(&self) -> FrameKind {
        FrameKind::PYTHON
    }

    fn recognise(&self, file: &Part) -> Option<Build> {
        recognise::recognise(file)
    }

    fn name_frames(&self, description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
        names::name_frames(description, positions)
    }

    fn is_own(&self, frame: &Frame) -> bool {
        let is_python = |name: &str| name.trim_start_matches("lib").starts_with("python");
        matches!(&frame.place, Place::File { module, .. } if is_python(module.file_name()))
            || frame.symbols.iter().any(|symbol| symbol.name.trim_start_matches('_').starts_with("Py"))
    }

    fn source_of(&self, description: Description) -> Option<PathBuf> {
        let code = names::Code::read(description).filter(|code| code.minor < FIRST_QUALIFIED.into())?;
        Some(PathBuf::from(code.file)).filter(|path| path.is_absolute())
    }

    fn read_source(&self, text: &str) -> Option<Box<dyn SourceFile>> {
        Some(Box::new(source::Scopes::of(text)))
    }

    /// `PREFIX/bin/python3.12` may be linked to `PREFIX/lib/libpython3.12.so.1.0`.
    fn files_of(&self, program: &Path) -> Vec<PathBuf> {
        let name = program.file_name().and_then(|name| name.to_str()).filter(|name| name.starts_with("python"));
        Vec::from_iter(name.map(|name| program.with_file_name(format!("../lib/lib{name}.so.1.0"))))
    }
}

impl SourceFile for source::Scopes {
    fn supplement(&self, description: Description) -> Option<String> {
        let code = names::Code::read(description)?;
        self.prefix(&code.name, code.first_line).map(String::from)
    }
}
