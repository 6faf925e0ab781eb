//! The child process that parses targets' files, as its parent sees it.
//!
//! The parsers map files that a container can truncate, and inflate sections of any size. In a child, the worst that
//! a file can do is to cost its own names.

mod child;
mod process;
mod sandbox;
pub mod wire;

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

pub use child::serve;
pub use process::{Confined, confine, with_children};
pub use wire::{Answer, Question};
use wire::{Load, Reply, Request};

use super::image::Sources;

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "symbol-worker";

/// The time for one question. Whenever one takes more than half of it, it is halved until [`FORGIVEN_AFTER`] has
/// passed, so that many slow files do not add up to a hang.
const DEADLINE: Duration = Duration::from_secs(20);
const SHORTEST_DEADLINE: Duration = Duration::from_secs(1);
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the process that reads files did not start ({0})")]
    Start(String),
    #[error("reading took more than {} s", .0.as_secs())]
    Slow(Duration),
    #[error("it is damaged, or needs more than {} MiB to read", sandbox::MEMORY_LIMIT >> 20)]
    Crashed,
    #[error("it was cut short while being read")]
    Truncated,
    #[error("{0}")]
    Refused(String),
}

/// Starts the child when there is a question, and again after it has ended.
#[derive(Default)]
pub struct Worker {
    running: Option<Running>,
    shortened: Option<Shortened>,
}

#[derive(Clone, Copy)]
struct Shortened {
    deadline: Duration,
    since: Instant,
}

struct Running {
    child: Confined,
    loaded: HashSet<u64>,
}

impl Worker {
    /// Asks about the file numbered `id`. `sources` is called if the child does not hold that file.
    pub fn ask(
        &mut self,
        id: u64,
        mut sources: impl FnMut() -> io::Result<Sources>,
        question: Question,
        attached: Option<&File>,
    ) -> Result<Answer, Failure> {
        let recent = self.shortened.filter(|shortened| shortened.since.elapsed() < FORGIVEN_AFTER);
        let deadline = recent.map_or(DEADLINE, |shortened| shortened.deadline);
        loop {
            let fresh = self.running.is_none();
            let mut running = self.running.take().map_or_else(Running::start, Ok)?;
            let sources = if running.loaded.contains(&id) { Ok(None) } else { sources().map(Some) };
            let sources = sources.map_err(|error| Failure::Start(error.to_string()))?;
            let asked = Instant::now();
            let reply = running.exchange(id, sources, question.clone(), attached, deadline);
            if asked.elapsed() > deadline / 2 {
                let deadline = (deadline / 2).max(SHORTEST_DEADLINE);
                self.shortened = Some(Shortened { deadline, since: Instant::now() });
            }
            match reply {
                Ok(Reply { answer, dropped }) => {
                    running.loaded.insert(id);
                    running.loaded.retain(|id| !dropped.contains(id));
                    self.running = Some(running);
                    return answer.map_err(Failure::Refused);
                }
                Err(error) if error.kind() == io::ErrorKind::TimedOut => return Err(Failure::Slow(deadline)),
                // It may have left for idleness just now, or have been filled up by other files.
                Err(_) if !fresh => {}
                Err(_) if running.child.end() == Some(libc::SIGBUS) => return Err(Failure::Truncated),
                Err(_) => return Err(Failure::Crashed),
            }
        }
    }

    /// Makes the child let go of a file, which may be all that keeps a deleted image on the disk.
    pub fn forget(&mut self, id: u64) {
        if let Some(running) = &mut self.running
            && running.loaded.remove(&id)
            && (running.loaded.is_empty() || running.exchange(id, None, Question::Forget, None, DEADLINE).is_err())
        {
            self.running = None;
        }
    }

    /// Ends the child. The next question starts another.
    pub fn end(&mut self) {
        self.running = None;
    }

    /// Collects a child that has left for idleness.
    pub fn reap(&mut self) {
        self.running.take_if(|running| running.child.has_ended());
    }
}

impl Running {
    fn start() -> Result<Self, Failure> {
        Ok(Self { child: Confined::start(SUBCOMMAND)?, loaded: HashSet::new() })
    }

    fn exchange(
        &self,
        id: u64,
        sources: Option<Sources>,
        question: Question,
        attached: Option<&File>,
        limit: Duration,
    ) -> io::Result<Reply> {
        let (plan, files) = sources.map(|sources| (sources.plan, sources.files)).unzip();
        let files = files.unwrap_or_default();
        let load = plan.map(|plan| Load { plan, present: files.each_ref().map(Option::is_some) });
        let descriptors: Vec<_> = files.iter().flatten().chain(attached).map(AsFd::as_fd).collect();
        self.child.socket.set_write_timeout(Some(limit))?;
        wire::send(&self.child.socket, &Request { id, load, question }, &descriptors)?;
        Ok(wire::receive(&self.child.socket, Instant::now() + limit)?.0)
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Pid, Signal, getpgid, kill_process};

    use super::*;

    fn ask(worker: &mut Worker) -> Result<Pid, Failure> {
        let sources =
            || Ok(Sources { plan: Default::default(), files: [Some(tempfile::tempfile()?), None, None, None] });
        worker.ask(1, sources, Question::Names(vec![0]), None)?;
        Ok(worker.running.as_ref().unwrap().child.pid())
    }

    #[test]
    fn a_child_that_dies_or_hangs_is_replaced() {
        let mut worker = Worker::default();
        let first = ask(&mut worker).unwrap();
        assert_eq!(getpgid(Some(first)), Ok(first), "Ctrl-C would reach it");
        kill_process(first, Signal::TERM).unwrap();
        assert_eq!(ask(&mut worker).unwrap(), first);

        kill_process(first, Signal::KILL).unwrap();
        let second = ask(&mut worker).unwrap();
        kill_process(second, Signal::STOP).unwrap();
        worker.shortened = Some(Shortened { deadline: Duration::from_millis(100), since: Instant::now() });
        assert!(matches!(ask(&mut worker), Err(Failure::Slow(_))));

        worker.shortened = None;
        assert!(![first, second].contains(&ask(&mut worker).unwrap()));
    }
}
