//! A bounded queue of intervals, and a thread that delivers their parts in order, with backoff.
//!
//! Every sample that is offered is counted once: as sent, as rejected, or as pushed out of a full queue. So is every interval,
//! which counts as sent only if all of its parts were.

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
    interval: Interval,
    parts: VecDeque<Part>,
    has_lost_part: bool,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Payload>,
    /// The samples that are left of the payload that is being delivered.
    in_flight: Option<u64>,
    /// The samples of each interval that has begun and has not been offered, oldest first.
    expected: VecDeque<u64>,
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

impl Payload {
    fn samples(&self) -> u64 {
        sum(self.parts.iter().map(|part| part.samples))
    }

    fn bytes(&self) -> u64 {
        sum(self.parts.iter().map(|part| part.body.len() as u64))
    }
}

impl Queue {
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
                let payload = Payload { interval, parts: parts.into(), has_lost_part: false };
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
            let Some(payload) = queue.waiting.pop_front() else { continue };
            queue.in_flight = Some(payload.samples());
            let is_last_try = queue.closed;
            drop(queue);

            let Attempt { payload, has_sent_part, complaint, pause } = self.attempt(payload);
            // After the status comes the receiver's own text, which may differ each time.
            let gist = complaint.as_ref().and_then(|it| it.split(": ").next()).map(String::from);
            if gist != last_gist {
                say(&format!("note: {}: {}", self.name, complaint.as_deref().unwrap_or("delivering again")));
                last_gist = gist;
            }

            let mut queue = lock(&self.queue);
            queue.in_flight = None;
            if payload.parts.is_empty() && !payload.has_lost_part {
                queue.totals.sent.intervals += 1;
            } else if payload.parts.is_empty() || is_last_try {
                queue.totals.queued_bytes -= payload.bytes();
                queue.totals.rejected.add(payload.samples());
            } else {
                queue.waiting.push_front(payload);
                queue.trim(self.most_bytes);
            }
            self.changed.notify_all();
            if has_sent_part || pause.is_none() {
                backoff = FIRST_WAIT;
            }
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
            Ok(()) => None,
            Err(Failure::Passing(reason, asked)) => {
                state.pause = state.pause.max(Some(asked));
                state.complaint = Some(format!("{reason}; trying again"));
                // It goes last, in case it is the only one that the receiver will not take.
                state.payload.parts.push_back(part);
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each part is one byte, which is also its number of samples. Its first attempt ends as that byte's place in the script says.
    struct Scripted {
        script: Vec<u8>,
        attempts: Arc<Mutex<Vec<u8>>>,
    }

    impl Sink for Scripted {
        fn encode(&self, _: &Profile) -> Result<Vec<Part>> {
            Ok((1..=self.script.len() as u8).map(|byte| Part { body: vec![byte], samples: byte.into() }).collect())
        }

        fn deliver(&self, body: &[u8], _: Interval) -> Result<(), Failure> {
            let mut attempts = lock(&self.attempts);
            let is_first = !attempts.contains(&body[0]);
            attempts.push(body[0]);
            match self.script[usize::from(body[0]) - 1] {
                1 if is_first => Err(Failure::Passing("busy".into(), Duration::ZERO)),
                2 => Err(Failure::Unsure("silent".into())),
                3 => Err(Failure::Final("bad".into())),
                _ => Ok(()),
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_part_that_was_not_stored_is_sent_again(script in prop::collection::vec(0..4u8, 1..20)) {
            let attempts = Arc::<Mutex<Vec<u8>>>::default();
            let (sink, queue, changed) = (Scripted { script: script.clone(), attempts: attempts.clone() }, Mutex::default(), Condvar::new());
            let export = Export { name: "test", sink: Box::new(sink), most_bytes: 100, queue, changed };
            export.offer(&Profile::default());
            let mut payload = lock(&export.queue).waiting.pop_front().unwrap();
            while !payload.parts.is_empty() {
                payload = export.attempt(payload).payload;
            }
            let (totals, attempts) = (export.totals(), lock(&attempts));
            let of = |ends: [u8; 2]| (1..).zip(&script).filter(|(_, end)| ends.contains(end)).map(|(samples, _)| samples).sum::<u64>();
            prop_assert_eq!([totals.sent.samples, totals.rejected.samples, totals.queued_bytes], [of([0, 1]), of([2, 3]), 0]);
            prop_assert_eq!(payload.has_lost_part, of([2, 3]) > 0);
            prop_assert_eq!(attempts.len(), script.len() + script.iter().filter(|&&end| end == 1).count());
        }
    }
}
