//! What a capture asks of the eBPF object, by the names that its programs, maps and settings have there.

use zerocopy::{Immutable, IntoBytes};

/// A program to load.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    pub(super) name: &'static str,
    /// Where the loader attaches it. Other programs are linked to perf events, or run from userspace.
    pub(super) tracepoint: Option<&'static str>,
    /// It gets the tracepoint's arguments as plain numbers, and not with their types.
    pub(super) is_raw: bool,
    /// It is taken off its tracepoint while waits are paused.
    pub(super) pauses: bool,
}

impl Program {
    pub(super) const fn unattached(name: &'static str) -> Self {
        Self { name, tracepoint: None, is_raw: false, pauses: false }
    }
}

/// Several parts of a capture may ask for the same program or map. It is then made once, as large as any asked.
#[derive(Default)]
pub struct Needs {
    pub(super) programs: Vec<Program>,
    /// Those that may be loaded besides.
    pub(super) spare_programs: Vec<Program>,
    pub(super) maps: Vec<(&'static str, u32)>,
    pub(super) settings: Vec<(&'static str, Vec<u8>)>,
}

impl Needs {
    pub fn program(&mut self, name: &'static str) -> &mut Self {
        self.programs.push(Program::unattached(name));
        self
    }

    /// A program on a BTF tracepoint. Programs on one tracepoint run in the order in which they were asked for.
    pub fn tracepoint(&mut self, tracepoint: &'static str, program: &'static str) -> &mut Self {
        self.programs.push(Program { tracepoint: Some(tracepoint), ..Program::unattached(program) });
        self
    }

    /// The same for a program that is detached while waits are paused.
    pub fn pausing_tracepoint(&mut self, tracepoint: &'static str, program: &'static str) -> &mut Self {
        self.programs.push(Program { tracepoint: Some(tracepoint), pauses: true, ..Program::unattached(program) });
        self
    }

    /// The same for a raw tracepoint program, which can do arithmetic on the pointers among its arguments.
    pub fn raw_tracepoint(&mut self, tracepoint: &'static str, program: &'static str) -> &mut Self {
        self.programs.push(Program { tracepoint: Some(tracepoint), is_raw: true, ..Program::unattached(program) });
        self
    }

    /// A map that nobody asks for keeps the size that it is declared with.
    pub fn map(&mut self, name: &'static str, entries: u32) -> &mut Self {
        self.maps.push((name, entries));
        self
    }

    pub fn setting(&mut self, name: &'static str, value: &(impl IntoBytes + Immutable)) -> &mut Self {
        self.settings.push((name, value.as_bytes().to_vec()));
        self
    }
}
