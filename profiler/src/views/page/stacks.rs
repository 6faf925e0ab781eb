//! The stacks as the page's script gets them: by function for the graph, and by source line for the chosen function.

use indexmap::IndexSet;
use serde::Serialize;

use crate::profile::{FrameId, Functions, Origin, Profile, Stack};
use crate::text::printable;

/// A list of paths, with shared prefixes left out. Each path adds the number of items that it shares with the one before,
/// counted from the root, then the number of further items, and then those.
#[derive(Default, Serialize)]
pub struct Paths(Vec<u32>);

impl Paths {
    pub fn of<'a>(paths: impl Iterator<Item = &'a [u32]>) -> Self {
        let (mut packed, mut previous) = (Vec::new(), &[][..]);
        for path in paths {
            let shared = path.iter().zip(previous).take_while(|(a, b)| a == b).count();
            packed.extend([shared as u32, (path.len() - shared) as u32].iter().chain(&path[shared..]));
            previous = path;
        }
        Self(packed)
    }
}

/// The source lines that stacks pass. Frames with no line are left out.
#[derive(Serialize)]
pub struct Lines {
    /// Each line's function, and its name: `cart.py:12`.
    names: Vec<(u32, String)>,
    paths: Paths,
    /// The row of each path.
    rows: Vec<usize>,
}

impl Lines {
    pub fn new<'a>(profile: &Profile, functions: &Functions, rows: impl Iterator<Item = &'a Stack>) -> Self {
        let mut names = IndexSet::<_, foldhash::fast::RandomState>::default();
        let of_frame = |id: u32| {
            let symbols = Vec::from_iter(functions.of_frames(&[FrameId(id)]))
                .into_iter()
                .zip(&profile.frame(FrameId(id)).symbols);
            let lines =
                symbols.filter_map(|(function, it)| Some((function, printable(&it.short_position()?).into_owned())));
            Vec::from_iter(lines.map(|line| names.insert_full(line).0 as u32))
        };
        let by_frame = Vec::from_iter((0..profile.frames.len() as u32).map(of_frame));
        let path = |stack: &Stack| Vec::from_iter(stack.frames.iter().flat_map(|id| &by_frame[id.0 as usize]).copied());
        let mut paths = Vec::from_iter(rows.map(path).zip(0..).filter(|(path, _)| !path.is_empty()));
        paths.sort_unstable();
        Self {
            names: Vec::from_iter(names),
            paths: Paths::of(paths.iter().map(|(path, _)| &path[..])),
            rows: paths.iter().map(|&(_, row)| row).collect(),
        }
    }
}

/// A letter for the origin of each function.
pub fn origins(profile: &Profile, functions: &Functions) -> String {
    let mut origins = vec![Origin::Unknown; functions.names().len()];
    for (frame, id) in profile.all_frames().zip(0..) {
        for (function, origin) in functions.of_frames(&[FrameId(id)]).zip(frame.origins()) {
            // Several programs may have a function of one name, such as `main`. It is the application's if one of them is.
            if origins[function as usize] != Origin::Application {
                origins[function as usize] = origin;
            }
        }
    }
    let letter = |origin| match origin {
        Origin::Application => 'a',
        Origin::Library => 'l',
        Origin::Runtime => 'r',
        Origin::Kernel => 'k',
        Origin::Unknown => '?',
    };
    origins.into_iter().map(letter).collect()
}
