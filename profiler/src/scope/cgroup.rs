//! Cgroups: the hierarchy that we report, and paths in it.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// One mounted hierarchy.
#[derive(Clone, Debug, Default)]
pub struct Hierarchy {
    /// `None` if no cgroup file system is mounted here.
    mount: Option<PathBuf>,
    /// The path and the id of the cgroup at the mount point.
    top: String,
    top_id: u64,
    pub is_v1: bool,
    /// Events can be opened on its cgroups.
    pub has_perf_events: bool,
    /// Where the v1 `cpu` and `memory` controllers are mounted.
    cpu_mount: Option<PathBuf>,
    memory_mount: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup {
    /// As in `/proc/PID/cgroup`.
    pub path: String,
    pub id: u64,
    folder: PathBuf,
}

/// `path`, its parent, and so on up to `/`.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    Path::new(path).ancestors().filter_map(Path::to_str).filter(|path| !path.is_empty())
}

/// Whether `path` is `ancestor` or lies below it.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    Path::new(path).starts_with(ancestor)
}

fn join<'a>(top: &str, names: impl Iterator<Item = &'a str>) -> String {
    let path = names.fold(top.trim_end_matches('/').to_owned(), |path, name| path + "/" + name);
    if path.is_empty() { "/".into() } else { path }
}

impl Hierarchy {
    /// The hierarchy with the `perf_event` controller, unless `names` exist only in v2.
    pub fn holding(names: &[String]) -> Self {
        let text = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let mounts: Vec<_> = text.lines().filter_map(|line| procfs::process::MountInfo::from_line(line).ok()).collect();
        let v1 = |controller| {
            mounts.iter().find(|mount| mount.fs_type == "cgroup" && mount.super_options.contains_key(controller))
        };
        // If cgroup2 is mounted more than once on the same directory, the last mount hides the earlier ones.
        let v2 = mounts.iter().find(|mount| mount.fs_type == "cgroup2");
        let v2 = v2.and_then(|first| {
            mounts.iter().rfind(|mount| mount.fs_type == "cgroup2" && mount.mount_point == first.mount_point)
        });
        let all = [v1("perf_event"), v2].into_iter().flatten().enumerate().map(|(rank, mount)| Self {
            // A mount that was made outside our cgroup namespace shows a root that begins with `/..`, which gives no
            // names to build paths from. Its top is taken as the root of the hierarchy.
            top: if mount.root.starts_with("/..") { "/".into() } else { mount.root.clone() },
            top_id: mount.mount_point.metadata().map_or(0, |folder| folder.ino()),
            mount: Some(mount.mount_point.clone()),
            is_v1: mount.fs_type == "cgroup",
            has_perf_events: rank == 0,
            cpu_mount: v1("cpu").map(|mount| mount.mount_point.clone()),
            memory_mount: v1("memory").map(|mount| mount.mount_point.clone()),
        });
        let all: Vec<_> = all.collect();
        let holds = |hierarchy: &&Self| names.iter().all(|name| hierarchy.find(name).is_ok());
        all.iter().find(holds).or(all.first()).cloned().unwrap_or_default()
    }

    /// The cgroup that a user means by `typed`.
    pub fn find(&self, typed: &str) -> Result<Cgroup> {
        let mount = self.mount.as_ref().context("no cgroup file system is mounted; mount cgroup2 on /sys/fs/cgroup")?;
        let typed = typed.trim();
        let given = Path::new("/").join(typed.strip_prefix("0::").unwrap_or(typed));
        let below =
            given.strip_prefix(mount).or_else(|_| given.strip_prefix(&self.top)).unwrap_or(&given).to_string_lossy();
        let names: Vec<_> = below.split('/').filter(|name| !["", "."].contains(name)).collect();
        ensure!(!names.contains(&".."), "a cgroup's path cannot hold `..`: {typed}");
        let folder = mount.join(names.join("/"));
        match folder.metadata() {
            Ok(found) if found.is_dir() => {
                Ok(Cgroup { path: join(&self.top, names.into_iter()), id: found.ino(), folder })
            }
            _ => bail!(
                "there is no cgroup `{typed}` under {}; /proc/PID/cgroup shows the one a process is in",
                mount.display()
            ),
        }
    }

    /// The path of the cgroup whose ancestors, from the root down to itself, have these ids and names.
    pub fn path_of(&self, chain: &[(u64, String)]) -> String {
        let names = |from: usize| chain[from..].iter().map(|(_, name)| name.as_str()).filter(|name| !name.is_empty());
        match chain.iter().position(|&(id, _)| id == self.top_id) {
            Some(top) => join(&self.top, names(top + 1)),
            // The cgroup is not below our mount. The prefix `/..` keeps its path from being mistaken for that of a
            // cgroup that is.
            None => join(if self.mount.is_some() { "/.." } else { "/" }, names(0)),
        }
    }

    /// The cgroup at the mount point, with its descendants.
    pub fn all(&self) -> Vec<Cgroup> {
        self.find("/").map(|top| top.with_descendants()).unwrap_or_default()
    }

    /// The memory that is charged to the cgroup at `path`, unless that has been made anew and so no longer has this `id`.
    pub fn charged(&self, path: &str, id: u64) -> Option<crate::profile::Charged> {
        let own = self.find(path).ok().filter(|cgroup| cgroup.id == id)?;
        let Some(mount) = &self.memory_mount else { return super::charged::read(&own.folder) };
        // In version 1 each controller has its own tree. Container runtimes use one path in all, but nothing makes them.
        let folder = mount.join(Path::new(path).strip_prefix(&self.top).ok()?);
        let theirs = Cgroup { folder: folder.clone(), ..own.clone() }.pids();
        own.pids().first().is_none_or(|pid| theirs.contains(pid)).then(|| super::charged::read(&folder))?
    }

    /// For how long the CPU limit of the cgroup at `path` has held it back since it was made.
    pub fn throttled_ns(&self, path: &str) -> Option<u64> {
        let below = Path::new(path).strip_prefix(&self.top).ok()?;
        let stat =
            std::fs::read_to_string(self.cpu_mount.as_ref().or(self.mount.as_ref())?.join(below).join("cpu.stat"))
                .ok()?;
        stat.lines().find_map(|line| match line.split_once(' ')? {
            ("throttled_time", ns) => ns.parse().ok(),
            ("throttled_usec", us) => us.parse::<u64>().ok()?.checked_mul(1000),
            _ => None,
        })
    }
}

impl Cgroup {
    pub fn open(&self) -> Result<OwnedFd> {
        Ok(std::fs::File::open(&self.folder).with_context(|| format!("cannot open the cgroup {}", self.path))?.into())
    }

    pub fn with_descendants(self) -> Vec<Self> {
        use std::os::unix::fs::DirEntryExt;
        let (mut found, mut next) = (Vec::new(), vec![self]);
        while let Some(cgroup) = next.pop() {
            // A directory with no subdirectories has a link count of 2. Checking that saves listing the control files
            // of every leaf cgroup.
            if cgroup.folder.metadata().is_ok_and(|folder| folder.nlink() != 2) {
                let entries = cgroup.folder.read_dir().into_iter().flatten().flatten();
                next.extend(entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| {
                    Self {
                        path: join(&cgroup.path, [&*entry.file_name().to_string_lossy()].into_iter()),
                        id: entry.ino(),
                        folder: entry.path(),
                    }
                }));
            }
            found.push(cgroup);
        }
        found
    }

    /// Whether the cgroup that was found is still there.
    pub fn exists(&self) -> bool {
        self.folder.metadata().is_ok_and(|folder| folder.ino() == self.id)
    }

    /// The processes in this cgroup itself.
    pub fn pids(&self) -> Vec<u32> {
        let list = std::fs::read_to_string(self.folder.join("cgroup.procs")).unwrap_or_default();
        list.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid != 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_finds_the_same_cgroup() {
        let mount = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(mount.path().join("a/b")).unwrap();
        let hierarchy = Hierarchy { mount: Some(mount.path().into()), top: "/".into(), ..Hierarchy::default() };
        for typed in ["a/b", "/a/b/", " a//b\r\n", "./a/b", "0::/a/b", &format!("{}/a/b/", mount.path().display())] {
            assert_eq!(hierarchy.find(typed).unwrap().path, "/a/b", "{typed}");
        }
        assert!(hierarchy.find("a/../a").is_err() && hierarchy.find("b").is_err());
        let paths: Vec<_> = hierarchy.all().into_iter().map(|cgroup| cgroup.path).collect();
        assert_eq!(paths, ["/", "/a", "/a/b"]);
    }

    #[test]
    fn paths_start_at_the_mount() {
        let hierarchy = Hierarchy { mount: Some("/m".into()), top: "/".into(), top_id: 5, ..Hierarchy::default() };
        let path = |chain: &[(u64, &str)]| {
            hierarchy.path_of(&chain.iter().map(|&(id, name)| (id, name.into())).collect::<Vec<_>>())
        };
        assert_eq!(path(&[(1, ""), (5, "pod"), (6, "app")]), "/app");
        assert_eq!(path(&[(1, ""), (5, "pod")]), "/");
        assert_eq!(path(&[(1, ""), (7, "app")]), "/../app");
    }
}
