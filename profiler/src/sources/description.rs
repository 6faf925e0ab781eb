//! What the rest of the profiler knows about a source.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use profiler_common::config::Config;
use profiler_common::tables::Row;

use super::Source;
use crate::bpf::{Kernel, Needs};
use crate::event::{Group, Machine};
use crate::profile::{Kind, Resource};

/// A source's own file fills in what sets it apart, and takes the rest from [`Self::DEFAULT`].
pub struct Description {
    /// In flags, and at the start of the keys of its histograms.
    pub name: &'static str,
    pub argument: Option<Argument>,
    /// Its line in `profiler latency --help`.
    pub help: &'static str,
    /// What its values are, for the headings of reports.
    pub meaning: &'static str,
    pub unit: &'static str,
    /// Lighter values get no stack, unless `--min-weight` is given.
    pub threshold: u64,
    /// For a source whose values are the weights of samples: the perf events that give them. Any other times spans.
    pub events: Option<Events>,
    /// Asks for its programs, maps and settings.
    pub needs: fn(&Request, &mut Needs),
    /// Starts its part in userspace, if it has one, once the programs are loaded.
    pub start: Option<Start>,
    pub check: Option<Check>,
    /// Given the argument, the function that it times. That function has left the stack when the stack is taken, so it
    /// is put back on top. Metrics also count its unfinished calls.
    pub function: fn(&str) -> Option<&str>,
    /// Its waits are shared among the cgroups that had this meanwhile.
    pub blames: Option<Resource>,
    /// It takes stacks without being asked to.
    pub always_takes_stacks: bool,
    /// The agent may time it for only a part of the time, and scale it up.
    pub pauses: bool,
    /// The kinds of row that it fills. The kernel side has a number for each, and they follow one another.
    pub parts: &'static [Part],
}

/// One kind of row of a source.
pub struct Part {
    /// The key of its values, if that is not the source's.
    pub key: Option<&'static str>,
    pub has_histogram: bool,
    /// A marker that ends its stacks.
    pub leaf: Option<&'static str>,
    pub kind: Kind,
}

impl Part {
    pub const TIMED: Self = Self { key: None, has_histogram: true, leaf: None, kind: Kind::Sum };

    pub const fn of_bytes(key: &'static str, kind: Kind) -> Self {
        Self { key: Some(key), has_histogram: false, leaf: None, kind }
    }
}

type Events = fn(&Machine) -> Result<Vec<Group>>;
type Start = fn(&Kernel, &[Span], &Members) -> Result<Box<dyn Tracker>>;

impl Description {
    pub const DEFAULT: Self = Self {
        name: "",
        argument: None,
        help: "",
        meaning: "",
        unit: "ns",
        threshold: 0,
        events: None,
        needs: |_, _| {},
        start: None,
        check: None,
        function: |_| None,
        blames: None,
        always_takes_stacks: false,
        pauses: false,
        parts: &[Part::TIMED],
    };

    /// How help writes it, such as `syscall[:NAME]`.
    pub fn syntax(&self) -> String {
        match &self.argument {
            None => self.name.into(),
            Some(Argument { syntax, is_optional: true, .. }) => format!("{}[:{syntax}]", self.name),
            Some(Argument { syntax, .. }) => format!("{}:{syntax}", self.name),
        }
    }

    /// Each way to write it.
    pub(super) fn forms(&self) -> impl Iterator<Item = String> {
        let bare = self.argument.as_ref().is_none_or(|argument| argument.is_optional).then(|| self.name.into());
        bare.into_iter().chain(self.argument.iter().map(|argument| format!("{}:{}", self.name, argument.syntax)))
    }
}

/// What may follow a source's name and a colon.
pub struct Argument {
    pub syntax: &'static str,
    pub is_optional: bool,
    /// Gives the clean form of what was typed, or says what is wrong with it.
    pub clean: fn(&str) -> Result<String, String>,
}

/// A line of `profiler doctor`, which says whether the source can work on this machine.
pub struct Check {
    pub name: &'static str,
    pub run: fn(&Machine) -> Result<String, Lack>,
}

/// Why a source cannot work, and what would mend that.
pub struct Lack {
    pub detail: &'static str,
    pub fix: &'static str,
}

/// A source that times spans, with the first number by which the kernel side knows it in one capture.
#[derive(Clone)]
pub struct Span {
    pub number: u8,
    pub source: Source,
}

/// What decides a source's needs.
pub struct Request<'a> {
    /// One for each argument that the source was given; never none.
    pub spans: &'a [Span],
    pub config: &'a Config,
    pub possible_cpus: u32,
    /// The number of a group that samples the CPU clock all the time, if there is one.
    pub clock: Option<u8>,
    /// The most samples of memory that are followed at once.
    pub memory_samples: u32,
}

/// The target's processes.
pub struct Members<'a> {
    /// Lists those that run now.
    pub pids: &'a dyn Fn() -> Vec<u32>,
    pub whole_host: bool,
    /// If the target is a command, its program and the files that its words name.
    pub command: &'a [PathBuf],
}

/// Code that runs in a command's process between fork and exec, and so may only make system calls.
pub type BeforeExec = Box<dyn FnMut() -> io::Result<()> + Send + Sync>;

/// A source's part in userspace, which lives as long as the capture. It runs on the thread that drains, so it must not
/// wait for a target or its files.
pub trait Tracker: Send {
    /// Removes the open spans that will never end, or at the `last` drain all of them. Gives rows that count them.
    fn sweep(&mut self, kernel: &Kernel, last: bool) -> Result<Vec<Row>>;

    /// The programs reported a value of `profiler_common::records::change`.
    fn process_changed(&mut self, _pid: u32, _change: u64) {}

    /// Called each time that the ring has been read.
    fn after_records(&mut self, _: &Kernel, _: &Members) {}

    /// What a command that is the target must do before it runs.
    fn before_exec(&self) -> io::Result<Option<BeforeExec>> {
        Ok(None)
    }

    /// Notes that hold for every profile of the capture.
    fn lasting_notes(&self) -> &[String] {
        &[]
    }

    /// What has gone wrong since the last call. The `last` one may wait a moment for work that is under way.
    fn take_notes(&mut self, _last: bool) -> Vec<String> {
        Vec::new()
    }
}

/// Threads that can have a span open at once.
const THREADS: u32 = 131_072;

/// Asks for the map in which the programs keep each thread's open spans, and for the sweep that counts those.
pub(super) fn need_threads(needs: &mut Needs) -> &mut Needs {
    needs.map("THREADS", THREADS).tracepoint("sched_process_free", "task_freed").program("sweep")
}
