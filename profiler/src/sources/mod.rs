//! The sources of latency and memory. Each has one [`Description`], which flags, help, `doctor`, captures, metrics and reports read.

mod allocations;
mod block;
mod description;
mod function;
mod loads;
mod lock;
pub mod probes;
pub mod resident;
mod scheduler;
mod syscall;
mod wall;

use std::str::FromStr;

pub use allocations::ALLOCATIONS;
pub use description::{Argument, Check, Description, Lack, Members, Part, Request, Span, Tracker};
pub use resident::RESIDENT;
pub use wall::{THREADS, WALL};

/// In the order in which help lists them.
pub const ALL: &[&Description] =
    &[&scheduler::RUNQ, &scheduler::OFFCPU, &syscall::SYSCALL, &block::BLOCK, &lock::LOCK, &loads::MEM, &function::FN];

/// Those that a flag or a command stands for.
pub const IMPLIED: &[&Description] = &[&WALL, &THREADS, &RESIDENT, &ALLOCATIONS];

/// A source as the user named it.
#[derive(Clone)]
pub struct Source {
    /// The clean form of what was typed, such as `syscall:read`. Its histograms and its values have this name.
    pub key: String,
    pub description: &'static Description,
}

impl Source {
    /// Reads a list with commas between its sources. A comma inside the brackets of a symbol is part of it.
    pub fn parse_list(list: &str) -> Result<Vec<Self>, String> {
        crate::text::split_list(list, "(<", ")>").map(str::parse).collect()
    }

    /// The source that has this key in a profile, if it is one of ours. The profile may be from another machine, so the
    /// argument is not checked.
    pub fn with_key(key: &str) -> Option<Self> {
        Some(Self { key: key.into(), description: named(key.split(':').next()?)? })
    }

    /// One that a flag or a command stands for, and that no list can name.
    pub fn implied(description: &'static Description) -> Self {
        Self { key: description.name.into(), description }
    }

    /// What follows the name and its colon.
    pub fn argument(&self) -> Option<&str> {
        self.key.split_once(':').map(|(_, argument)| argument)
    }

    /// The function that it times, if it times one.
    pub fn function(&self) -> Option<&str> {
        (self.description.function)(self.argument()?)
    }
}

/// Whether the values under `key` are the lengths of spans, whose stacks say where code waited and not where it ran.
pub fn is_of_spans(key: &str) -> bool {
    let mut parts = ALL.iter().chain([&&WALL]).flat_map(|description| description.parts);
    parts.any(|part| part.key == Some(key)) || Source::with_key(key).is_some_and(|it| it.description.events.is_none())
}

fn named(name: &str) -> Option<&'static Description> {
    ALL.iter().copied().find(|description| description.name == name)
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, argument) = text.split_once(':').map_or((text, None), |(name, rest)| (name, Some(rest.trim())));
        let unknown = || {
            let mut forms: Vec<_> = ALL.iter().flat_map(|description| description.forms()).collect();
            let last = forms.pop().unwrap_or_default();
            let hint = match text.trim() {
                "wall" => "; for wall time, use `record --wall`",
                call if call.parse::<syscalls::Sysno>().is_ok() => "; several calls are written as syscall:read+write",
                _ => "",
            };
            format!("`{}` is no latency source; there are {} and {last}{hint}", text.trim(), forms.join(", "))
        };
        let description = named(&name.trim().to_ascii_lowercase()).ok_or_else(unknown)?;
        let key = match (&description.argument, argument) {
            (None, Some(_)) => return Err(unknown()),
            (None | Some(Argument { is_optional: true, .. }), None) => description.name.into(),
            (Some(Argument { clean, .. }), _) => {
                format!("{}:{}", description.name, clean(argument.unwrap_or_default())?)
            }
        };
        Ok(Self { key, description })
    }
}

impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl std::fmt::Debug for Source {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.key.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn spaces_and_case_change_nothing_but_in_paths_and_symbols() {
        let sources = Source::parse_list(" RunQ , syscall: Read,FN:/A/b:ns::f<a,b>,").unwrap();
        let keys: Vec<_> = sources.iter().map(|source| &source.key).collect();
        assert_eq!(keys, ["runq", "syscall:read", "fn:/A/b:ns::f<a,b>"]);
        assert!("syscall:raed".parse::<Source>().unwrap_err().contains("`read`"));
        assert!("fn:/bin/sh".parse::<Source>().unwrap_err().contains("fn:PATH:SYMBOL"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_key_reads_back_as_its_source(text in " ?(runq|MEM|syscall|fn|x) ?(:( ?read|[/a:é ]{0,6}))?") {
            if let Ok(source) = text.parse::<Source>() {
                prop_assert_eq!(source.key.parse(), Ok(source));
            }
        }
    }
}
