//! Naming a saved profile's frames afterwards, from files that are matched by build id.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Names, Symbolizer};
use crate::binaries::debug_files::by_build_id;
use crate::binaries::debuginfod::Fetched;
use crate::binaries::{Binary, image};
use crate::profile::{Frame, Place, Profile, Symbol};
use crate::scope::Root;

/// How many entries of one directory tree are looked at.
const MOST_VISITED: usize = 200_000;

/// What a frame must have, so that it is not looked up again.
#[derive(Clone, Copy, Default)]
pub enum Detail {
    #[default]
    Name,
    Line,
}

impl Detail {
    fn is_in(self, symbols: &[Symbol]) -> bool {
        symbols.iter().any(|symbol| matches!(self, Self::Name) || symbol.line.is_some())
    }

    /// The build id and offset of a frame that lacks it. A saved file can hold any text as a build id.
    fn lacking(self, frame: &Frame) -> Option<(&str, u64)> {
        let Place::File { module, offset } = &frame.place else { return None };
        let id =
            module.build_id.as_deref().filter(|id| id.len() > 2 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        (!self.is_in(&frame.symbols)).then_some((id, *offset))
    }
}

#[derive(Default)]
struct Search {
    detail: Detail,
    symbolizer: Symbolizer,
    /// The offsets that still lack the detail, by build id.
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
            if !self.detail.is_in(&symbols) {
                // This may be the stripped binary, with its debug file yet to come.
                self.wanted.entry(id.clone()).or_default().push(*offset);
            }
            if !symbols.is_empty() {
                self.names.insert((id.clone(), *offset), symbols);
            }
        }
        self.symbolizer.files.sweep();
    }
}

/// Names the frames that lack `detail`, by their build id and offset. The directories may hold debug files or unstripped
/// binaries, under any name and at any depth.
pub fn name_later(profile: &mut Profile, debug_dirs: &[PathBuf], detail: Detail) {
    let mut wanted = BTreeMap::<_, Vec<_>>::new();
    for (id, offset) in profile.all_frames().filter_map(|frame| detail.lacking(frame)) {
        wanted.entry(id.to_owned()).or_default().push(offset);
    }
    let mut search = Search { detail, wanted, ..Search::default() };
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
    let Search { mut symbolizer, wanted, names, .. } = search;
    symbolizer.take_notes().into_iter().for_each(|note| profile.note(note));
    if !names.is_empty() {
        profile.change_frames(|frame| {
            if let Some(symbols) = detail.lacking(frame).and_then(|(id, offset)| names.get(&(id.to_owned(), offset))) {
                (frame.symbols, frame.function_start) = (symbols.clone(), None);
            }
        });
    } else if !wanted.is_empty() && !debug_dirs.is_empty() {
        profile.note("no file in the debug directories names any of the unnamed frames; build ids must match".into());
    }
}

pub(super) fn open(path: &Path) -> Option<Binary> {
    let (root, path) = (Root::host(), path.canonicalize().ok()?);
    Some(Binary::new(root.open(&path).ok()?, path.to_string_lossy().into_owned(), Some(Arc::new(root))))
}

/// `top` and all below it, nearest first. Links to directories are followed only at the top.
pub(super) fn walk(top: &Path) -> impl Iterator<Item = PathBuf> {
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
