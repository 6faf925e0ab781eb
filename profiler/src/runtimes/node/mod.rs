//! Node.js, whose JavaScript runs on V8.

mod collections;
mod names;
mod recognise;

use std::path::{Path, PathBuf};

use profiler_common::runtimes::FrameKind;

use super::{Build, Description, Runtime};
use crate::binaries::image::Part;
use crate::profile::Frame;

/// What the names of the native functions of V8, of Node.js and of its event loop contain.
const OWN_NAMES: [&str; 8] =
    ["v8::", "v8impl::", "Builtins_", "node::", "napi_", "uv_", "heap::base::", "PushAllRegisters"];

pub struct Node;

impl Runtime for Node {
    fn name(&self) -> &'static str {
        "node"
    }

    fn kind(&self) -> FrameKind {
        FrameKind::NODE
    }

    fn recognise(&self, file: &Part) -> Option<Build> {
        recognise::recognise(file)
    }

    fn name_frames(&self, description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
        names::name_frames(description, positions)
    }

    /// The official builds have OpenSSL, zlib and ICU in the same file, and those are libraries like any other.
    fn is_own(&self, frame: &Frame) -> bool {
        frame.symbols.first().is_none_or(|symbol| OWN_NAMES.iter().any(|part| symbol.name.contains(part)))
    }

    /// Distributions keep it in `libnode.so`, with the number of its ABI.
    fn files_of(&self, program: &Path) -> Vec<PathBuf> {
        let folders = ["../lib".into(), format!("../lib/{}-linux-gnu", std::env::consts::ARCH)];
        let libraries =
            recognise::ABIS.iter().flat_map(|abi| folders.iter().map(move |it| format!("{it}/libnode.so.{abi}")));
        libraries.filter(|_| program.ends_with("bin/node")).map(|library| program.with_file_name(library)).collect()
    }

    fn generates_code(&self, file_name: &str) -> bool {
        ["node", "nodejs"].contains(&file_name) || file_name.starts_with("libnode.so")
    }
}
