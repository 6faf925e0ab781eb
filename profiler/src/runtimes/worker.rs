//! The confined child that builds unwind tables and finds the layouts of runtimes, and its parent's side.
//!
//! It is another process than the one that finds names, so a table never waits for names. A file could take it over, so
//! the parent checks the size of an answer before reading it, and its shape before the kernel side gets it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use profiler_common::runtimes::FrameKind;
use serde::{Deserialize, Serialize};

use super::native::table::{MOST_ENTRY_WORDS, MOST_ROWS, Table};
use super::{ALL, Build, Memory};
use crate::binaries::image::Part;
use crate::binaries::image::unwind::Effort;
use crate::binaries::text;
use crate::binaries::worker::{Confined, Failure, confine, wire};

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "unwind-worker";

const MOST_TIME: Duration = Duration::from_secs(30);
/// The child keeps nothing between files and starts in milliseconds, so it stays only for a burst of new files.
const IDLE: Duration = Duration::from_secs(3);

/// Each comes with an open file.
#[derive(Serialize, Deserialize)]
enum Request {
    /// Its debug file may come too.
    TableAndRuntime(Effort),
    Runtime,
    /// The file is a process's memory.
    Process {
        kind: u8,
        layout: Vec<u64>,
        bias: u64,
    },
}

/// The runtime that a file holds.
#[derive(Serialize, Deserialize)]
pub struct Recognised {
    pub kind: u8,
    pub build: Build,
}

/// What the child finds in a file.
pub struct Parsed {
    pub table: Result<Table>,
    /// Why the table lacks the rules that its machine code would give, if it does.
    pub not_derived: Option<Failure>,
    pub runtime: Option<Recognised>,
}

/// What the child says of a table, before it sends the words as they are in memory, and then the file's runtime.
#[derive(Serialize, Deserialize)]
struct Counts {
    rows: u32,
    entry_words: u32,
}

/// Runs the child.
pub fn serve() -> Result<()> {
    let socket = confine(c"profiler-unwind")?;
    // The parent ends it long before that.
    while let Ok((request, files)) = wire::receive(&socket, Instant::now() + Duration::from_hours(1)) {
        let mut files = files.into_iter().map(File::from);
        let file = files.next().context("no file was sent")?;
        match request {
            Request::TableAndRuntime(effort) => {
                answer(&socket, build(&file, files.next().as_ref(), effort))?;
                wire::send(&socket, &recognise(&file), &[])?;
            }
            Request::Runtime => wire::send(&socket, &recognise(&file), &[])?,
            Request::Process { kind, layout, bias } => {
                let runtime = super::of_kind(FrameKind(kind)).context("there is no such runtime")?;
                wire::send(&socket, &runtime.read_process(&layout, bias, &Memory::new(file)), &[])?;
            }
        }
    }
    Ok(())
}

fn build(file: &File, debug: Option<&File>, effort: Effort) -> Result<Table> {
    let debug = debug.and_then(|debug| Part::map(debug).ok());
    Table::build(&Part::map(file).map_err(anyhow::Error::msg)?, debug.as_ref(), effort)
}

fn recognise(file: &File) -> Option<Recognised> {
    let file = Part::map(file).ok()?;
    ALL.iter().find_map(|runtime| Some(Recognised { kind: runtime.kind().0, build: runtime.recognise(&file)? }))
}

fn answer(socket: &UnixStream, table: Result<Table>) -> io::Result<()> {
    let counts = |table: &Table| Counts { rows: table.rows, entry_words: table.words.len() as u32 - table.rows };
    wire::send(socket, &table.as_ref().map(counts).map_err(|error| format!("{error:#}")), &[])?;
    table.map_or(Ok(()), |table| wire::send_bytes(socket, object::bytes_of_slice(&table.words), &[]))
}

/// The outer error means that the child is of no further use. The inner one is its reason for giving no table.
fn receive(socket: &UnixStream, deadline: Instant) -> io::Result<Result<Table, String>> {
    let Counts { rows, entry_words } = match wire::receive::<Result<Counts, String>>(socket, deadline)?.0 {
        Ok(counts) => counts,
        Err(reason) => return Ok(Err(text(reason.as_bytes()))),
    };
    if rows as usize > MOST_ROWS || entry_words as usize > MOST_ENTRY_WORDS {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut table = Table { rows, words: vec![0; (rows + entry_words) as usize] };
    wire::receive_bytes(socket, object::bytes_of_slice_mut(&mut table.words), &mut Vec::new(), deadline)?;
    if table.is_well_formed() { Ok(Ok(table)) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// Starts the child when there is a file, and again after it has ended.
pub struct Worker {
    child: Option<Confined>,
    last_used: Instant,
    most_time: Duration,
}

impl Default for Worker {
    fn default() -> Self {
        Self { child: None, last_used: Instant::now(), most_time: MOST_TIME }
    }
}

impl Worker {
    /// Sets the child going without waiting for it. If that fails, the first file tries again and gives the reason.
    pub fn start_early(&mut self) {
        (self.child, self.last_used) = (Confined::spawn(SUBCOMMAND).ok(), Instant::now());
    }

    /// A file whose machine code takes the child too much time or memory keeps the rules that its compiler gave it.
    pub fn build(&mut self, file: &File, debug: Option<&File>) -> Result<Parsed> {
        self.build_with(file, debug, Effort::AlsoMachineCode).or_else(|error| {
            let not_derived = Some(error.downcast()?);
            Ok(Parsed { not_derived, ..self.build_with(file, debug, Effort::TablesOnly)? })
        })
    }

    fn build_with(&mut self, file: &File, debug: Option<&File>, effort: Effort) -> Result<Parsed> {
        let files = Vec::from_iter([file].into_iter().chain(debug));
        self.ask(&Request::TableAndRuntime(effort), &files, |socket, deadline| {
            let table = receive(socket, deadline)?.map_err(|reason| anyhow!(reason));
            Ok(Parsed { table, not_derived: None, runtime: wire::receive(socket, deadline)?.0 })
        })
    }

    pub fn recognise(&mut self, file: &File) -> Result<Option<Recognised>> {
        self.ask(&Request::Runtime, &[file], |socket, deadline| Ok(wire::receive(socket, deadline)?.0))
    }

    /// Has the child run [`super::Runtime::read_process`].
    pub fn read_process(&mut self, pid: u32, kind: FrameKind, layout: &[u64], bias: u64) -> Result<Option<Build>> {
        let memory = File::open(format!("/proc/{pid}/mem")).context("reading its tables needs CAP_SYS_PTRACE")?;
        let request = Request::Process { kind: kind.0, layout: layout.into(), bias };
        self.ask(&request, &[&memory], |socket, deadline| Ok(wire::receive(socket, deadline)?.0))
    }

    fn ask<T>(
        &mut self,
        request: &Request,
        files: &[&File],
        receive: impl Fn(&UnixStream, Instant) -> io::Result<T>,
    ) -> Result<T> {
        loop {
            let is_fresh = self.child.is_none();
            let child = self.child.take().map_or_else(|| Confined::spawn(SUBCOMMAND), Ok)?.ready()?;
            let sent = wire::send(&child.socket, request, &Vec::from_iter(files.iter().map(AsFd::as_fd)));
            match sent.and_then(|()| receive(&child.socket, Instant::now() + self.most_time)) {
                Ok(answer) => {
                    (self.child, self.last_used) = (Some(child), Instant::now());
                    return Ok(answer);
                }
                Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(Failure::Slow(self.most_time))?,
                // An earlier file may be to blame, so this one gets a child of its own.
                Err(_) if !is_fresh => {}
                Err(_) => Err(Failure::Crashed)?,
            }
        }
    }

    /// Ends the child if it has been idle for long enough. Gives how soon to call this again.
    pub fn end_if_idle(&mut self) -> Duration {
        let left = IDLE.saturating_sub(self.last_used.elapsed());
        self.child.take_if(|_| left.is_zero());
        if self.child.is_some() { left } else { Duration::MAX }
    }
}

#[cfg(test)]
mod tests {
    use profiler_common::unwind::{Rule, how};
    use rustix::process::{Signal, kill_process};

    use super::*;

    #[test]
    fn the_child_builds_the_same_table_and_is_replaced_when_it_dies_or_hangs() {
        let (file, mut worker) = (File::open("/proc/self/exe").unwrap(), Worker::default());
        let expected = build(&file, None, Effort::AlsoMachineCode).unwrap();
        let signal = |worker: &Worker, signal| kill_process(worker.child.as_ref().unwrap().pid(), signal).unwrap();
        assert!(expected.rows > 1000 && worker.build(&file, None).unwrap().table.unwrap() == expected);
        signal(&worker, Signal::KILL);
        assert!(worker.build(&file, None).unwrap().table.unwrap() == expected);

        signal(&worker, Signal::STOP);
        worker.most_time = Duration::from_millis(1);
        assert!(matches!(worker.build(&file, None).err().unwrap().downcast(), Ok(Failure::Slow(_))));
        worker.most_time = MOST_TIME;
        assert!(worker.build(&file, None).unwrap().table.unwrap() == expected);
    }

    #[test]
    fn a_file_that_takes_too_long_keeps_the_rules_of_its_compiler() {
        let (file, mut worker) = (File::open("/bin/true").unwrap(), Worker::default());
        assert!(worker.build(&file, None).unwrap().not_derived.is_none());
        kill_process(worker.child.as_ref().unwrap().pid(), Signal::STOP).unwrap();
        worker.most_time = Duration::from_secs(2);
        let Parsed { table, not_derived, .. } = worker.build(&file, None).unwrap();
        let table = table.unwrap();
        assert!(matches!(not_derived, Some(Failure::Slow(_))));
        assert!(table.rows > 100 && table == build(&file, None, Effort::TablesOnly).unwrap());
    }

    #[test]
    fn an_answer_is_not_trusted() {
        let accepts = |rows, entry_words, words: &[u64]| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            wire::send(&theirs, &Ok::<_, String>(Counts { rows, entry_words }), &[]).unwrap();
            wire::send_bytes(&theirs, object::bytes_of_slice(words), &[]).unwrap();
            drop(theirs);
            receive(&ours, Instant::now() + MOST_TIME).is_ok()
        };
        let (guess, root) = (Rule::GUESS.word(), Rule::ROOT.word());
        assert!(accepts(2, 2, &[0, 8 << 32 | 1, guess, root]));
        assert!(!accepts(2, 2, &[0, 8 << 32 | 1, guess]), "cut short");
        assert!(!accepts(2, 2, &[0, 8 << 32 | 2, guess, root]), "a rule outside the table");
        assert!(!accepts(3, 1, &[0, 8 << 32, 4 << 32, guess]), "not sorted");
        assert!(!accepts(1, 1, &[8 << 32, guess]), "no row for the first offsets");
        assert!(!accepts(1, 1, &[0, 15]), "no such rule");
        assert!(!accepts(1, 2, &[0, Rule::only(how::PROGRAM).word(), 0]), "a program with no end");
        assert!(!accepts(0, 0, &[]) && !accepts(u32::MAX, u32::MAX, &[]));
    }
}
