//! The kernel memory that holds unwind tables. It is made in arenas as tables need it, and is not mapped here between
//! uses.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use aya_obj::generated::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, bpf_map_type};
use profiler_common::frame::ObjectId;
use profiler_common::tables::TablePlace;

use super::{HashMap, Object, Shared, sys};

/// The arenas, and the index of the tables in them.
pub struct Arenas {
    all: OwnedFd,
    /// Each with its length in words.
    arenas: Vec<(OwnedFd, u32)>,
    places: HashMap<ObjectId, TablePlace>,
}

impl Arenas {
    pub fn new(object: &Object) -> Result<Self> {
        let all = object.map("ARENAS")?.fd.try_clone()?;
        Ok(Self { all, arenas: Vec::new(), places: HashMap::open(object, "TABLES")? })
    }

    /// Makes the next arena.
    pub fn grow(&mut self, words: u32) -> Result<()> {
        let flags = BPF_F_INNER_MAP | BPF_F_MMAPABLE;
        let arena = sys::create_array(bpf_map_type::BPF_MAP_TYPE_ARRAY, 8, words, flags).context("BPF_MAP_CREATE")?;
        sys::set_descriptor(self.all.as_fd(), self.arenas.len() as u32, Some(arena.as_fd()))
            .context("BPF_MAP_UPDATE_ELEM")?;
        self.arenas.push((arena, words));
        Ok(())
    }

    /// Writes the table of `file`, and then lets the programs find it.
    pub fn insert(&mut self, file: ObjectId, place: TablePlace, words: &[u64]) -> Result<()> {
        let (arena, len) = &self.arenas[place.arena as usize];
        let arena = Shared::<u64>::new(arena.as_fd(), *len).context("mmap")?;
        arena.words()[place.start as usize..].iter().zip(words).for_each(|(slot, &word)| slot.store(word, Relaxed));
        self.places.insert(file, place).context("BPF_MAP_UPDATE_ELEM")
    }

    pub fn map_all(&self) -> Result<Vec<Shared<u64>>> {
        self.arenas.iter().map(|(arena, len)| Shared::new(arena.as_fd(), *len).context("mmap")).collect()
    }

    /// Has the programs walk `file` by frame pointers instead of waiting for its table.
    pub fn do_without(&mut self, file: ObjectId) -> Result<()> {
        self.places.insert(file, TablePlace::default()).context("BPF_MAP_UPDATE_ELEM")
    }

    /// Takes tables out of use. Once this returns, no program is still reading them.
    pub fn remove(&mut self, files: &[ObjectId]) -> Result<()> {
        files.iter().try_for_each(|&file| self.places.remove(file)).context("BPF_MAP_DELETE_ELEM")?;
        let first = self.arenas.first().map(|(arena, _)| arena.as_fd());
        first
            .map_or(Ok(()), |first| sys::set_descriptor(self.all.as_fd(), 0, Some(first)))
            .context("BPF_MAP_UPDATE_ELEM")
    }
}
