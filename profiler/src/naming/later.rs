//! Naming a saved profile's frames afterwards, from files that are matched by build id.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Names, Symbolizer};
use crate::binaries::debug_files::by_build_id;
use crate::binaries::debuginfod::Fetched;
use crate::binaries::{Binary, image};
use crate::profile::{Frame, FrameId, Place, Profile, Stack, Symbol};
use crate::scope::Root;

/// How many entries of one directory tree are looked at.
const MOST_VISITED: usize = 200_000;

#[derive(Default)]
struct Search {
    symbolizer: Symbolizer,
    /// The offsets still without a name, by build id.
    wanted: BTreeMap<String, Vec<u64>>,
    names: HashMap<(String, u64), Vec<Symbol>>,
}

impl Search {
    fn consult(&mut self, binary: Binary) {
        let Some(id) = binary.module.build_id.clone() else { return };
        let Some(offsets) = self.wanted.remove(&id) else { return };
        for (offset, image::Names { symbols, .. }) in
            offsets.iter().zip(self.symbolizer.name_file(&Arc::new(binary), &offsets))
        {
            if symbols.is_empty() {
                // This may be the stripped binary, with its debug file yet to come.
                self.wanted.entry(id.clone()).or_default().push(*offset);
            } else {
                self.names.insert((id.clone(), *offset), symbols);
            }
        }
        self.symbolizer.files.sweep();
    }
}

/// Names the frames that have only a build id and an offset. The directories may hold debug files or unstripped
/// binaries, under any name and at any depth.
pub fn name_later(profile: &mut Profile, debug_dirs: &[PathBuf]) {
    let mut wanted = BTreeMap::<_, Vec<_>>::new();
    for (id, offset) in profile.frames.iter().filter_map(unnamed) {
        wanted.entry(id.to_owned()).or_default().push(offset);
    }
    let mut search = Search { wanted, ..Search::default() };
    search.symbolizer.files.finder.directories = debug_dirs.to_vec();
    for directory in debug_dirs {
        let indexed: Vec<PathBuf> = search.wanted.keys().map(|id| by_build_id(directory, id)).collect();
        for path in indexed.into_iter().chain(walk(directory)) {
            if search.wanted.is_empty() {
                break;
            }
            open(&path).into_iter().for_each(|binary| search.consult(binary));
        }
    }
    for id in search.wanted.keys().cloned().collect::<Vec<_>>() {
        let Symbolizer { files, notes, .. } = &mut search.symbolizer;
        if let Fetched::File(file) = files.finder.servers.fetch(&id, notes) {
            search.consult(Binary::new(file, format!("the debug file for {id}"), None));
        }
    }
    let Search { mut symbolizer, wanted, names } = search;
    symbolizer.take_notes().into_iter().for_each(|note| profile.note(note));
    if !names.is_empty() {
        rename(profile, &names);
    } else if !wanted.is_empty() && !debug_dirs.is_empty() {
        profile.note("no file in the debug directories names any of the unnamed frames; build ids must match".into());
    }
}

/// The build id and offset of a frame that needs a name. A saved file can hold any text as a build id.
fn unnamed(frame: &Frame) -> Option<(&str, u64)> {
    let Place::File { module, offset } = &frame.place else { return None };
    let id = module.build_id.as_deref().filter(|id| id.len() > 2 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    frame.symbols.is_empty().then_some((id, *offset))
}

fn open(path: &Path) -> Option<Binary> {
    let (root, path) = (Root::host(), path.canonicalize().ok()?);
    Some(Binary::new(root.open(&path).ok()?, path.to_string_lossy().into_owned(), Some(Arc::new(root))))
}

/// `top` and all below it, nearest first. Links to directories are followed only at the top.
fn walk(top: &Path) -> impl Iterator<Item = PathBuf> {
    let mut queue = VecDeque::from([(top.to_owned(), true)]);
    let visit = move || {
        let (path, enter) = queue.pop_front()?;
        for entry in enter.then(|| fs::read_dir(&path).ok()).flatten().into_iter().flatten().flatten() {
            queue.push_back((entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir())));
        }
        Some(path)
    };
    std::iter::from_fn(visit).take(MOST_VISITED)
}

/// A newly named frame may equal one that had its name already, so frames and rows are entered afresh.
fn rename(profile: &mut Profile, names: &HashMap<(String, u64), Vec<Symbol>>) {
    let mut ids = Vec::new();
    for mut frame in std::mem::take(&mut profile.frames) {
        if let Some(symbols) = unnamed(&frame).and_then(|(id, offset)| names.get(&(id.to_owned(), offset))) {
            (frame.symbols, frame.function_start) = (symbols.clone(), None);
        }
        ids.push(profile.intern(frame));
    }
    for (stack, sums) in std::mem::take(&mut profile.stacks) {
        let frames = stack.frames.iter().map(|FrameId(old)| ids[*old as usize]).collect();
        let row = profile.sums_mut(Stack { frames, ..stack });
        row.samples = row.samples.saturating_add(sums.samples);
        row.values.iter_mut().zip(sums.values).for_each(|(sum, value)| *sum = sum.saturating_add(value));
    }
}
