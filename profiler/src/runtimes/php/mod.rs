//! PHP, as a command, as php-fpm, or as a module of a web server.

mod names;
mod recognise;

use profiler_common::runtimes::FrameKind;

use super::{Build, Description, Runtime};
use crate::binaries::image::Part;
use crate::profile::Frame;

pub struct Php;

impl Runtime for Php {
    fn name(&self) -> &'static str {
        "php"
    }

    fn kind(&self) -> FrameKind {
        FrameKind::PHP
    }

    fn recognise(&self, file: &Part) -> Option<Build> {
        recognise::recognise(file)
    }

    fn name_frames(&self, description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
        names::name_frames(description, positions)
    }

    fn generates_code(&self, file_name: &str) -> bool {
        file_name.starts_with("libphp") || file_name.starts_with("php") && !file_name.ends_with(".so")
    }
}
