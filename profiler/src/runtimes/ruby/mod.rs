//! CRuby, with and without YJIT.

mod collections;
mod names;
mod recognise;

use std::ops::Range;
use std::path::{Path, PathBuf};

use profiler_common::frame::ObjectId;
use profiler_common::runtimes::FrameKind;

use super::{Build, Description, Runtime};
use crate::binaries::image::Part;
use crate::profile::Frame;

pub struct Ruby;

impl Runtime for Ruby {
    fn name(&self) -> &'static str {
        "ruby"
    }

    fn kind(&self) -> FrameKind {
        FrameKind::RUBY
    }

    fn recognise(&self, file: &Part) -> Option<Build> {
        recognise::recognise(file)
    }

    fn name_frames(&self, description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
        names::name_frames(description, positions)
    }

    fn constants_of(&self, description: Description) -> Option<(ObjectId, Vec<Range<u64>>)> {
        names::constants_of(description)
    }

    /// `PREFIX/bin/ruby` is linked to `PREFIX/lib/libruby.so`. Debian's `ruby3.1` is linked to `libruby-3.1.so.3.1`.
    fn files_of(&self, program: &Path) -> Vec<PathBuf> {
        let Some(version) = program.file_name().and_then(|name| name.to_str()?.strip_prefix("ruby")) else {
            return Vec::new();
        };
        let debians = format!("../lib/{}-linux-gnu/libruby-{version}.so.{version}", std::env::consts::ARCH);
        ["../lib/libruby.so", &debians].map(|library| program.with_file_name(library)).into()
    }

    fn generates_code(&self, file_name: &str) -> bool {
        file_name.starts_with("libruby") || file_name == "ruby"
    }
}
