//! The messages of pprof's `profile.proto`, as far as we use them, and our additions.
//!
//! The outermost message is written and read field by field, so that a large profile is never in memory twice.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;
use serde::{Deserialize, Serialize};

use crate::profile::{Cgroup, Column, Container, Event, Samples, Target};

/// The version of what we add to pprof. It rises only when an older reader would misread a file.
pub const FORMAT_VERSION: u64 = 2;

/// Field numbers of the outermost message.
pub mod field {
    pub const SAMPLE_TYPE: u32 = 1;
    pub const SAMPLE: u32 = 2;
    pub const MAPPING: u32 = 3;
    pub const LOCATION: u32 = 4;
    pub const FUNCTION: u32 = 5;
    pub const STRING: u32 = 6;
    pub const TIME_NANOS: u32 = 9;
    pub const DURATION_NANOS: u32 = 10;
    pub const PERIOD_TYPE: u32 = 11;
    pub const PERIOD: u32 = 12;
    pub const COMMENT: u32 = 13;
    pub const DEFAULT_SAMPLE_TYPE: u32 = 14;
    /// This field and those after it are our additions. pprof drops unknown fields when it rewrites a file, so they cannot
    /// outlive a change to the samples that they describe.
    pub const FORMAT_VERSION: u32 = 1000;
    pub const REST: u32 = 1001;
    pub const TIMELINE: u32 = 1002;
    pub const CHART: u32 = 1003;
    pub const FIGURE: u32 = 1004;
}

/// Field numbers of a [`Sample`]. Those are most of a file, and are written without being built first.
pub mod sample_field {
    pub const LOCATIONS: u32 = 1;
    pub const VALUES: u32 = 2;
    pub const SLICES: u32 = 1000;
}

/// Keys of a sample's labels.
pub mod label {
    pub const CGROUP: &str = "cgroup";
    pub const CONTAINER: &str = "container";
    pub const COMM: &str = "comm";
    pub const PID: &str = "pid";
    pub const TID: &str = "tid";
    /// The upper end of the row's range of weights. The lower end would not do: it can be 0, and pprof treats a label
    /// of 0 as absent.
    pub const WEIGHT_UP_TO: &str = "weight_up_to";
}

/// The file name of the mapping that kernel frames belong to, as perf has it.
pub const KERNEL: &str = "[kernel.kallsyms]";

/// What pprof has no place for. It is stored as JSON, so a field added to any of these types needs a default.
#[derive(Serialize, Deserialize)]
pub struct Rest {
    #[serde(default)]
    pub target: Target,
    pub events: Vec<Event>,
    pub notes: Vec<String>,
    pub samples: Samples,
    pub columns: Vec<Column>,
    pub cgroups: BTreeMap<Arc<str>, Cgroup>,
    #[serde(default)]
    pub neighbours: BTreeMap<Arc<str>, Container>,
}

// Fields that index the string table are `int64` in the specification. `uint64` has the same encoding.

#[derive(Clone, PartialEq, Message)]
pub struct ValueType {
    #[prost(uint64, tag = "1")]
    pub name: u64,
    #[prost(uint64, tag = "2")]
    pub unit: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Sample {
    /// From leaf to root.
    #[prost(uint64, repeated, tag = "1")]
    pub locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    pub values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    pub labels: Vec<Label>,
    /// Our addition: its sums by slice. Each slice but the last has its distance from the one before, its samples, and the value of
    /// each column that is a sum. The last has only its distance, and gets what is left.
    #[prost(uint64, repeated, tag = "1000")]
    pub slices: Vec<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Label {
    #[prost(uint64, tag = "1")]
    pub key: u64,
    #[prost(uint64, tag = "2")]
    pub text: u64,
    #[prost(uint64, tag = "3")]
    pub number: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mapping {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub start: u64,
    #[prost(uint64, tag = "3")]
    pub limit: u64,
    #[prost(uint64, tag = "4")]
    pub file_offset: u64,
    #[prost(uint64, tag = "5")]
    pub file: u64,
    #[prost(uint64, tag = "6")]
    pub build_id: u64,
    #[prost(bool, tag = "7")]
    pub has_functions: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Location {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub mapping: u64,
    #[prost(uint64, tag = "3")]
    pub address: u64,
    /// Innermost first.
    #[prost(message, repeated, tag = "4")]
    pub lines: Vec<Line>,
    /// Our addition: the code has no name. Its one line holds a placeholder such as `[file+0xoffset]`, so that other
    /// tools show the same text as we do.
    #[prost(bool, tag = "1000")]
    pub unnamed: bool,
    /// Our additions: the kind of a frame that is in no file, such as `python`, and whether it is a runtime's own code.
    #[prost(string, tag = "1001")]
    pub kind: String,
    #[prost(bool, tag = "1002")]
    pub is_runtime: bool,
    /// Our addition: for code that has no name, the address at which its function begins.
    #[prost(uint64, optional, tag = "1003")]
    pub function_start: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Line {
    #[prost(uint64, tag = "1")]
    pub function: u64,
    #[prost(uint64, tag = "2")]
    pub line: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Function {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub name: u64,
    #[prost(uint64, tag = "3")]
    pub system_name: u64,
    #[prost(uint64, tag = "4")]
    pub file: u64,
    #[prost(uint64, tag = "5")]
    pub start_line: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Timeline {
    #[prost(uint64, tag = "1")]
    pub slice_ns: u64,
    /// For each slice: its round time less the end of the slice before, its start less its round time, and its length.
    #[prost(sint64, repeated, tag = "2")]
    pub slices: Vec<i64>,
    /// The start and the length of each stretch that is covered.
    #[prost(uint64, repeated, tag = "3")]
    pub covered: Vec<u64>,
}

/// A series of a cgroup.
#[derive(Clone, PartialEq, Message)]
pub struct Figure {
    #[prost(string, tag = "1")]
    pub cgroup: String,
    /// `histogram`, `level`, `waited_behind` or `block_waited_behind`.
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub name: String,
    /// For each cell: the distance from the slice before; its part, less the one before if the slice is the same; and its value.
    #[prost(uint64, repeated, tag = "4")]
    pub cells: Vec<u64>,
}

/// It repeats what the samples and figures say, at the start of the file.
#[derive(Clone, PartialEq, Message)]
pub struct Chart {
    #[prost(message, repeated, tag = "1")]
    pub values: Vec<ChartValue>,
    #[prost(message, repeated, tag = "2")]
    pub tracks: Vec<Track>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ChartValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub unit: String,
    #[prost(bool, tag = "3")]
    pub is_level: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Track {
    #[prost(string, tag = "1")]
    pub cgroup: String,
    /// As JSON, or empty.
    #[prost(bytes = "vec", tag = "2")]
    pub container: Vec<u8>,
    /// For each series: the index of its value and the number of its cells; then each cell's distance from the one before, and its value.
    #[prost(uint64, repeated, tag = "3")]
    pub series: Vec<u64>,
}
