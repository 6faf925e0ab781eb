//! One frame of a stack: where the code is, and what it is called.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// An index into [`super::Profile::frames`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrameId(pub u32);

/// A machine frame, which stands for several functions where some were inlined.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub place: Place,
    /// Outermost first. Empty if no name was found.
    pub symbols: Vec<Symbol>,
}

/// Where a frame's code lives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// At a file offset. For a caller the offset lies inside the call instruction.
    File { module: Arc<Module>, offset: u64 },
    /// In the kernel. The address is not kept: it would give away the kernel's layout.
    Kernel,
    /// Generated code, an imported frame, or a marker such as [`Frame::TRUNCATED`].
    Elsewhere,
}

/// An executable or library.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    /// As its process saw it, or `[vdso]`.
    pub path: String,
    /// In lower-case hex.
    pub build_id: Option<String>,
}

/// A function, and the source position within it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Symbol {
    /// Demangled.
    pub name: Arc<str>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

impl Symbol {
    /// A function with no source position.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), file: None, line: None }
    }
}

impl Frame {
    /// The root of a stack that could not be followed to its real root.
    pub const TRUNCATED: &str = "[truncated]";
    /// The only frame of a row that holds what no sample carried.
    pub const UNSAMPLED: &str = "[unsampled]";
    /// The only frame of a row whose samples lost their stacks.
    pub const TABLE_FULL: &str = "[table full]";

    /// A frame that is only a name.
    pub fn marker(name: &str) -> Self {
        Self { place: Place::Elsewhere, symbols: vec![Symbol::named(name)] }
    }
}
