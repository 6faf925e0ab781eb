//! The kernel side, seen from userspace: loading it, and the tables that it shares.

mod arenas;
mod btf;
mod hash_map;
mod identifier;
mod kernel_symbols;
mod known;
mod loader;
mod needs;
mod object;
mod record;
mod remote;
mod sampled_memory;
mod shared;
mod slots;
mod successors;
mod support;
mod sys;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use aya_obj::generated::bpf_map_type;
use profiler_common::config::{Config, GROUP_SIZE, filter};
use profiler_common::sources::{Cost, TIMED_EVERY};
use profiler_common::tables::{self, Control, Cpu, GroupState, Page, Row};
use profiler_common::threads::{Report, Thread};

pub use arenas::Arenas;
pub use hash_map::HashMap;
pub use identifier::Identifier;
pub use kernel_symbols::{KernelSymbol, KernelSymbols};
pub use known::{Known, KnownSet};
pub use loader::OPTIONAL;
pub use needs::{Needs, Program};
pub use object::Object;
pub use record::{MemoryEvent, Record, SnapshotPart, VDSO};
pub use remote::{RemoteSetup, RemoteWalker};
pub use sampled_memory::SampledMemory;
pub(crate) use shared::word;
pub use shared::{Plain, Shared};
pub use slots::Slots;
pub use successors::Successors;
pub use support::{check_rights, kernel_types};
pub use sys::link;

const LOCATE: Program = Program::unattached("locate");

/// What the kernel side is made from, besides the [`Config`].
pub struct Setup {
    pub possible_cpus: u32,
    pub ring_bytes: u32,
    /// The masks of the cgroups that are targets, by id.
    pub scopes: Vec<(u64, u16)>,
    /// What the events and sources ask for.
    pub needs: Needs,
    /// An object to load instead of the built-in one.
    pub object: Option<PathBuf>,
}

/// The loaded kernel side.
pub struct Kernel {
    pub object: Object,
    pub config: Box<Config>,
    pub control: Arc<Shared<Control>>,
    pub group_states: Shared<GroupState>,
    pub cpus: Shared<Cpu>,
    pub possible_cpus: u32,
    processes: Shared<u64>,
    rows: Shared<Row>,
    pages: Shared<Page>,
    ring: RingBuf<MapData>,
    /// Of the records so far.
    pub bytes_received: u64,
    threads: HashMap<u64, Thread>,
    events: OwnedFd,
    /// The programs of this capture.
    wanted: Vec<Program>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

/// One half of the tables, after the programs have left it.
pub struct Drained {
    pub half: u32,
    pub rows: Vec<Row>,
    pub pages: Vec<Page>,
    /// The larger of the two tables' shares of main slots in use.
    pub fill: f64,
}

/// The ids that userspace has been told about.
pub struct KnownSets {
    pub stacks: KnownSet,
    pub objects: KnownSet,
    pub cgroups: KnownSet,
}

impl Kernel {
    /// Makes the maps, and loads the programs that userspace runs to get ready. [`Self::attach`] loads the others.
    pub fn load(config: Config, setup: Setup) -> Result<Self> {
        let Setup { possible_cpus: cpus, ring_bytes, scopes, mut needs, object } = setup;
        let when = |wanted: bool, entries: u32| if wanted { entries } else { 1 };
        let (group_states, walks) =
            (cpus * config.group_count.max(1), when(config.stacks != 0, cpus * tables::WALKS_PER_CPU));
        needs
            .setting("CONFIG", &config)
            .setting(aya_log::LEVEL, &(log::max_level() as u8))
            .map("CPUS", cpus)
            .map("GROUP_STATES", group_states)
            .map("ROWS", 2 * tables::rows_per_half(config.rows))
            .map("PAGES", when(config.pages > 0, 2 * tables::pages_per_half(config.pages, config.source_count)))
            .map("PROCESSES", when(config.filter == filter::PROCESSES, tables::PID_LIMIT / 64))
            .map("SCOPES", scopes.len() as u32)
            .map("RING", ring_bytes)
            .map("KNOWN_STACKS", when(config.stacks != 0, tables::STACK_BUCKETS))
            .map("WINDOWS", walks)
            .map("WORKSPACES", walks)
            .map("STEP_GROUPS", walks)
            .map("STEP_RECENT", cpus * profiler_common::runtimes::RECENT_PAIRS_PER_CPU);
        if config.stacks != 0 {
            Identifier::need(&mut needs, cpus);
            needs.program(KernelSymbols::PROGRAM.name);
        }
        if config.reads_at_switch != 0 {
            needs.program("flush");
        }
        needs.spare_programs.push(LOCATE);
        let object = Object::new(&needs, object.as_deref())?;
        let masks = HashMap::<u64, u64>::open(&object, "SCOPES")?;
        scopes.iter().try_for_each(|&(id, mask)| masks.insert(id, mask.into())).context("BPF_MAP_UPDATE_ELEM")?;
        Slots::open(&object, "WINDOWS")?.fill()?;
        let slots = group_states * GROUP_SIZE as u32;
        let events =
            sys::create_array(bpf_map_type::BPF_MAP_TYPE_PERF_EVENT_ARRAY, 4, slots, 0).context("BPF_MAP_CREATE")?;
        let mut kernel = Self {
            control: Arc::new(map(&object, "CONTROL")?),
            group_states: map(&object, "GROUP_STATES")?,
            cpus: map(&object, "CPUS")?,
            processes: map(&object, "PROCESSES")?,
            rows: map(&object, "ROWS")?,
            pages: map(&object, "PAGES")?,
            bytes_received: 0,
            ring: Map::RingBuf(MapData::from_fd(object.map("RING")?.fd.try_clone()?)?).try_into()?,
            threads: HashMap::open(&object, "THREADS")?,
            logger: None,
            wanted: Vec::new(),
            config: Box::new(config),
            possible_cpus: cpus,
            events,
            object,
        };
        if config.pid_namespace != 0 || log::log_enabled!(log::Level::Debug) {
            kernel.locate()?;
        }
        if config.stacks != 0 {
            kernel.object.load(&[Identifier::PROGRAM, KernelSymbols::PROGRAM])?;
        }
        kernel.wanted = needs.programs;
        Ok(kernel)
    }

    /// Loads the remaining programs, and attaches those on tracepoints. They count nothing until [`Self::set_running`].
    pub fn attach(&mut self) -> Result<()> {
        let counters = self.object.map("COUNTERS")?.fd.try_clone()?;
        // Handing over the array of events takes an RCU grace period, which passes while the verifier works.
        let hand_over = || sys::set_descriptor(counters.as_fd(), 0, Some(self.events.as_fd()));
        std::thread::scope(|scope| {
            let handed_over = std::thread::Builder::new().spawn_scoped(scope, hand_over)?;
            self.object.load(&self.wanted)?;
            handed_over.join().expect("a system call does not panic").context("BPF_MAP_UPDATE_ELEM")
        })
    }

    /// Whether this capture has asked for `program`.
    pub fn wants(&self, program: &str) -> bool {
        self.wanted.iter().any(|wanted| wanted.name == program)
    }

    /// Tells the programs which PID namespace this process is in.
    fn locate(&mut self) -> Result<()> {
        self.object.load(&[LOCATE])?;
        let program = self.object.program(LOCATE.name)?;
        if log::log_enabled!(log::Level::Debug) {
            // The logger finds its ring through the id of any program that logs.
            let logger = EbpfLogger::init_from_id(sys::program_info(program).context("BPF_OBJ_GET_INFO_BY_FD")?.id);
            self.logger =
                logger.inspect_err(|error| log::debug!("the programs' log needs CAP_SYS_ADMIN: {error}")).ok();
        }
        sys::run(program, 0, None).context("BPF_PROG_TEST_RUN").map(drop)
    }

    /// Returns once every program that is running now has ended. The kernel promises that of an update to a map of maps.
    pub fn wait_for_programs(&self) -> Result<()> {
        sys::set_descriptor(self.object.map("COUNTERS")?.fd.as_fd(), 0, Some(self.events.as_fd()))
            .context("BPF_MAP_UPDATE_ELEM")
    }

    /// The index in [`Self::group_states`] of a group on a CPU.
    pub fn group_state(&self, cpu: u32, group: usize) -> usize {
        (cpu * self.config.group_count) as usize + group
    }

    /// Makes `event` the one that programs read for a counter of a group on a CPU, or takes the one there away.
    pub fn set_counter(&self, group_state: usize, counter: usize, event: Option<BorrowedFd>) -> io::Result<()> {
        sys::set_descriptor(self.events.as_fd(), (group_state * GROUP_SIZE + counter) as u32, event)
    }

    /// Adds a process to the target.
    pub fn follow(&self, pid: u32) {
        self.processes.words()[pid as usize / 64].fetch_or(1 << (pid % 64), SeqCst);
    }

    /// Starts or stops spans and tracepoint samples.
    pub fn set_running(&self, running: bool) {
        word!(self.control, 0, Control, running).store(running.into(), SeqCst);
    }

    /// Charges what the counters of `cpu` hold to the task that runs there.
    pub fn flush(&self, cpu: u32) {
        // It may interrupt a program that is reading the same counters.
        (0..8).find(|_| self.interrupt(cpu, "flush") != Some(1));
    }

    /// Runs `program` on `cpu`, and gives its result. There is none if it is not loaded, or if that CPU has gone offline.
    pub fn interrupt(&self, cpu: u32, program: &str) -> Option<u32> {
        sys::run(self.object.program(program).ok()?, 0, Some(cpu)).ok()
    }

    /// Goes through the target's threads, in a `mode` of `profiler_common::threads::sweep`.
    pub fn sweep(&self, mode: u64, each: impl FnMut(Report)) -> Result<()> {
        word!(self.control, 0, Control, sweep).store(mode, SeqCst);
        word!(self.control, 0, Control, sweep_ns).store(0, SeqCst);
        self.iterate("sweep", each)
    }

    /// Has `program` go through all tasks, and calls `each` with what it writes.
    fn iterate<T: Plain>(&self, program: &str, mut each: impl FnMut(T)) -> Result<()> {
        let mut output = File::from(sys::iterate(self.object.program(program)?).context("BPF_ITER_CREATE")?);
        // The kernel has a buffer of eight pages. If a report did not fit there, it would run the program again for that thread.
        let mut bytes = vec![0; 32 * size_of::<T>()];
        loop {
            match output.read(&mut bytes) {
                Ok(0) => return Ok(()),
                Ok(len) => bytes[..len].chunks(size_of::<T>()).flat_map(T::read_from_bytes).for_each(&mut each),
                // The kernel takes a break after many tasks with no output.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).context("cannot go through the threads"),
            }
        }
    }

    /// Moves the programs to the other half of the tables, and takes what is in this one.
    pub fn drain(&self) -> Result<Drained> {
        let half = word!(self.control, 0, Control, epoch).fetch_add(1, SeqCst) as u32 & 1;
        self.wait_for_programs()?;
        let rows_used = word!(self.control, 0, Control, rows_used[half]).swap(0, SeqCst);
        let pages_used = word!(self.control, 0, Control, pages_used[half]).swap(0, SeqCst);
        let range = |used: u64, len: u32| if used == 0 { 0..0 } else { half * len..(half + 1) * len };
        let Config { rows, pages, source_count, .. } = *self.config;
        Ok(Drained {
            half,
            rows: self.rows.take(range(rows_used, tables::rows_per_half(rows))).collect(),
            pages: self.pages.take(range(pages_used, tables::pages_per_half(pages, source_count))).collect(),
            fill: f64::max(rows_used as f64 / f64::from(rows), pages_used as f64 / f64::from(pages.max(1))).min(1.0),
        })
    }

    /// A descriptor that becomes readable when the programs want [`Self::records`] called.
    pub fn ring_readiness(&self) -> io::Result<OwnedFd> {
        self.ring.as_fd().try_clone_to_owned()
    }

    /// What the programs have sent since the last call.
    pub fn records(&mut self) -> impl Iterator<Item = Record> {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        let next = || {
            let bytes = self.ring.next()?;
            self.bytes_received += bytes.len() as u64;
            Some(Record::decode(&bytes))
        };
        std::iter::from_fn(next).flatten()
    }

    /// Calls `each` with the ids of the stacks that waiting threads left the CPU with.
    pub fn held_stacks(&self, mut each: impl FnMut(u64)) -> Result<()> {
        self.threads.for_each(|_, Thread { stack, sleep, wall, .. }| {
            [stack.user, stack.kernel, sleep.stack.user, sleep.stack.kernel, wall.user].into_iter().for_each(&mut each)
        })
    }

    pub fn known_sets(&self) -> Result<KnownSets> {
        let set = |name, shift| map(&self.object, name).map(|buckets| KnownSet { buckets: Arc::new(buckets), shift });
        Ok(KnownSets {
            stacks: set("KNOWN_STACKS", 0)?,
            objects: set("KNOWN_OBJECTS", 0)?,
            cgroups: set("KNOWN_CGROUPS", tables::CGROUP_SHIFT)?,
        })
    }

    /// How often the programs of one kind have run, if they time themselves.
    pub fn runs(&self, cost: Cost) -> u64 {
        (0..self.possible_cpus).map(|cpu| word!(self.cpus, cpu, Cpu, runs[cost]).load(Relaxed)).sum()
    }

    /// The time that the programs of one kind have taken, estimated from the runs that timed themselves.
    pub fn time_ns(&self, cost: Cost) -> u64 {
        let timed = (0..self.possible_cpus).map(|cpu| word!(self.cpus, cpu, Cpu, timed_ns[cost]).load(Relaxed));
        timed.sum::<u64>() * TIMED_EVERY
    }
}

fn map<T>(object: &Object, name: &str) -> Result<Shared<T>> {
    let array = object.map(name)?;
    Shared::new(array.fd.as_fd(), array.entries).with_context(|| format!("cannot map {name}"))
}
