//! What the values in another tool's pprof file mean: which count samples, which comes first, and in what unit.

use anyhow::{Result, ensure};

use super::proto::{ValueType, field};
use super::read::{Document, MOST_NOTES};
use crate::profile::{Column, Profile, Sums};

/// Longer names of values, and longer comments, are cut.
const MOST_CHARS: usize = 500;

/// One kind of value in the file.
struct Kind {
    /// Its position in each sample.
    index: usize,
    column: Column,
    /// From the file's unit to the column's.
    factor: u64,
}

pub struct Layout {
    kinds: Vec<Kind>,
    /// The position of a value that tells the number of samples, and how much of it is one sample.
    samples: Option<(usize, u64)>,
}

fn cut(text: &str) -> String {
    text.chars().take(MOST_CHARS).collect()
}

impl Layout {
    pub fn of(document: &Document<'_>) -> Result<Self> {
        let mut kinds: Vec<Kind> = Vec::new();
        for (index, kind) in document.all::<ValueType>(field::SAMPLE_TYPE).enumerate() {
            let kind = kind?;
            let unit = cut(document.string(kind.unit)?);
            let (unit, factor) = match &*unit.to_ascii_lowercase() {
                "nanoseconds" | "nanosecond" | "ns" => ("ns", 1),
                "microseconds" | "microsecond" | "us" => ("ns", 1_000),
                "milliseconds" | "millisecond" | "ms" => ("ns", 1_000_000),
                "seconds" | "second" | "s" => ("ns", 1_000_000_000),
                "bytes" | "byte" => ("bytes", 1),
                "" => ("count", 1),
                _ => (&*unit, 1),
            };
            let mut key = cut(document.string(kind.name)?);
            if kinds.iter().any(|earlier| earlier.column.key == key) {
                key = format!("{key}#{}", index + 1);
            }
            kinds.push(Kind { index, column: Column { key, unit: unit.into(), ..Column::default() }, factor });
        }
        ensure!(!kinds.is_empty(), "it is pprof with no sample types, so it holds no values");

        let named = |name: &str| kinds.iter().position(|kind| kind.column.key == name);
        let counted = named("samples").or(named("sample")).map(|index| (index, 1));
        let period = document.number(field::PERIOD);
        let period_type = document.all::<ValueType>(field::PERIOD_TYPE).next().transpose()?.unwrap_or_default();
        let periodic = named(document.string(period_type.name)?).filter(|_| period > 1).map(|index| (index, period));
        // As in pprof, the last kind is the main one unless the file names another.
        let main = named(document.string(document.number(field::DEFAULT_SAMPLE_TYPE))?).unwrap_or(kinds.len() - 1);
        kinds[..=main].rotate_right(1);
        kinds.retain(|kind| kind.index == main || Some((kind.index, 1)) != counted);
        Ok(Self { kinds, samples: counted.or(periodic) })
    }

    /// Gives `profile` its columns, and the file's comments as notes.
    pub fn describe(&self, document: &Document<'_>, profile: &mut Profile) -> Result<()> {
        profile.columns = self.kinds.iter().map(|kind| kind.column.clone()).collect();
        for comment in document.comments().take(MOST_NOTES / 100) {
            // pprof does not show comments that start with `#`, so neither do we.
            let comment = comment?;
            if !comment.is_empty() && !comment.starts_with('#') {
                profile.note(cut(comment));
            }
        }
        Ok(())
    }

    pub fn sums(&self, values: &[u64]) -> Result<Sums> {
        ensure!(
            values.iter().all(|&value| value.cast_signed() >= 0),
            "it has negative values, so it is a difference of two profiles; give those to `profiler diff`"
        );
        let scaled = self.kinds.iter().map(|kind| values[kind.index].saturating_mul(kind.factor));
        Ok(Sums::new(self.samples.map_or(0, |(index, each)| values[index].div_ceil(each)), scaled.collect()))
    }
}
