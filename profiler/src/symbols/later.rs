//! Naming a saved profile's frames afterwards, from files that are matched by build id.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::debug_files::by_build_id;
use super::{Binary, Root, Symbolizer};
use crate::profile::{Frame, FrameId, Place, Profile, Stack, Symbol};

/// How many entries of one directory tree are looked at.
const MOST_VISITED: usize = 200_000;

/// The offsets without a name, by build id.
type Wanted = BTreeMap<String, Vec<u64>>;

/// Names the frames that have only a build id and an offset. The directories may hold debug files or unstripped
/// binaries, under any name and at any depth.
pub fn name_later(profile: &mut Profile, debug_dirs: &[PathBuf]) {
    let mut wanted = Wanted::new();
    for (id, offset) in profile.frames.iter().filter_map(unnamed) {
        wanted.entry(id.to_owned()).or_default().push(offset);
    }
    let mut symbolizer = Symbolizer::new();
    symbolizer.files.finder.directories = debug_dirs.to_vec();
    let mut names = HashMap::new();
    for directory in debug_dirs {
        let indexed: Vec<PathBuf> = wanted.keys().map(|id| by_build_id(directory, id)).collect();
        let mut paths = indexed.into_iter().chain(walk(directory));
        while let Some(path) = (!wanted.is_empty()).then(|| paths.next()).flatten() {
            let Some(binary) = open(&path) else { continue };
            let Some(id) = &binary.module.build_id else { continue };
            let Some(offsets) = wanted.get_mut(id) else { continue };
            let found = offsets.iter().zip(symbolizer.name_file(&binary, offsets));
            names.extend(found.filter(|(_, symbols)| !symbols.is_empty()).map(|(at, it)| ((id.clone(), *at), it)));
            // This may be the stripped binary, with its debug file yet to come.
            offsets.retain(|offset| !names.contains_key(&(id.clone(), *offset)));
            if offsets.is_empty() {
                wanted.remove(id);
            }
        }
    }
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

fn open(path: &Path) -> Option<Arc<Binary>> {
    let (root, path) = (Root::host(), path.canonicalize().ok()?);
    Some(Arc::new(Binary::new(root.open(&path).ok()?, path.to_string_lossy().into_owned(), Some(Arc::new(root)))))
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
            frame.symbols = symbols.clone();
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
