//! A bounded queue of intervals, and a thread that delivers their parts, oldest first and with backoff.
//!
//! Every sample that is offered is counted once: as sent, as rejected, or as pushed out of a full queue. So is every interval,
//! which counts as sent only if all of its parts were.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Failure, Interval, Part, Sink, random_id};
use crate::agent::{lock, say};
use crate::profile::{Measure, Profile, sum};
use crate::units::counted;

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// The most that a receiver's `Retry-After` is taken for.
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(300);
/// A backend may take half a second to answer, and an interval may have hundreds of parts. So as many requests are made at once as
/// it takes to deliver an interval in about `DELIVERY_TIME`.
const DELIVERY_TIME: Duration = Duration::from_secs(1);
const MOST_AT_ONCE: u32 = 64;
/// A receiver may say for ever that it is too busy for one part, such as one that is larger than the burst of its rate limit. So an
/// interval that it has refused this many times in a row lets the others have their turn.
const REFUSALS_PER_TURN: u32 = 3;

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

/// What is left of one interval.
struct Payload {
    /// Its place among all that were offered. The time would not tell, once the clock has been set back.
    number: u64,
    interval: Interval,
    parts: VecDeque<Part>,
    has_lost_part: bool,
    /// How often the receiver has said that it is busy, since it last took one of these parts.
    refusals: u32,
}

#[derive(Default)]
struct Queue {
    /// Oldest first.
    waiting: VecDeque<Payload>,
    /// The samples that are left of the payload that is being delivered.
    in_flight: Option<u64>,
    /// The samples of each interval that has begun and has not been offered, oldest first.
    expected: VecDeque<u64>,
    offered: u64,
    totals: Totals,
    closed: bool,
}

/// One attempt at the parts of a payload.
struct Attempt {
    payload: Payload,
    has_sent_part: bool,
    complaint: Option<String>,
    /// Once the receiver has shown that it is down or busy: the least that it wants to be left alone for.
    pause: Option<Duration>,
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

impl Attempt {
    /// Keeps a part for a later attempt. It goes last, in case it is the only one that the receiver will not take.
    fn postpone(&mut self, part: Part, reason: &str, pause: Duration) {
        self.pause = self.pause.max(Some(pause));
        self.complaint = Some(format!("{reason}; trying again"));
        self.payload.parts.push_back(part);
    }
}

impl Payload {
    fn samples(&self) -> u64 {
        sum(self.parts.iter().map(|part| part.samples))
    }

    fn bytes(&self) -> u64 {
        sum(self.parts.iter().map(|part| part.body.len() as u64))
    }
}

impl Queue {
    /// Takes the oldest of the payloads that have had the fewest turns.
    fn take_next(&mut self) -> Option<Payload> {
        let next = (0..self.waiting.len()).min_by_key(|&index| self.waiting[index].refusals / REFUSALS_PER_TURN)?;
        self.waiting.remove(next)
    }

    fn put_back(&mut self, payload: Payload) {
        let place = self.waiting.partition_point(|other| other.number < payload.number);
        self.waiting.insert(place, payload);
    }

    /// Drops the oldest payloads until the rest fit. The newest always stays.
    fn trim(&mut self, most_bytes: u64) {
        while self.totals.queued_bytes > most_bytes
            && self.waiting.len() > 1
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.totals.queued_bytes -= oldest.bytes();
            self.totals.overflowed.add(oldest.samples());
        }
    }

    /// Counts a part of the payload in flight that will not be tried again.
    fn settle(&mut self, part: &Part, is_sent: bool) {
        self.totals.queued_bytes -= part.body.len() as u64;
        self.in_flight = self.in_flight.map(|left| left - part.samples);
        if is_sent { &mut self.totals.sent } else { &mut self.totals.rejected }.samples += part.samples;
    }
}

impl Export {
    pub fn start(name: &'static str, sink: impl Sink + 'static, most_bytes: u64) -> Result<Arc<Self>> {
        let (queue, changed) = Default::default();
        let export = Arc::new(Self { name, sink: Box::new(sink), most_bytes, queue, changed });
        let own = export.clone();
        thread::Builder::new().name(name.into()).spawn(move || own.work()).context("cannot start a thread")?;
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
        let encoded = self.sink.encode(profile);
        let mut queue = lock(&self.queue);
        queue.expected.pop_front();
        match encoded {
            Ok(parts) if parts.is_empty() => {}
            Ok(mut parts) => {
                parts.iter_mut().for_each(|part| part.body.shrink_to_fit());
                let has_oom_kill = profile.cgroups.values().any(|cgroup| !cgroup.oom_kills.is_empty());
                let interval = Interval { start_ns: profile.start_ns, has_oom_kill };
                queue.offered += 1;
                let payload =
                    Payload { number: queue.offered, interval, parts: parts.into(), has_lost_part: false, refusals: 0 };
                queue.totals.queued_bytes += payload.bytes();
                queue.waiting.push_back(payload);
                queue.trim(self.most_bytes);
                self.changed.notify_all();
            }
            Err(error) => {
                queue.totals.rejected.add(Measure::Samples.total(profile));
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
        let waiting = queue.waiting.iter().map(Payload::samples);
        waiting.chain(queue.in_flight).chain(queue.expected.iter().copied()).for_each(|samples| lost.add(samples));
        let [sent, lost] =
            [sent, lost].map(|it| format!("{} ({} samples)", counted(it.intervals, "interval"), it.samples));
        say(&format!("{}: sent {sent}, lost {lost}", self.name));
    }

    fn work(&self) {
        let (mut backoff, mut last_gist) = (FIRST_WAIT, None);
        loop {
            let waited = self.changed.wait_while(lock(&self.queue), |queue| queue.waiting.is_empty());
            let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(payload) = queue.take_next() else { continue };
            queue.in_flight = Some(payload.samples());
            let (is_last_try, was_refused) = (queue.closed, payload.refusals > 0);
            drop(queue);

            let Attempt { payload, has_sent_part, complaint, pause } = self.attempt(payload);
            // After the status comes the receiver's own text, which may differ each time.
            let gist = complaint.as_ref().and_then(|it| it.split(": ").next()).map(String::from);
            if gist != last_gist {
                say(&format!("note: {}: {}", self.name, complaint.as_deref().unwrap_or("delivering again")));
                last_gist = gist;
            }

            // That it has long refused an older interval says nothing of this one.
            if has_sent_part || pause.is_none() || payload.refusals > 0 && !was_refused {
                backoff = FIRST_WAIT;
            }

            let mut queue = lock(&self.queue);
            queue.in_flight = None;
            if payload.parts.is_empty() && !payload.has_lost_part {
                queue.totals.sent.intervals += 1;
            } else if payload.parts.is_empty() || is_last_try {
                queue.totals.queued_bytes -= payload.bytes();
                queue.totals.rejected.add(payload.samples());
            } else {
                queue.put_back(payload);
                queue.trim(self.most_bytes);
            }
            self.changed.notify_all();
            if let Some(asked) = pause {
                // Jitter keeps a fleet from coming back all at once.
                let wait = backoff.mul_f64(0.5 + f64::from(random_id()[0]) / 512.0).max(LONGEST_ASKED_WAIT.min(asked));
                drop(self.changed.wait_timeout_while(queue, wait, |queue| !queue.closed));
                backoff = LONGEST_WAIT.min(backoff * 2);
            }
        }
    }

    /// Delivers parts until none is left or the receiver needs a pause. The first goes alone, so a receiver that hangs loses no more.
    fn attempt(&self, payload: Payload) -> Attempt {
        let (started, others) = (Instant::now(), payload.parts.len() as u32 - 1);
        let attempt = Mutex::new(Attempt { payload, has_sent_part: false, complaint: None, pause: None });
        if self.deliver_next(&attempt) {
            let at_once = (started.elapsed() * others).div_duration_f64(DELIVERY_TIME).ceil() as u32;
            let deliver_all = || while self.deliver_next(&attempt) {};
            thread::scope(|scope| {
                // If a thread cannot be started, the others do its work.
                (1..at_once.min(others).min(MOST_AT_ONCE))
                    .for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, deliver_all));
                deliver_all();
            });
        }
        attempt.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says whether to go on.
    fn deliver_next(&self, attempt: &Mutex<Attempt>) -> bool {
        let mut state = lock(attempt);
        let is_paused = state.pause.is_some();
        let Some(part) = state.payload.parts.pop_front_if(|_| !is_paused) else { return false };
        let interval = state.payload.interval;
        drop(state);

        let outcome = self.sink.deliver(&part.body, interval);
        let (mut state, mut queue) = (lock(attempt), lock(&self.queue));
        queue.totals.failures += u64::from(outcome.is_err());
        let complaint = match outcome {
            Ok(()) => {
                state.payload.refusals = 0;
                None
            }
            Err(Failure::Down(reason)) => {
                state.postpone(part, &reason, Duration::ZERO);
                return false;
            }
            // There will be no later attempt, and the receiver may yet take the parts after this one.
            Err(Failure::Busy(reason, _)) if queue.closed => Some(format!("{reason}; what it refuses now is lost")),
            Err(Failure::Busy(reason, asked)) => {
                // Requests that were under way together count as one.
                state.payload.refusals += u32::from(state.pause.is_none());
                state.postpone(part, &reason, asked);
                return false;
            }
            Err(Failure::Unsure(reason)) => {
                state.pause.get_or_insert_default();
                Some(format!("{reason}; what was sent may have arrived, so it counts as lost and is not sent again"))
            }
            Err(Failure::Final(reason)) => Some(format!("{reason}; what it refuses is lost")),
        };
        queue.settle(&part, complaint.is_none());
        state.has_sent_part |= complaint.is_none();
        state.payload.has_lost_part |= complaint.is_some();
        state.complaint = complaint.or(state.complaint.take());
        state.pause.is_none()
    }
}
