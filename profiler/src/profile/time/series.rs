//! One figure by slice.

/// What the cells of a series hold.
pub mod part {
    /// In a row: its samples, and after them each column.
    pub const SAMPLES: u32 = 0;

    pub fn column(index: usize) -> u32 {
        1 + index as u32
    }

    /// In a histogram, or in a series of one number.
    pub const SUM: u32 = 0;
    pub const UNFINISHED: u32 = 1;
    pub const FIRST_BUCKET: u32 = 2;

    pub fn bucket(index: u16) -> u32 {
        FIRST_BUCKET + u32::from(index)
    }

    /// The parts from here on do not add up: of two, the larger stays.
    pub const HIGHEST: u32 = 1 << 13;
    /// The complement of the lowest value.
    pub const NOT_LOWEST: u32 = HIGHEST + 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    /// An index into the timeline.
    pub slice: u32,
    pub part: u32,
    pub value: u64,
}

/// The cells that are not 0, in the order of their slices and parts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Series(Vec<Cell>);

impl Series {
    pub fn cells(&self) -> &[Cell] {
        &self.0
    }

    pub fn add(&mut self, slice: u32, part: u32, value: u64) {
        if value == 0 {
            return;
        }
        // Time mostly moves forward.
        let found = match self.0.last() {
            Some(last) if (last.slice, last.part) >= (slice, part) => {
                self.0.binary_search_by_key(&(slice, part), |cell| (cell.slice, cell.part))
            }
            _ => Err(self.0.len()),
        };
        match found {
            Ok(index) if part >= part::HIGHEST => self.0[index].value = self.0[index].value.max(value),
            Ok(index) => self.0[index].value = self.0[index].value.saturating_add(value),
            Err(index) => {
                // Most rows only ever get one sample and its value.
                self.0.reserve_exact(if self.0.is_empty() { 2 } else { 0 });
                self.0.insert(index, Cell { slice, part, value });
            }
        }
    }

    /// Adds the cells of `other`, each at the slice and the part that `place` gives for it, if any.
    pub fn merge(&mut self, other: &Self, place: impl Fn(&Cell) -> Option<(u32, u32)>) {
        for cell in &other.0 {
            place(cell).into_iter().for_each(|(slice, part)| self.add(slice, part, cell.value));
        }
    }

    /// Moves each cell to the slice that `places` has for its own, or drops it.
    pub fn regroup(&mut self, places: &[Option<u32>]) {
        let before = std::mem::take(self);
        self.merge(&before, |cell| Some((places[cell.slice as usize]?, cell.part)));
    }

    /// The cells of each slice that has any.
    pub fn by_slice(&self) -> impl Iterator<Item = &[Cell]> {
        self.0.chunk_by(|a, b| a.slice == b.slice)
    }

    /// The slices in which it has some of one part, with how much.
    pub fn of(&self, part: u32) -> impl Iterator<Item = (u32, u64)> {
        self.0.iter().filter(move |cell| cell.part == part).map(|cell| (cell.slice, cell.value))
    }

    /// The slices of a histogram in which it has values, each with the count of one bucket.
    pub fn counts(&self) -> impl Iterator<Item = (u32, u64)> {
        let buckets = self.0.iter().filter(|cell| (part::FIRST_BUCKET..part::HIGHEST).contains(&cell.part));
        buckets.map(|cell| (cell.slice, cell.value))
    }
}
