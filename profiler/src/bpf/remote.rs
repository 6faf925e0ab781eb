//! Running the walk of a sleeping thread, and copying the memory that it asks for; see `profiler_common::remote`.

use std::collections::HashMap as StdHashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use profiler_common::config::Config;
use profiler_common::remote::{Copied, Exchange, MOST_COPIES, PAGE, outcome};
use profiler_common::runtimes::RECENT_PAIRS_PER_CPU;
use profiler_common::threads::Sleeper;

use super::loader::Loader;
use super::{HashMap, Kernel, Needs, Object, Program, Shared, Slots, map, sys, word};

const PROGRAM: Program = Program::unattached("walk_sleeper");
/// The longest read of a walk, from anywhere in a page.
const LONGEST_COPY: u64 = 3 * PAGE;
/// Copies that one walk may ask for. A stack of 100 Python frames takes about 200.
const MOST_COPIES_PER_WALK: usize = MOST_COPIES as usize / 2;

/// What is needed to load the walker, on any thread.
#[derive(Clone)]
pub struct RemoteSetup {
    first: Arc<Loader>,
    config: Box<Config>,
    times_locks: bool,
}

pub struct RemoteWalker {
    object: Object,
    program: OwnedFd,
    /// The runtimes' steps that it was loaded with.
    steps: Vec<String>,
    exchange: Shared<Exchange>,
    in_kernel: HashMap<u64, Copied>,
    /// By the address of their first page. The program reads them where they lie.
    copies: StdHashMap<u64, Vec<u8>>,
}

impl RemoteSetup {
    pub fn new(kernel: &Kernel, times_locks: bool) -> Self {
        Self { first: kernel.object.loader.clone(), config: kernel.config.clone(), times_locks }
    }

    pub fn load(&self) -> Result<RemoteWalker> {
        let mut needs = Needs::default();
        needs.program(PROGRAM.name).setting("CONFIG", &*self.config).map("STEP_RECENT", RECENT_PAIRS_PER_CPU);
        needs.setting("WANTS_FUTEX_HINTS", &u8::from(self.times_locks));
        ["SCRATCH", "WINDOWS", "WORKSPACES"].into_iter().for_each(|name| _ = needs.map(name, 1));
        let mut object = Object::from_loader(self.first.remote(&needs)?);
        ["WINDOWS", "WORKSPACES"].into_iter().try_for_each(|name| Slots::open(&object, name)?.fill())?;
        object.load(&[PROGRAM])?;
        object.done_loading();
        Ok(RemoteWalker {
            program: object.program(PROGRAM.name)?.try_clone_to_owned()?,
            steps: Vec::new(),
            exchange: map(&object, "EXCHANGE")?,
            in_kernel: HashMap::open(&object, "COPIES")?,
            copies: StdHashMap::new(),
            object,
        })
    }
}

impl RemoteWalker {
    /// Loads the program anew unless it has just these `steps`.
    pub fn use_steps(&mut self, steps: Vec<String>) -> Result<()> {
        if self.steps != steps {
            let loader = &self.object.loader;
            (self.program, self.steps) = (loader.verify(&loader.link(&steps)?, &PROGRAM)?.fd, steps);
        }
        Ok(())
    }

    /// Drops the copies. They serve for all threads of one process that have been asleep since before the first was made.
    pub fn forget_copies(&mut self) {
        self.copies.drain().for_each(|(page, _)| _ = self.in_kernel.remove(page));
    }

    /// The id of the user stack of `sleeper`, unless that has run meanwhile. `read` copies from an address of its process, and gives how much.
    pub fn walk(&mut self, sleeper: Sleeper, read: impl Fn(&mut [u8], u64) -> usize) -> Result<Option<u64>> {
        if self.copies.len() > MOST_COPIES_PER_WALK {
            self.forget_copies();
        }
        let words = [sleeper.task, sleeper.registers, sleeper.switches];
        self.exchange.entry(0).iter().zip(words).for_each(|(place, word)| place.store(word, SeqCst));
        for _ in 0..MOST_COPIES_PER_WALK {
            match sys::run(self.program.as_fd(), 0, None).context("BPF_PROG_TEST_RUN")? {
                outcome::WALKED => return Ok(Some(word!(self.exchange, 0, Exchange, stack).load(SeqCst))),
                outcome::LACKS_MEMORY => self.copy_wanted(&read)?,
                _ => break,
            }
        }
        Ok(None)
    }

    fn copy_wanted(&mut self, read: impl Fn(&mut [u8], u64) -> usize) -> Result<()> {
        let page = word!(self.exchange, 0, Exchange, wanted).load(SeqCst);
        let len = word!(self.exchange, 0, Exchange, wanted_len).load(SeqCst).next_multiple_of(PAGE).min(LONGEST_COPY);
        // The program cannot wait for a page, and fresh zeros may have none yet.
        let mut bytes = vec![1; len as usize];
        let readable = read(&mut bytes, page);
        bytes[readable..].fill(0);
        let copied = Copied { address: bytes.as_ptr() as u64, len, readable: readable as u64 };
        self.in_kernel.insert(page, copied).context("BPF_MAP_UPDATE_ELEM")?;
        self.copies.insert(page, bytes);
        Ok(())
    }
}
