//! The queue, with sinks that answer as they are told to.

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
            1 if is_first => Err(Failure::Busy("busy".into(), Duration::ZERO)),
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

    #[test]
    fn intervals_that_are_always_refused_hold_up_no_other_and_keep_their_places(is_refused in prop::collection::vec(any::<bool>(), 1..20)) {
        let interval = Interval { start_ns: 0, has_oom_kill: false };
        let payload = |number| Payload { number, interval, parts: VecDeque::new(), has_lost_part: false, refusals: 0 };
        let numbers = 0..is_refused.len() as u64;
        let (mut queue, mut delivered) = (Queue { waiting: numbers.clone().map(payload).collect(), ..Queue::default() }, Vec::new());
        let (refused, taken): (Vec<_>, Vec<_>) = numbers.partition(|&number| is_refused[number as usize]);
        for _ in 0..taken.len() + refused.len() * REFUSALS_PER_TURN as usize {
            match queue.take_next().unwrap() {
                it if refused.contains(&it.number) => queue.put_back(Payload { refusals: it.refusals + 1, ..it }),
                it => delivered.push(it.number),
            }
        }
        prop_assert_eq!([delivered, queue.waiting.iter().map(|it| it.number).collect()], [taken, refused]);
    }
}
