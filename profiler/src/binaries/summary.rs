//! All that the privileged process knows of a file's contents: what identifies it, and where its names are.
//!
//! Even that takes an ELF parser, so a confined child finds it out. Each thread that asks has a child of its own, so
//! opening a file never waits behind a table, behind names, or behind another thread's hung file.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::headers::{Headers, LONGEST_LINK, hex, is_build_id};
use super::worker::{Confined, confine, wire};

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "header-worker";

/// Reading is bounded, so only a file system that does not answer takes this long.
const MOST_TIME: Duration = Duration::from_secs(20);
/// The child keeps nothing between files and starts in milliseconds, so it stays only for a burst of new files.
pub const IDLE: Duration = Duration::from_secs(3);

thread_local! {
    static CHILD: RefCell<Option<Confined>> = const { RefCell::new(None) };
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// In lower-case hex.
    pub build_id: Option<String>,
    pub has_dwarf: bool,
    pub has_symbol_table: bool,
    pub debug_link: Option<DebugLink>,
    pub shared_link: Option<SharedLink>,
}

/// `.gnu_debuglink`: the separate debug file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DebugLink {
    pub name: Vec<u8>,
    pub checksum: u32,
}

/// `.gnu_debugaltlink` or `.debug_sup`: the file into which `dwz` moved what several debug files have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedLink {
    pub name: Vec<u8>,
    pub build_id: String,
}

impl Summary {
    /// `None` if the file is not ELF, or if the child could not tell.
    pub fn of(file: &File) -> Option<Self> {
        loop {
            let running = CHILD.take();
            let is_fresh = running.is_none();
            let child = running.or_else(|| Confined::start(SUBCOMMAND).ok())?;
            let sent = wire::send(&child.socket, &(), &[file.as_fd()]);
            match sent.and_then(|()| wire::receive::<Option<Self>>(&child.socket, Instant::now() + MOST_TIME)) {
                Ok((summary, _)) if summary.as_ref().is_none_or(Self::is_well_formed) => {
                    CHILD.set(Some(child));
                    return summary;
                }
                // It may have left for idleness.
                Err(error) if !is_fresh && error.kind() != io::ErrorKind::TimedOut => {}
                _ => return None,
            }
        }
    }

    /// Build ids become parts of paths on the host and of URLs, so the child's word is not taken for them.
    fn is_well_formed(&self) -> bool {
        let (debug, shared) = (self.debug_link.as_ref(), self.shared_link.as_ref());
        let mut names = debug.map(|link| &link.name).into_iter().chain(shared.map(|link| &link.name));
        let mut ids = self.build_id.iter().chain(shared.map(|link| &link.build_id));
        names.all(|name| name.len() as u64 <= LONGEST_LINK) && ids.all(|id| is_build_id(id))
    }

    fn parse(file: &File) -> Option<Self> {
        let headers = Headers::read(file)?;
        let debug_link =
            |(name, rest): (_, Vec<u8>)| Some(DebugLink { name, checksum: u32::from_le_bytes(*rest.last_chunk()?) });
        let shared_link = |(name, rest): (_, Vec<u8>)| Some(SharedLink { name, build_id: hex(&rest)? });
        // DWARF 5 has a section of its own for that: a version and a flag, the name, and an id behind its length. The
        // shared file has the same section, with no name.
        let supplement = headers.link(file, ".debug_sup", 3);
        let supplement = supplement.and_then(|(name, rest)| shared_link((name, rest.get(1..)?.to_vec())));
        let own_id = supplement.as_ref().filter(|link| link.name.is_empty()).map(|link| link.build_id.clone());
        Some(Self {
            has_dwarf: headers.section(".debug_info").is_some(),
            has_symbol_table: headers.section(".symtab").is_some(),
            debug_link: headers.link(file, ".gnu_debuglink", 0).and_then(debug_link),
            shared_link: headers
                .link(file, ".gnu_debugaltlink", 0)
                .and_then(shared_link)
                .or(supplement.filter(|_| own_id.is_none())),
            build_id: own_id.or(headers.build_id),
        })
    }
}

/// Collects this thread's child if it has left for idleness. Says whether one is still running.
pub fn reap() -> bool {
    CHILD.with_borrow_mut(|child| {
        child.take_if(|child| child.has_ended());
        child.is_some()
    })
}

/// Ends this thread's child, for a thread that will not come back to [`reap`] it.
pub fn end_child() {
    CHILD.take();
}

/// Runs the child. Each request is a file and nothing else.
pub fn serve() -> anyhow::Result<()> {
    let socket = confine(c"profiler-elf")?;
    // The first request gets longer, since a parent on a slow machine would take an early exit for a crash.
    let mut wait = MOST_TIME;
    while let Ok(((), mut files)) = wire::receive(&socket, Instant::now() + std::mem::replace(&mut wait, IDLE)) {
        let file = File::from(files.pop().context("no file was sent")?);
        wire::send(&socket, &Summary::parse(&file), &[])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::process::{Signal, kill_process};

    use super::*;

    #[test]
    fn the_child_answers_and_is_replaced_when_it_has_gone() {
        let file = File::open("/proc/self/exe").unwrap();
        let expected = Summary::parse(&file).unwrap();
        assert_eq!(Summary::of(&file).as_ref(), Some(&expected));
        CHILD.with_borrow(|child| kill_process(child.as_ref().unwrap().pid(), Signal::KILL).unwrap());
        assert_eq!(Summary::of(&file), Some(expected));
        assert_eq!(Summary::of(&tempfile::tempfile().unwrap()), None);
    }

    #[test]
    fn a_build_id_cannot_be_a_path() {
        let accepts = |id: &str| {
            let link = SharedLink { name: Vec::new(), build_id: id.into() };
            let own = Summary { build_id: Some(id.into()), ..Summary::default() };
            [own, Summary { shared_link: Some(link), ..Summary::default() }].map(|summary| summary.is_well_formed())
        };
        assert_eq!(accepts("00ff"), [true; 2]);
        assert_eq!(["", "a", "../../etc", "00FF", &"a".repeat(200)].map(accepts), [[false; 2]; 5]);
    }
}
