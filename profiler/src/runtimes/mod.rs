//! The kinds of code whose stacks are walked, with one folder for each.
//!
//! Native code is in every process, so its part is always at work. Any other [`Runtime`] joins when a target first maps
//! a file that holds it.

mod description;
mod evaluator;
#[cfg(feature = "example-runtime")]
mod example;
mod java;
mod layouts;
mod memory;
pub mod native;
mod node;
mod paths;
mod php;
mod python;
mod ruby;
mod source_files;
mod survey;
mod symbols;
mod worker;

use std::ops::Range;
use std::path::{Path, PathBuf};

use profiler_common::frame::ObjectId;
use profiler_common::runtimes::FrameKind;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::binaries::image::Part;
use crate::profile::Frame;
pub use description::Description;
pub use layouts::{Layouts, Loaded};
use memory::Memory;
use source_files::SourceFile;
pub use source_files::SourceFiles;
pub use survey::{Surveyed, survey};
pub use worker::{SUBCOMMAND as WORKER_SUBCOMMAND, serve as run_worker};

pub const ALL: &[&dyn Runtime] = &[
    &python::Python,
    &java::Java,
    &node::Node,
    &ruby::Ruby,
    &php::Php,
    #[cfg(feature = "example-runtime")]
    &example::ToyVm,
];

/// An interpreter or a virtual machine, whose frames the native ones do not show.
///
/// Files and processes are untrusted, so [`Self::recognise`] and [`Self::read_process`] run in a confined child.
pub trait Runtime: Sync {
    /// In lower case, as `--runtimes` takes it. Its step is the function `step_NAME` of the eBPF object.
    fn name(&self) -> &'static str;

    fn kind(&self) -> FrameKind;

    /// The build of this runtime that `file` holds, if any.
    fn recognise(&self, file: &Part) -> Option<Build>;

    /// The frames at these positions in an object. `description` is what the step sent about that object. It comes from
    /// a target's memory, and may be any bytes.
    fn name_frames(&self, description: Description, positions: &[u64]) -> Option<Vec<Frame>>;

    /// Whether a native frame in the runtime's file is the runtime's own, and not that of a program which has it built in.
    fn is_own(&self, _frame: &Frame) -> bool {
        true
    }

    /// The files of the runtime that `program` may load, which are then made ready before it starts.
    fn files_of(&self, _program: &Path) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The path of an object's source file, if its names need that.
    fn source_of(&self, _description: Description) -> Option<PathBuf> {
        None
    }

    /// The strings of an object that the step could not copy, as places in a file that the target maps. Their text then
    /// supplements the description, with a zero byte after each.
    fn constants_of(&self, _description: Description) -> Option<(ObjectId, Vec<Range<u64>>)> {
        None
    }

    fn read_source(&self, _text: &str) -> Option<Box<dyn SourceFile>> {
        None
    }

    /// Whether a file of this name may hold the runtime, if that is one which compiles to machine code. The code that its
    /// process generates then goes to its step too.
    fn generates_code(&self, _file_name: &str) -> bool {
        false
    }

    /// Whether that code needs a layout from [`Self::read_process`]. Otherwise its layout only leads to the file's.
    fn reads_process(&self) -> bool {
        false
    }

    /// The layout for the code that a process has generated, or `None` if the runtime is still starting. `layout` is that
    /// of its library, and `bias` turns a position in that into an address.
    fn read_process(&self, _layout: &[u64], _bias: u64, _memory: &Memory) -> Option<Build> {
        None
    }
}

pub fn of_kind(kind: FrameKind) -> Option<&'static dyn Runtime> {
    ALL.iter().copied().find(|runtime| runtime.kind() == kind)
}

/// One build of a runtime, as the confined child reports it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    /// Its name and version, as people know them.
    pub title: String,
    /// The words of its layout, or why its frames cannot be followed.
    pub layout: Result<Vec<u64>, String>,
    /// What its stacks will lack, if anything.
    pub lacks: Option<String>,
}

impl Build {
    fn new(title: String, layout: Result<impl IntoBytes + Immutable, String>) -> Self {
        let words = |layout: &[u8]| layout.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
        Self { title, layout: layout.map(|layout| words(layout.as_bytes())), lacks: None }
    }
}

/// The layout that [`Build::new`] turned into these words.
fn from_words<T: FromBytes>(words: &[u64]) -> Option<T> {
    T::read_from_bytes(words.as_bytes()).ok()
}

/// A set of runtimes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chosen(u64);

impl Chosen {
    pub const ALL: Self = Self(u64::MAX);

    /// Reads `all`, `none`, or a list of names.
    pub fn parse(text: &str) -> Result<Self, String> {
        let list = text.to_lowercase();
        let names: Vec<_> = list.split([',', ' ', '\t', '\r', '\n']).filter(|name| !name.is_empty()).collect();
        let known = || ALL.iter().map(|runtime| runtime.name()).collect::<Vec<_>>().join(", ");
        let bit = |name: &&str| match ALL.iter().find(|runtime| runtime.name() == *name) {
            Some(runtime) => Ok(runtime.kind().bit()),
            None if ["all", "none"].contains(name) => Err(format!("`{name}` cannot be part of a list")),
            None => Err(format!("`{name}` is no runtime whose frames can be shown; there are {}", known())),
        };
        match names[..] {
            [] => Err(format!("expected all, none, or some of {}", known())),
            ["all"] => Ok(Self::ALL),
            ["none"] => Ok(Self(0)),
            _ => names.iter().try_fold(0, |set, name| Ok(set | bit(name)?)).map(Self),
        }
    }

    pub fn has(self, kind: FrameKind) -> bool {
        self.0 & kind.bit() != 0
    }

    pub fn iter(self) -> impl Iterator<Item = &'static dyn Runtime> {
        ALL.iter().copied().filter(move |runtime| self.has(runtime.kind()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn runtimes_as_people_type_them() {
        let names = |text| Chosen::parse(text).map(|chosen| chosen.iter().map(|it| it.name()).collect::<Vec<_>>());
        assert_eq!(names(" Java, PYTHON,\r\n"), Ok(vec!["python", "java"]));
        assert_eq!((names("None"), names("java")), (Ok(vec![]), Ok(vec!["java"])));
        assert!(names("jvm").unwrap_err().contains("python, java"));
        assert!(names("none,java").is_err() && names(" ").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_description_can_be_named(
            numbers in proptest::collection::vec(prop_oneof![0..5u64, 9..15u64, any::<u64>()], 0..3),
            strings: Vec<(Option<u8>, Vec<u8>)>,
            position: u32,
        ) {
            let mut bytes = numbers.as_bytes().to_vec();
            for (number, string) in strings {
                bytes.extend(number.iter().flat_map(|&number| u64::from(number % 5).to_ne_bytes()));
                bytes.extend(description::tests::string(&string));
            }
            for runtime in ALL {
                let frames = runtime.name_frames(Description::new(&bytes), &[0, position.into()]);
                prop_assert!(frames.is_none_or(|frames| frames.len() == 2));
            }
        }
    }
}
