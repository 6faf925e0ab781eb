//! The files that no sample has met yet. They are kept open for a while, in case their processes end first.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub const KEPT_FOR: Duration = Duration::from_secs(20);

/// It goes into the queue for unwind tables with its file, and keeps that file from expiring. A file that was closed while
/// it waited would get no table, and its runtime would not be recognised.
#[derive(Default)]
pub struct Ticket(Arc<()>);

struct Entry<File> {
    since: Instant,
    ticket: Weak<()>,
    _file: File,
}

/// The oldest first.
pub struct Kept<File>(Vec<Entry<File>>);

impl<File> Default for Kept<File> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<File> Kept<File> {
    pub fn add(&mut self, file: File, now: Instant) -> Ticket {
        let ticket = Ticket::default();
        self.0.push(Entry { since: now, ticket: Arc::downgrade(&ticket.0), _file: file });
        ticket
    }

    /// Lets go of the old files, many at a time. Says whether there were any.
    pub fn expire(&mut self, now: Instant) -> bool {
        let is_older = |entry: &Entry<File>, age| now - entry.since > age && entry.ticket.strong_count() == 0;
        let is_due = self.0.first().is_some_and(|entry| is_older(entry, KEPT_FOR));
        if is_due {
            self.0.retain(|entry| !is_older(entry, KEPT_FOR / 2));
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_stays_open_however_long_it_waits_for_its_table() {
        let (mut kept, start, files) = (Kept::default(), Instant::now(), [Arc::new(0), Arc::new(1)]);
        let [built, waiting] = files.each_ref().map(|file| kept.add(file.clone(), start));
        let are_kept = || files.each_ref().map(|file| Arc::strong_count(file) > 1);
        drop(built);
        assert!(!kept.expire(start + KEPT_FOR) && are_kept() == [true, true]);
        assert!(kept.expire(start + 100 * KEPT_FOR) && are_kept() == [false, true]);
        assert!(!kept.expire(start + 100 * KEPT_FOR));
        drop(waiting);
        assert!(kept.expire(start + 100 * KEPT_FOR) && are_kept() == [false, false]);
    }
}
