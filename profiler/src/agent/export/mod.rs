//! Where each interval goes: a bounded queue, and a thread that delivers from it in order, with backoff.
//!
//! Every interval that is offered is counted once: as sent, as rejected, or as pushed out of a full queue.

pub mod directory;
pub mod otlp;
mod otlp_proto;
pub mod pyroscope;
pub mod receiver;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{lock, say};
use crate::profile::{Column, Kind, Profile, Stack, Sums, sum};
use crate::units::counted;

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// The most that a receiver's `Retry-After` is taken for.
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(300);

/// A format, and the place that takes it.
pub trait Sink: Send + Sync {
    /// Runs on the naming thread, so that only compressed bytes wait. `None` if there is nothing to send.
    fn encode(&self, profile: &Profile) -> Result<Option<Vec<u8>>>;
    fn deliver(&self, payload: &Payload) -> Result<(), Failure>;
}

pub struct Payload {
    pub body: Vec<u8>,
    pub start_ns: u64,
    pub has_oom_kill: bool,
    samples: u64,
}

pub enum Failure {
    /// Another attempt may succeed, but not before this long.
    Passing(String, Duration),
    Final(String),
}

#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub intervals: u64,
    pub samples: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub sent: Amount,
    pub rejected: Amount,
    pub overflowed: Amount,
    pub failures: u64,
    pub queued_bytes: u64,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Payload>,
    /// The samples of the payload that is being delivered.
    in_flight: Option<u64>,
    /// The samples of each interval that has begun and has not been offered, oldest first.
    expected: VecDeque<u64>,
    totals: Totals,
    closed: bool,
}

pub struct Export {
    pub name: &'static str,
    sink: Box<dyn Sink>,
    most_bytes: u64,
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Amount {
    fn add(&mut self, samples: u64) {
        self.intervals += 1;
        self.samples += samples;
    }
}

impl Queue {
    /// Drops the oldest payloads until the rest fit. The newest always stays.
    fn trim(&mut self, most_bytes: u64) {
        while self.totals.queued_bytes > most_bytes
            && self.waiting.len() > 1
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.totals.queued_bytes -= oldest.body.len() as u64;
            self.totals.overflowed.add(oldest.samples);
        }
    }
}

impl Export {
    pub fn start(name: &'static str, sink: impl Sink + 'static, most_bytes: u64) -> Result<Arc<Self>> {
        let (queue, changed) = Default::default();
        let export = Arc::new(Self { name, sink: Box::new(sink), most_bytes, queue, changed });
        let own = export.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || own.work()).context("cannot start a thread")?;
        Ok(export)
    }

    pub fn totals(&self) -> Totals {
        lock(&self.queue).totals
    }

    /// Says that an interval has begun. It counts as lost if the agent exits before it is offered.
    pub fn expect_interval(&self) {
        lock(&self.queue).expected.push_back(0);
    }

    /// Adds to the samples of the interval that began last.
    pub fn expect_samples(&self, samples: u64) {
        lock(&self.queue).expected.back_mut().into_iter().for_each(|expected| *expected += samples);
    }

    pub fn offer(&self, profile: &Profile) {
        let samples = sum(profile.stacks.values().map(|sums| sums.samples));
        let encoded = self.sink.encode(profile);
        let mut queue = lock(&self.queue);
        queue.expected.pop_front();
        match encoded {
            Ok(None) => {}
            Ok(Some(mut body)) => {
                body.shrink_to_fit();
                queue.totals.queued_bytes += body.len() as u64;
                let has_oom_kill = profile.cgroups.values().any(|cgroup| !cgroup.oom_kills.is_empty());
                queue.waiting.push_back(Payload { body, start_ns: profile.start_ns, has_oom_kill, samples });
                queue.trim(self.most_bytes);
                self.changed.notify_all();
            }
            Err(error) => {
                queue.totals.rejected.add(samples);
                drop(queue);
                say(&format!("note: {}: an interval is lost: {error:#}", self.name));
            }
        }
    }

    /// Ends any backoff, for a last try at what is queued.
    pub fn close(&self) {
        lock(&self.queue).closed = true;
        self.changed.notify_all();
    }

    /// Waits for the queue to empty, and accounts on stderr for what never arrived: no scrape will.
    pub fn wait(&self, deadline: Instant) {
        let busy = |queue: &mut Queue| queue.in_flight.is_some() || !queue.waiting.is_empty();
        let time = deadline.saturating_duration_since(Instant::now());
        let (queue, _) =
            self.changed.wait_timeout_while(lock(&self.queue), time, busy).unwrap_or_else(PoisonError::into_inner);
        let Totals { sent, rejected, overflowed, .. } = queue.totals;
        let mut lost = Amount {
            intervals: rejected.intervals + overflowed.intervals,
            samples: rejected.samples + overflowed.samples,
        };
        let waiting = queue.waiting.iter().map(|payload| payload.samples);
        waiting.chain(queue.in_flight).chain(queue.expected.iter().copied()).for_each(|samples| lost.add(samples));
        let [sent, lost] =
            [sent, lost].map(|it| format!("{} ({} samples)", counted(it.intervals, "interval"), it.samples));
        say(&format!("{}: sent {sent}, lost {lost}", self.name));
    }

    fn work(&self) {
        let (mut backoff, mut complaint) = (FIRST_WAIT, None);
        loop {
            let waited = self.changed.wait_while(lock(&self.queue), |queue| queue.waiting.is_empty());
            let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(payload) = queue.waiting.pop_front() else { continue };
            queue.in_flight = Some(payload.samples);
            let is_last_try = queue.closed;
            drop(queue);

            let outcome = self.sink.deliver(&payload);
            let now = outcome.as_ref().err().map(|failure| match failure {
                Failure::Passing(reason, _) => format!("{reason}; trying again"),
                Failure::Final(reason) => format!("{reason}; such intervals are lost"),
            });
            if now != complaint {
                say(&format!("note: {}: {}", self.name, now.as_deref().unwrap_or("delivering again")));
                complaint = now;
            }

            let mut queue = lock(&self.queue);
            queue.in_flight = None;
            queue.totals.failures += u64::from(outcome.is_err());
            if let (Err(Failure::Passing(_, asked)), false) = (&outcome, is_last_try) {
                queue.waiting.push_front(payload);
                queue.trim(self.most_bytes);
                // Jitter keeps a fleet from coming back all at once.
                let wait = backoff.mul_f64(0.5 + f64::from(random_id()[0]) / 512.0).max(LONGEST_ASKED_WAIT.min(*asked));
                drop(self.changed.wait_timeout_while(queue, wait, |queue| !queue.closed));
                backoff = LONGEST_WAIT.min(backoff * 2);
            } else {
                queue.totals.queued_bytes -= payload.body.len() as u64;
                if outcome.is_ok() { &mut queue.totals.sent } else { &mut queue.totals.rejected }.add(payload.samples);
                backoff = FIRST_WAIT;
                self.changed.notify_all();
            }
        }
    }
}

/// A version 4 UUID, by which a receiver can tell a repeated delivery.
fn random_id() -> [u8; 16] {
    let mut id = [0; 16];
    // It fails only for flags that the kernel does not know.
    let _ = rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::INSECURE);
    (id[6], id[8]) = (id[6] & 0x0f | 0x40, id[8] & 0x3f | 0x80);
    id
}

/// What backends call a column: `cpu` for CPU time and a heap's types for memory, as their built-in views expect, and else the key in characters
/// that all of them take.
fn type_name(profile: &Profile, column: &Column) -> String {
    let first_clock = profile.columns.iter().find(|column| ["cpu-clock", "task-clock"].contains(&&*column.key));
    if first_clock == Some(column) {
        "cpu".into()
    } else if let Some(name) = column.heap_type() {
        name.into()
    } else {
        column.key.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
    }
}

/// Gives CPU time the key `cpu` throughout `profile`.
pub fn call_clock_cpu(profile: &mut Profile) {
    let Some(index) = profile.columns.iter().position(|column| type_name(profile, column) == "cpu") else { return };
    let key = std::mem::replace(&mut profile.columns[index].key, "cpu".into());
    profile.events.iter_mut().filter(|event| event.key == key).for_each(|event| event.key = "cpu".into());
    for cgroup in profile.cgroups.values_mut() {
        let value = cgroup.values.remove(&key);
        cgroup.values.extend(value.map(|value| ("cpu".into(), value)));
    }
}

type Rows<'a> = Vec<(&'a Stack, &'a Sums)>;

/// The rows that have a value, by cgroup and column. Backends keep each such set as a series.
///
/// They draw a level as the memory in use, so it is sent without the processes that have ended, unless those were killed for it.
fn series(profile: &Profile) -> BTreeMap<&str, BTreeMap<usize, Rows<'_>>> {
    let mut series = BTreeMap::<_, BTreeMap<_, Rows>>::new();
    for (stack, sums) in &profile.stacks {
        let is_gone = profile.is_gone(stack);
        let is_sent =
            |&column: &usize| sums.values[column] > 0 && !(is_gone && profile.columns[column].kind == Kind::Level);
        for column in (0..sums.values.len()).filter(is_sent) {
            series.entry(&*stack.cgroup).or_default().entry(column).or_default().push((stack, sums));
        }
    }
    series
}

/// The name that backends list a cgroup under. It holds no pod's name, so that replicas and restarts add up.
fn service_name(profile: &Profile, path: &str) -> String {
    let container = profile.cgroups.get(path).and_then(|cgroup| cgroup.container.as_ref());
    match container.map(|container| (&container.namespace, &container.name)) {
        Some((Some(namespace), Some(name))) => format!("{namespace}/{name}"),
        Some((None, Some(name))) => name.clone(),
        _ => path.into(),
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}
