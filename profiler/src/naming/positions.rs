//! Asking the worker where a file's samples are, in a compiler's terms.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::files::{CHUNK, Files};
use crate::binaries::image::Position;
use crate::binaries::worker::{Answer, Question};
use crate::binaries::{Binary, Notes};
use crate::profile::add;

/// That a line has no sample says something only in a function that has this many.
const ENOUGH_SAMPLES: u64 = 10;

type Positions = BTreeMap<u64, Vec<Position>>;

/// By offset: those that have `samples`, and one for each other line of their functions.
pub fn read(binary: &Arc<Binary>, debug_dirs: &[PathBuf], samples: &BTreeMap<u64, u64>) -> Option<Positions> {
    let (mut files, offsets) = (Files::default(), Vec::from_iter(samples.keys().copied()));
    files.finder.directories = debug_dirs.to_vec();
    files.name(binary, &offsets, &mut Notes::default());
    let mut positions = at(&mut files, binary, &offsets).filter(|found| !found.is_empty())?;

    // By function, one of its offsets and all of its samples.
    let mut functions = BTreeMap::new();
    for (offset, found) in &positions {
        add(&mut functions.entry(found[0].function.clone()).or_insert((*offset, 0)).1, samples[offset]);
    }
    for (offset, _) in functions.into_values().filter(|&(_, samples)| samples >= ENOUGH_SAMPLES) {
        let Answer::LinesAround(lines) = files.ask_dwarf(binary, Question::LinesAround(offset))? else { return None };
        positions.extend(at(&mut files, binary, &lines)?);
    }
    Some(positions)
}

/// Those of `offsets` that have any.
fn at(files: &mut Files, binary: &Arc<Binary>, offsets: &[u64]) -> Option<Positions> {
    let mut all = Positions::new();
    for chunk in offsets.chunks(CHUNK) {
        let Answer::Positions(found) = files.ask_dwarf(binary, Question::Positions(chunk.into()))? else { return None };
        all.extend(chunk.iter().copied().zip(found).filter(|(_, positions)| !positions.is_empty()));
    }
    Some(all)
}
