//! Putting off the walks of sleeping threads while unwind tables are being built.
//!
//! A sleeping thread is walked only a few times. Without this, slow tables would use those walks up, and leave it with a truncated stack
//! for as long as it sleeps.

use std::time::{Duration, Instant};

use super::files::{Files, Pending, Until};

/// After this long, walks go ahead without the tables.
const LONGEST: Duration = Duration::from_secs(120);
/// How long the threads that build tables get to answer that they have nothing to do.
const FOR_AN_ANSWER: Duration = Duration::from_millis(10);

/// The tables that had been asked for at some moment, and were not all ready.
pub struct LateTables {
    built: Pending,
    give_up: Instant,
}

impl LateTables {
    /// Waits for the tables that have been asked for so far. Gives `None` if they are ready in time.
    pub fn after(files: &Files, most: Duration) -> Option<Self> {
        let built = files.after_jobs(Until::TablesAreBuilt);
        (!built.wait(most)).then(|| Self { built, give_up: Instant::now() + LONGEST })
    }

    /// Waits until it is time to give up, and says whether they have come.
    pub fn wait(self) -> bool {
        self.built.wait(self.give_up.saturating_duration_since(Instant::now()))
    }

    fn are_awaited(&self) -> bool {
        Instant::now() < self.give_up && !self.built.wait(Duration::ZERO)
    }
}

/// The tables that walks are waiting for.
pub struct Awaited {
    /// Those of what ran at the start, if the capture has begun without them. Every walk waits for these. A thread's time is kept
    /// meanwhile, and goes to the stack that is then found.
    pub at_start: Option<LateTables>,
    /// A process that comes later is met by a walk, which asks for its tables. So only the walks after that one can wait for them.
    for_repeats: Option<LateTables>,
}

impl Awaited {
    pub fn new(at_start: Option<LateTables>) -> Self {
        Self { at_start, for_repeats: None }
    }

    pub fn allows_walks(&mut self) -> bool {
        self.at_start.take_if(|tables| !tables.are_awaited());
        self.at_start.is_none()
    }

    /// Whether the threads whose stacks came out truncated may be walked again.
    pub fn allows_repeats(&mut self, files: &Files) -> bool {
        self.for_repeats = match self.for_repeats.take() {
            Some(tables) => Some(tables).filter(LateTables::are_awaited),
            None => LateTables::after(files, FOR_AN_ANSWER),
        };
        self.for_repeats.is_none()
    }
}
