//! What people look at: tables, the page, comparisons and `top`. Each reads a [`Profile`] and nothing else.

pub mod annotation;
pub mod diff;
pub mod page;
pub mod stat;
pub mod table;
pub mod top;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::ValueEnum;

use crate::profile::{Frames, Measure, Profile};

/// What a table ranks, and what a flame graph is split by at its root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum By {
    #[default]
    Function,
    Line,
    Thread,
    Process,
    Cgroup,
    Time,
}

/// What functions are ranked by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Sort {
    /// What their own code spends
    #[default]
    #[value(name = "self", alias = "flat")]
    Own,
    /// What they spend with all that they call
    #[value(alias = "cum", alias = "children")]
    Total,
}

impl By {
    pub fn is_of_code(self) -> bool {
        matches!(self, Self::Function | Self::Line)
    }
}

/// How to show a profile. JSON and pprof heed only `frames` and `callers`, and JSON also [`By::Time`].
#[derive(Clone, Debug)]
pub struct View {
    pub by: By,
    pub sort: Sort,
    /// A function's whole name. The table gives its callers and callees, and other formats the stacks that have it.
    pub callers: Option<String>,
    /// The key of the column to rank and size by, instead of the first.
    pub value: Option<String>,
    /// Instead of each format's own choice.
    pub frames: Option<Frames>,
    /// The stacks of idle threads are shown, and not folded into one row.
    pub idle: bool,
    /// The most rows in a table, instead of each table's own default.
    pub limit: Option<usize>,
    /// Names in tables are shortened to fit this many columns.
    pub width: usize,
    /// Where else to look for the program that a profile for a compiler is of.
    pub debug_dirs: Vec<PathBuf>,
}

impl Default for View {
    fn default() -> Self {
        Self {
            by: By::default(),
            sort: Sort::default(),
            callers: None,
            value: None,
            frames: None,
            idle: false,
            limit: None,
            width: 100,
            debug_dirs: Vec::new(),
        }
    }
}

impl View {
    /// The value that this view ranks `profile` by.
    pub fn measure(&self, profile: &Profile) -> Result<Measure> {
        profile.measure(self.value.as_deref()).ok_or_else(|| {
            let mut keys: Vec<_> = profile.columns.iter().map(|column| &*column.key).collect();
            if !keys.contains(&"samples") {
                keys.push("samples");
            }
            let value = self.value.as_deref().unwrap_or_default();
            anyhow!("the profile has no value called `{value}`; it has {}", keys.join(", "))
        })
    }
}
