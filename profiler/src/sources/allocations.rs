//! `allocated` and `live`: the blocks that allocators hand out, from breakpoints in the allocators that the target has.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use profiler_common::probe::Site;

use super::probes::{self, Files, Finder, Found, Placed, Probes};
use super::{Description, Members, Part, Request, Span, Tracker};
use crate::binaries::{self, Binary, image};
use crate::bpf::{Kernel, Needs};
use crate::profile::{Column, Kind};
use crate::scope::{self, Root, process};

/// Threads that can be inside an allocator at once.
const THREADS: u32 = 16_384;
const COST: &str =
    "--allocations stops the target at every call of its allocator, so one that allocates much runs many times slower";

pub const ALLOCATIONS: Description = Description {
    name: Column::ALLOCATED,
    unit: "bytes",
    needs,
    start: Some(start),
    always_takes_stacks: true,
    parts: &[Part::of_bytes(Column::ALLOCATED, Kind::Sum), Part::of_bytes(Column::LIVE, Kind::Level)],
    ..Description::DEFAULT
};

fn needs(request: &Request, needs: &mut Needs) {
    probes::need(request, needs, Allocators::PROGRAM).map("ALLOCATING", THREADS);
}

fn start(kernel: &Kernel, spans: &[Span], members: &Members) -> Result<Box<dyn Tracker>> {
    Ok(Box::new(Probes::start(kernel, Allocators { source: spans[0].number }, members)?))
}

fn is_library(path: &Path) -> bool {
    image::may_allocate(&path.file_name().unwrap_or_default().to_string_lossy())
}

struct Allocators {
    source: u8,
}

/// What looking into one file has brought.
#[derive(Default)]
struct Look {
    notes: Vec<String>,
    /// The libraries that it names and that may hold an allocator.
    libraries: Vec<String>,
}

impl Allocators {
    fn look(
        &self,
        files: &mut Files,
        root: &Arc<Root>,
        path: &Path,
        file: File,
        look: &mut Look,
    ) -> Result<Vec<Placed>> {
        files.decode(self.source, path, root, file, |binary: &Arc<Binary>| -> Result<Vec<(u64, Site)>> {
            let image::Allocator { sites, libraries, lacks } = binaries::find_allocator(binary)?;
            look.notes
                .extend(lacks.iter().map(|lack| format!("allocations in {} are missing: {lack}", path.display())));
            look.libraries.extend(libraries);
            Ok(sites)
        })
    }

    /// Looks into the program of `pid`, and into those of its libraries whose names are an allocator's.
    fn of_process(&self, files: &mut Files, pid: u32) -> Vec<Found> {
        let Ok(root) = Root::of_process(pid).map(Arc::new) else { return Vec::new() };
        let libraries = process::code_mappings(pid).into_iter().filter(|it| is_library(&it.path));
        let libraries = libraries.take(8).filter_map(|it| {
            Some((scope::open_mapped(pid, &it.addresses).or_else(|| root.open(&it.path).ok())?, it.path))
        });
        let program = PathBuf::from(format!("/proc/{pid}/exe"));
        let program = File::open(&program).ok().zip(program.read_link().ok());
        let found = |(file, path): (File, PathBuf)| {
            let mut look = Look::default();
            let placed = self.look(files, &root, &path, file, &mut look);
            let if_late = format!(
                "{} was probed a moment after it was loaded; its first allocations are missing",
                path.display()
            );
            Found {
                placed,
                if_late,
                if_failed: format!("allocations in {} are missing", path.display()),
                notes: look.notes,
            }
        };
        libraries.chain(program).map(found).collect()
    }

    /// Looks into the files that the command `program` will most likely load, so that its first allocations count too.
    fn of_command(&self, files: &mut Files, program: &Path, look: &mut Look) -> Vec<Placed> {
        let program = process::interpreter_of(program).unwrap_or_else(|| program.into());
        let (root, program) = (Arc::new(Root::host()), program.canonicalize().unwrap_or(program));
        let mut placed = Vec::new();
        let mut add = |path: &Path, look: &mut Look| match File::open(path)
            .map_err(Into::into)
            .and_then(|file| self.look(files, &root, path, file, look))
        {
            Ok(more) => placed.extend(more),
            Err(error) => look.notes.push(format!("allocations in {} are missing: {error:#}", path.display())),
        };
        add(&program, look);
        let variable = |name| std::env::var(name).unwrap_or_default();
        let (home, arch) = (program.parent().unwrap_or(&program), std::env::consts::ARCH);
        let own = [".", "../lib", "../lib/server"].map(|folder| home.join(folder));
        let system = [format!("/usr/lib/{arch}-linux-gnu"), format!("/lib/{arch}-linux-gnu")].map(PathBuf::from);
        let system = system.into_iter().chain(["/usr/lib64", "/usr/lib", "/usr/local/lib"].map(PathBuf::from));
        let folders: Vec<_> = std::env::split_paths(&variable("LD_LIBRARY_PATH")).chain(own).chain(system).collect();
        let preloaded = Vec::from_iter(variable("LD_PRELOAD").split([':', ' ']).map(String::from));
        let names: BTreeSet<_> = std::mem::take(&mut look.libraries).into_iter().chain(preloaded).collect();
        for name in names.iter().filter(|name| is_library(Path::new(name))) {
            folders.iter().find_map(|folder| folder.join(name).canonicalize().ok()).inspect(|path| add(path, look));
        }
        placed
    }
}

impl Finder for Allocators {
    const PROGRAM: &str = "allocator_reached";
    const FOLLOWS_LIBRARIES: bool = true;

    fn first(&self, files: &mut Files, pids: &[u32], command: &[PathBuf]) -> Result<(Vec<Placed>, Vec<String>)> {
        let mut look = Look { notes: vec![COST.into()], ..Look::default() };
        let mut all = Vec::new();
        let (preloaded, programs): (Vec<_>, Vec<_>) = command.iter().partition(|path| is_library(path));
        for program in programs {
            look.libraries.extend(preloaded.iter().map(|path| path.to_string_lossy().into_owned()));
            all.extend(self.of_command(files, program, &mut look));
        }
        for Found { placed, if_failed, notes, .. } in pids.iter().flat_map(|&pid| self.of_process(files, pid)) {
            look.notes.extend(notes);
            match placed {
                Ok(placed) => all.extend(placed),
                Err(error) => look.notes.push(format!("{if_failed}: {error:#}")),
            }
        }
        Ok((all, look.notes))
    }

    fn later(&self, files: &mut Files, pid: u32, _: bool) -> Vec<Found> {
        self.of_process(files, pid)
    }
}
