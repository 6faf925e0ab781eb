//! One frame of a stack: where the code is, and what it is called.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// An index into [`super::Profile::frames`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(transparent)]
pub struct FrameId(pub u32);

/// A machine frame, which stands for several functions where some were inlined.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub place: Place,
    /// Outermost first. Empty if no name was found.
    pub symbols: Vec<Symbol>,
    /// For code in a file that has no name: the offset at which its function begins, if that is known.
    pub function_start: Option<u64>,
    /// It is code of an interpreter or a virtual machine, not of the application that this runs.
    pub is_runtime: bool,
}

/// Where a frame's code lives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// At a file offset. For a caller the offset lies inside the call instruction.
    File { module: Arc<Module>, offset: u64 },
    /// In the kernel. The address is not kept: it would give away the kernel's layout.
    Kernel,
    /// In a function that a runtime runs, whether it interprets that or has compiled it.
    Managed(Language),
    /// Other machine code that no file backs.
    Generated,
    /// An imported frame, or a marker such as [`Frame::TRUNCATED`].
    Elsewhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Python,
    Java,
    Node,
    Ruby,
    Php,
}

impl Place {
    /// Those that [`Frame::kind`] tells all about.
    const PLAIN: &[(Self, &str)] = &[
        (Self::Managed(Language::Python), "python"),
        (Self::Managed(Language::Java), "java"),
        (Self::Managed(Language::Node), "node"),
        (Self::Managed(Language::Ruby), "ruby"),
        (Self::Managed(Language::Php), "php"),
        (Self::Generated, "generated"),
    ];

    /// Its kind, if there is no more to it than that.
    pub fn plain_kind(&self) -> Option<&'static str> {
        Self::PLAIN.iter().find(|(place, _)| place == self).map(|&(_, kind)| kind)
    }

    /// Whether it differs from `other` at most in its offset.
    pub fn has_file_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { module, .. }, Self::File { module: others, .. }) => module == others,
            _ => self == other,
        }
    }

    pub fn of_plain_kind(kind: &str) -> Option<Self> {
        Self::PLAIN.iter().find(|&&(_, own)| own == kind).map(|(place, _)| place.clone())
    }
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
    /// The line at which the function begins, or 0. It is known for Go, whose compiler measures a call's place from there.
    pub start_line: u32,
}

impl Module {
    /// The last part of the path.
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

impl Symbol {
    /// Line 0 stands for none.
    pub fn new(name: Arc<str>, file: Option<Arc<str>>, line: Option<u32>) -> Self {
        Self { name, file, line: line.filter(|&line| line > 0), start_line: 0 }
    }

    /// A function with no source position.
    pub fn named(name: &str) -> Self {
        Self::new(name.into(), None, None)
    }
}

impl Frame {
    /// The root of a stack that could not be followed to its real root.
    pub const TRUNCATED: &str = "[truncated]";
    /// The only frame of a row that holds what a counter counted after the last sample of a thread or cgroup.
    pub const UNSAMPLED: &str = "[unsampled]";
    /// The only frame of a row whose samples lost their stacks.
    pub const TABLE_FULL: &str = "[table full]";
    /// Stands before the leaf of a precise sample whose function was no longer on the stack at the interrupt. The
    /// frames before it are those of the interrupt, and may not be the leaf's callers.
    pub const SKID: &str = "[skid]";
    /// The leaves of wall time, in the order of `profiler_common::threads::state`.
    pub const STATES: [&str; 3] = ["[running]", "[runnable]", "[blocked]"];
    /// The only frame of the row that stands for threads which wait for work.
    pub const IDLE: &str = "[idle]";
    /// What outputs call a frame with neither a name nor a file.
    pub const UNKNOWN: &str = "[unknown]";
    /// What outputs add to the name of a kernel function.
    pub const KERNEL_SUFFIX: &str = "_[k]";

    pub fn new(place: Place, symbols: Vec<Symbol>) -> Self {
        Self { place, symbols, function_start: None, is_runtime: false }
    }

    /// A frame that is only a name.
    pub fn marker(name: &str) -> Self {
        Self::new(Place::Elsewhere, vec![Symbol::named(name)])
    }

    /// `native`, `kernel`, `generated`, `marker`, or the name of its runtime.
    pub fn kind(&self) -> &'static str {
        match &self.place {
            Place::Kernel => "kernel",
            Place::Elsewhere if self.symbols.iter().all(|symbol| symbol.name.starts_with('[')) => "marker",
            place => place.plain_kind().unwrap_or("native"),
        }
    }

    /// Whether it is a managed function that comes with the language.
    pub fn is_of_standard_library(&self) -> bool {
        self.symbols.iter().any(|Symbol { name, file, .. }| match (&self.place, file.as_deref()) {
            (Place::Managed(Language::Java), _) => ["java.", "jdk.", "sun."].iter().any(|it| name.starts_with(it)),
            (Place::Managed(Language::Python), Some(file)) => {
                file.starts_with("<frozen ") || file.contains("/python3.") && !file.contains("-packages/")
            }
            (Place::Managed(Language::Ruby), Some(file)) => {
                file.starts_with("<internal:") || file.contains("/lib/ruby/") && !file.contains("/gems/")
            }
            (Place::Managed(Language::Node), Some(file)) => file.starts_with("node:"),
            (Place::Managed(Language::Node | Language::Ruby | Language::Php), None) => true,
            _ => false,
        })
    }

    /// Whether this is the marker called `name`.
    pub fn is_marker(&self, name: &str) -> bool {
        self.place == Place::Elsewhere && matches!(&self.symbols[..], [only] if &*only.name == name)
    }

    /// What outputs call this frame's functions, outermost first. There is at least one.
    pub fn names(&self) -> impl Iterator<Item = Cow<'_, str>> {
        let placeholder = self.symbols.is_empty().then(|| match &self.place {
            Place::File { module, offset } => {
                Cow::Owned(format!("[{}+{:#x}]", module.file_name(), self.function_start.unwrap_or(*offset)))
            }
            _ => Cow::Borrowed(Self::UNKNOWN),
        });
        let names = self.symbols.iter().map(|symbol| Cow::Borrowed(&*symbol.name)).chain(placeholder);
        names.map(|name| if self.place == Place::Kernel { name + Self::KERNEL_SUFFIX } else { name })
    }

    /// One of [`Self::STATES`] as a word, without its brackets.
    pub fn state_name(state: usize) -> &'static str {
        Self::STATES[state].trim_matches(['[', ']'])
    }
}
