//! A target's executables and libraries, and their debug files.
//!
//! They come from containers and may be built to hurt, so only confined child processes parse them. One gives a
//! [`summary`] of a file's [`headers`], and the [`worker`] finds names with [`image`]. Unwind tables have a child of
//! their own, under the same confinement.

mod binary;
pub mod debug_files;
pub mod debuginfod;
pub mod headers;
pub mod held;
pub mod image;
pub mod jit;
mod notes;
pub mod summary;
pub mod worker;

use std::sync::Arc;

use anyhow::{anyhow, bail};
use profiler_common::probe::Site;

pub use binary::{Binary, Identity};
use debug_files::Finder;
pub use headers::Headers;
pub use jit::JitProcess;
pub use notes::Notes;
use worker::{Answer, Question, Worker};
pub use worker::{SUBCOMMAND as WORKER_SUBCOMMAND, serve as run_worker};

/// Longer names are shortened. Real ones of this length are templates that nobody reads in full.
pub const LONGEST_NAME: usize = 1024;

/// A name from a target's file as text. A long one loses its middle, since a method's own name comes last. A checksum takes
/// the place of that, so that no two names become one.
pub fn text(bytes: &[u8]) -> String {
    const KEPT_AT_EACH_END: usize = LONGEST_NAME / 2 - 8;
    let whole = String::from_utf8_lossy(bytes);
    if whole.len() <= LONGEST_NAME {
        return whole.into_owned();
    }
    let mut checksum = flate2::Crc::new();
    checksum.update(bytes);
    let (head, tail) =
        (whole.floor_char_boundary(KEPT_AT_EACH_END), whole.ceil_char_boundary(whole.len() - KEPT_AT_EACH_END));
    format!("{}...{:08x}...{}", &whole[..head], checksum.sum(), &whole[tail..])
}

/// The sites at which probes see the calls of the function `name` begin and end, each with its file offset. The name
/// may be mangled or not.
pub fn find_function(binary: &Arc<Binary>, name: &str) -> anyhow::Result<Vec<(u64, Site)>> {
    let path = &binary.module.path;
    match ask_once(binary, Question::Function(name.trim().to_owned()))? {
        Answer::Function(found) => found.map_err(|why| anyhow!("cannot probe `{name}` in {path}: {why}")),
        _ => bail!("cannot read the symbols of {path}"),
    }
}

/// The same for all the functions of the allocator that `binary` has, if it has one.
pub fn find_allocator(binary: &Arc<Binary>) -> anyhow::Result<image::Allocator> {
    match ask_once(binary, Question::Allocator)? {
        Answer::Allocator(found) => found.map_err(|why| anyhow!(why)),
        _ => bail!("its symbols cannot be read"),
    }
}

/// The instructions at these file offsets, which must be in rising order, and those around them.
pub fn disassemble(binary: &Arc<Binary>, offsets: &[u64]) -> anyhow::Result<Vec<image::Disassembled>> {
    match ask_once(binary, Question::Instructions(offsets.into()))? {
        Answer::Instructions(found) => Ok(found),
        _ => bail!("its code cannot be read"),
    }
}

fn ask_once(binary: &Arc<Binary>, question: Question) -> anyhow::Result<Answer> {
    let sources = || Finder::default().sources(binary, false, &mut Notes::default());
    let answer = Worker::default().ask(0, sources, question, None);
    summary::end_child();
    answer.map_err(|why| anyhow!("cannot read the symbols of {}: {why}", binary.module.path))
}
