//! The slices of a profile, and the clock times that it covers.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde::Serialize;

/// A stretch of clock time, without its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Span {
    pub start_ns: u64,
    pub end_ns: u64,
}

impl Span {
    pub fn new(start_ns: u64, length_ns: u64) -> Self {
        Self { start_ns, end_ns: start_ns.saturating_add(length_ns) }
    }

    pub fn length_ns(self) -> u64 {
        self.end_ns.saturating_sub(self.start_ns)
    }

    /// The time that names a slice, given the round time at which it would begin if it were whole. A window from there holds it.
    pub fn shown_start(self, round_ns: u64) -> u64 {
        round_ns.max(self.start_ns - self.start_ns % 1_000_000_000)
    }

    /// From the first start to the last end.
    pub fn around(spans: &[Self]) -> Option<Self> {
        spans.iter().copied().reduce(Self::joined)
    }

    fn joined(self, other: Self) -> Self {
        Self { start_ns: self.start_ns.min(other.start_ns), end_ns: self.end_ns.max(other.end_ns) }
    }

    /// The same times in order, with spans that touch or overlap as one.
    pub fn union(mut spans: Vec<Self>) -> Vec<Self> {
        spans.sort();
        spans.dedup_by(|next, kept| {
            let touches = next.start_ns <= kept.end_ns;
            *kept = if touches { kept.joined(*next) } else { *kept };
            touches
        });
        spans
    }

    /// What lies between `spans`, which are a union.
    pub fn gaps(spans: &[Self]) -> impl ExactSizeIterator<Item = Self> {
        spans.windows(2).map(|pair| Self { start_ns: pair[0].end_ns, end_ns: pair[1].start_ns })
    }

    /// Its parts that are within `spans`, which are a union.
    pub fn within(self, spans: &[Self]) -> impl Iterator<Item = Self> {
        let later = &spans[spans.partition_point(|span| span.end_ns <= self.start_ns)..];
        let common = move |span: &Self| Self {
            start_ns: span.start_ns.max(self.start_ns),
            end_ns: span.end_ns.min(self.end_ns),
        };
        later.iter().take_while(move |span| span.start_ns < self.end_ns).map(common)
    }
}

/// The times that a reader asks for. A slice belongs to the window that it begins in, so windows that tile a period share no slice and miss none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub since: Option<u64>,
    pub until: Option<u64>,
}

impl Window {
    pub fn holds(self, start_ns: u64) -> bool {
        self.since.is_none_or(|since| start_ns >= since) && self.until.is_none_or(|until| start_ns < until)
    }

    pub fn is_set(self) -> bool {
        self.since.or(self.until).is_some()
    }
}

/// The next round length of which `slice_ns` is a whole part.
pub fn longer_slice(slice_ns: u64) -> u64 {
    const ROUND_MS: [u64; 15] = [
        100, 500, 1000, 5000, 15_000, 30_000, 60_000, 120_000, 600_000, 1_800_000, 3_600_000, 10_800_000, 21_600_000,
        43_200_000, 86_400_000,
    ];
    let fits = |&round: &u64| round > slice_ns && (slice_ns == 0 || round % slice_ns == 0 && round / slice_ns <= 10);
    ROUND_MS.map(|ms| ms * 1_000_000).into_iter().find(fits).unwrap_or(slice_ns.saturating_mul(2))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    /// The length of a whole slice, or 0 if each capture is one. A slice is shorter where a capture begins or ends.
    pub slice_ns: u64,
    /// By the round time at which each would begin if it were whole. They are in no order.
    slices: IndexMap<u64, Span, RandomState>,
    /// A union. It stays when the slices are forgotten.
    pub covered: Vec<Span>,
}

impl Timeline {
    pub fn new(slice_ns: u64, covered: Vec<Span>) -> Self {
        Self { slice_ns, slices: IndexMap::default(), covered }
    }

    /// All slices of one capture, in order. They are on round times.
    pub fn of_capture(slice_ns: u64, whole: Span) -> Self {
        let mut timeline = Self::new(slice_ns, vec![whole]);
        for number in whole.start_ns / slice_ns..=whole.end_ns.saturating_sub(1).max(whole.start_ns) / slice_ns {
            let Span { start_ns, end_ns } = Span::new(number * slice_ns, slice_ns);
            timeline.add(Span { start_ns: start_ns.max(whole.start_ns), end_ns: end_ns.min(whole.end_ns) });
        }
        timeline
    }

    pub fn len(&self) -> usize {
        self.slices.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slices.is_empty()
    }

    /// Each slice with the time at which it would begin if it were whole.
    pub fn slices(&self) -> impl ExactSizeIterator<Item = (u64, Span)> {
        self.slices.iter().map(|(&round_ns, &span)| (round_ns, span))
    }

    /// For each slice, the time that was recorded in it.
    pub fn recorded_ns(&self) -> Vec<u64> {
        self.slices.values().map(|span| span.within(&self.covered).map(Span::length_ns).sum()).collect()
    }

    /// Adds `span` to the slice that it begins in, and gives the index of that.
    pub fn add(&mut self, span: Span) -> u32 {
        self.add_at(span.start_ns - span.start_ns.checked_rem(self.slice_ns).unwrap_or(0), span)
    }

    pub fn add_at(&mut self, round_ns: u64, span: Span) -> u32 {
        let entry = self.slices.entry(round_ns);
        let index = entry.index() as u32;
        entry.and_modify(|own| *own = own.joined(span)).or_insert(span);
        index
    }

    /// Adds the slices of `other`, and gives our index for each. Ours must be at least as long, unless we have none. The times
    /// that it covers are left to the caller.
    pub fn merge(&mut self, other: &Self) -> Vec<u32> {
        self.slice_ns = self.slice_ns.max(other.slice_ns);
        let is_alike = self.slice_ns == other.slice_ns;
        other
            .slices()
            .map(|(round_ns, span)| if is_alike { self.add_at(round_ns, span) } else { self.add(span) })
            .collect()
    }

    /// The shortest length, from its own up, with which there are at most so many slices.
    pub fn slice_for(&self, most_slices: usize) -> u64 {
        let count = |slice_ns: u64| {
            foldhash::HashSet::from_iter(self.slices.values().map(|span| span.start_ns / slice_ns)).len()
        };
        let mut slice_ns = self.slice_ns;
        while self.len() > most_slices.max(2)
            && slice_ns < u64::MAX
            && (slice_ns == self.slice_ns || count(slice_ns) > most_slices.max(2))
        {
            slice_ns = longer_slice(slice_ns);
        }
        slice_ns
    }

    /// Joins its slices into longer ones, and gives the new index for each old one.
    pub fn coarsen(&mut self, slice_ns: u64) -> Vec<Option<u32>> {
        self.slice_ns = slice_ns;
        std::mem::take(&mut self.slices).into_values().map(|span| Some(self.add(span))).collect()
    }

    pub fn has_any_in(&self, window: Window) -> bool {
        self.slices.values().any(|span| window.holds(span.start_ns))
    }

    /// Keeps the slices of `window`, and gives the new index for each old one that is left.
    pub fn cut(&mut self, window: Window) -> Vec<Option<u32>> {
        let all = std::mem::take(&mut self.slices);
        let place = |(round_ns, span): (u64, Span)| window.holds(span.start_ns).then(|| self.add_at(round_ns, span));
        let places = all.into_iter().map(place).collect();
        let kept = Span::union(self.slices.values().copied().collect());
        self.covered = kept.into_iter().flat_map(|span| span.within(&self.covered)).collect();
        places
    }

    pub fn shift(&mut self, step_ns: i64) {
        let moved = |ns: u64| ns.saturating_add_signed(step_ns);
        let span = |span: Span| Span { start_ns: moved(span.start_ns), end_ns: moved(span.end_ns) };
        // The keys only have to stay apart.
        self.slices = self.slices().map(|(round_ns, own)| (round_ns.wrapping_add_signed(step_ns), span(own))).collect();
        self.covered = self.covered.iter().copied().map(span).collect();
    }
}
