//! What a machine offers to count: the PMUs in sysfs and the tracepoints in tracefs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use regex::{Regex, RegexBuilder};
use rustix::fs::{CWD, Dir, FileType, Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::Tracepoint;
use super::pmu::{Alias, Pmu};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

pub struct Machine {
    /// By name.
    pub(super) pmus: Vec<Pmu>,
    /// The events of vendors' tables whose PMU this machine lacks, each with the name of that.
    pub(super) without_pmu: BTreeMap<String, String>,
    pub(super) sysfs: PathBuf,
    may_mount: bool,
    /// tracefs's `events` directory.
    tracefs: OnceLock<rustix::io::Result<OwnedFd>>,
}

impl Machine {
    pub fn host() -> Self {
        Self { may_mount: true, ..Self::at(Path::new("/sys")) }
    }

    /// The machine that the tree at `sysfs` describes.
    pub fn at(sysfs: &Path) -> Self {
        let devices = fs::read_dir(sysfs.join("bus/event_source/devices")).into_iter().flatten().flatten();
        let mut pmus: Vec<_> = devices.filter_map(|device| Pmu::read(&device.path())).collect();
        pmus.sort_by(|a, b| a.name.cmp(&b.name));
        Self { pmus, without_pmu: BTreeMap::new(), sysfs: sysfs.into(), may_mount: false, tracefs: OnceLock::new() }
    }

    /// The core PMUs of a machine with several kinds of CPU, by first CPU; none on other machines.
    pub(super) fn hybrid_pmus(&self) -> Vec<&Pmu> {
        let mut cores: Vec<_> = self.pmus.iter().filter(|pmu| pmu.is_core()).collect();
        cores.sort_by_key(|pmu| &pmu.cpus);
        if cores.len() > 1 { cores } else { Vec::new() }
    }

    pub fn has_pmu(&self, name: &str) -> bool {
        self.pmus.iter().any(|pmu| pmu.name == name)
    }

    /// Every event that a PMU names, as `pmu/name/`.
    pub fn named_events(&self) -> impl Iterator<Item = (String, &Alias)> {
        self.pmus
            .iter()
            .flat_map(|pmu| pmu.aliases.iter().map(|(name, alias)| (format!("{}/{name}/", pmu.name), alias)))
    }

    /// Why an event of the vendor's tables, if `wanted` accepts one, is not among those.
    pub fn why_absent(&self, wanted: impl Fn(&str) -> bool) -> Option<String> {
        let (name, pmu) = self.without_pmu.iter().find(|(name, _)| wanted(name))?;
        Some(format!("`{name}` is in the tables, but this machine has no PMU `{pmu}`; see `profiler doctor`"))
    }

    fn tracefs(&self) -> Result<&OwnedFd> {
        let found = self.tracefs.get_or_init(|| {
            match openat(CWD, self.sysfs.join("kernel/tracing/events"), DIRECTORY, Mode::empty()) {
                Err(_) if self.may_mount => {
                    openat(private_tracefs(MountAttrFlags::MOUNT_ATTR_RDONLY)?, "events", DIRECTORY, Mode::empty())
                }
                mounted => mounted,
            }
        });
        found.as_ref().map_err(|error| {
            anyhow!("cannot read tracefs: {error}; run as root, or mount it readable at /sys/kernel/tracing")
        })
    }

    fn directories(&self, path: &str) -> Result<Vec<String>> {
        let list = |tracefs| -> io::Result<Vec<String>> {
            let mut names = Vec::new();
            for entry in Dir::new(openat(tracefs, path, DIRECTORY, Mode::empty())?)? {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy();
                if entry.file_type() == FileType::Directory && !name.starts_with('.') {
                    names.push(name.into_owned());
                }
            }
            names.sort();
            Ok(names)
        };
        list(self.tracefs()?).with_context(|| format!("cannot list events/{path} in tracefs"))
    }

    /// The tracepoints whose system and name match these patterns, as `system:name`.
    pub fn tracepoints(&self, system: &str, name: &str) -> Result<Vec<String>> {
        let (system, name) = (wildcard(system)?, wildcard(name)?);
        let mut found = Vec::new();
        for system in self.directories(".")?.iter().filter(|known| system.is_match(known)) {
            // The `ftrace` system lists the record types of the kernel's tracers, which are not tracepoints. Only its
            // `print` is offered as an event.
            let wanted = |known: &String| name.is_match(known) && (system != "ftrace" || known == "print");
            found.extend(self.directories(system)?.into_iter().filter(wanted).map(|name| format!("{system}:{name}")));
        }
        Ok(found)
    }

    /// The tracepoint that [`Self::tracepoints`] calls `name`.
    pub(super) fn tracepoint(&self, name: &str) -> Result<Tracepoint> {
        let path = format!("{}/format", name.replace(':', "/"));
        let read = |tracefs| io::read_to_string(File::from(openat(tracefs, &path, OFlags::CLOEXEC, Mode::empty())?));
        let format = read(self.tracefs()?).with_context(|| format!("cannot read events/{path} in tracefs"))?;
        Tracepoint::parse(&format).with_context(|| format!("events/{path} in tracefs gives no ID"))
    }
}

/// The root of a new tracefs mount that is attached to no directory. Other processes cannot see the mount, and it goes
/// away when the descriptor is closed.
fn private_tracefs(attributes: MountAttrFlags) -> rustix::io::Result<OwnedFd> {
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}

/// The root of a tracefs in which events can be defined.
pub fn writable_tracefs() -> rustix::io::Result<OwnedFd> {
    const MOUNTED: &str = "/sys/kernel/tracing";
    match rustix::fs::access(format!("{MOUNTED}/uprobe_events"), rustix::fs::Access::WRITE_OK) {
        Ok(()) => openat(CWD, MOUNTED, DIRECTORY, Mode::empty()),
        Err(_) => private_tracefs(MountAttrFlags::empty()),
    }
}

/// Matches whole names, in any case, against a shell pattern with `*`, `?` and `[...]`.
pub fn wildcard(pattern: &str) -> Result<Regex> {
    let rules = [(r"\*", ".*"), (r"\?", "."), (r"\[!", "[^"), (r"\[", "["), (r"\]", "]"), (r"\-", "-")];
    let body = rules.iter().fold(regex::escape(pattern), |body, (shell, regex)| body.replace(shell, regex));
    let built = RegexBuilder::new(&format!("^{body}$")).case_insensitive(true).build();
    built.map_err(|_| anyhow!("`{pattern}` is not a valid pattern; check its brackets"))
}
