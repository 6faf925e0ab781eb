//! Debian packages of any architecture, unpacked into the cache and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::process::Checked;
use crate::{files, tools};

/// The folder `name` in the cache, which holds the files of `packages` and of the kernel packages or libraries that they need.
pub fn unpacked(name: &str, arch: Arch, packages: &[String]) -> Result<PathBuf> {
    cached(name, &format!("{} ({})", packages.join(" "), arch.debian()), |work| {
        let apt = |program| private_apt(program, work, arch);
        tools::update_lists(apt("apt-get"));

        // Revisions leave the archive, so the meta-packages say which to take.
        let mut wanted = packages.to_vec();
        let mut next = 0;
        while let Some(package) = wanted.get(next) {
            let listing = apt("apt-cache").args(["depends", package]).text()?;
            for dependency in dependencies(&listing, packages == ["linux-perf"]) {
                if !wanted.iter().any(|known| known == dependency) {
                    wanted.push(dependency.to_owned());
                }
            }
            next += 1;
        }
        apt("apt-get").arg("download").args(wanted).run()
    })
}

/// The folder in the cache that holds the files of Debian 12's backport of `package`, from this machine's mirror.
pub fn backported(package: &str) -> Result<PathBuf> {
    cached(package, &format!("the backport of {package}"), |work| {
        let sources = work.join("backports.list");
        files::update(&sources, format!("deb {} bookworm-backports main\n", mirror()?))?;
        let apt = || {
            let mut apt = private_apt("apt-get", work, Arch::HOST);
            apt.arg(format!("-oDir::Etc::SourceList={}", sources.display())).arg("-oDir::Etc::SourceParts=-");
            apt
        };
        tools::update_lists(apt());
        apt().args(["download", package]).run()
    })
}

/// Where this machine gets Debian 12 from.
pub fn mirror() -> Result<String> {
    let query = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)", "Release: bookworm"];
    let mirrors = Command::new("apt-get").args(query).text()?;
    Ok(mirrors.lines().next().context("no source has the suite bookworm")?.into())
}

/// The folder `name` in the cache. If there is none, it is made from the packages that `download` puts in a folder.
fn cached(name: &str, what: &str, download: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let guests = files::cache().join("guests");
    let folder = guests.join(name);
    if folder.exists() {
        return Ok(folder);
    }
    let _lock = files::lock_cache()?;
    if !folder.exists() {
        eprintln!("downloading {what} into {}", folder.display());
        let work = guests.join("partial");
        files::clear_dir(&work)?;
        files::create_dir(&work.join("lists/partial"))?;
        download(&work).with_context(|| format!("cannot fetch {what}; apt needs Debian 12's sources"))?;
        for file in files::below(&work)?.iter().filter(|file| file.extension().is_some_and(|ending| ending == "deb")) {
            Command::new("dpkg-deb").arg("--extract").arg(file).arg(work.join("root")).run()?;
        }
        fs::rename(work.join("root"), &folder).with_context(|| format!("cannot make {}", folder.display()))?;
        files::clear_dir(&work)?;
    }
    Ok(folder)
}

/// With lists of its own in `work`, apt needs neither root nor multiarch.
fn private_apt(program: &str, work: &Path, arch: Arch) -> Command {
    let mut command = Command::new(program);
    command.current_dir(work).arg("-q=2");
    let (work, arch) = (work.display(), arch.debian());
    command.args([format!("-oDir::State::Lists={work}/lists"), format!("-oDir::Cache={work}")]);
    command.args([format!("-oAPT::Architecture={arch}"), format!("-oAPT::Architectures={arch}")]);
    command.args(["-oDir::State::Status=/dev/null", "-oAPT::Sandbox::User=root"]);
    command.arg(format!("-oDir::Cache::pkgcache={work}/packages.bin"));
    command
}

/// The parts of a kernel, or with `libraries` those, among the dependencies that `apt-cache depends` lists.
fn dependencies(listing: &str, libraries: bool) -> impl Iterator<Item = &str> {
    let prefixes: &[&str] =
        if libraries { &["lib", "zlib"] } else { &["linux-image-", "linux-headers-", "linux-kbuild-"] };
    let is_part = move |name: &&str| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let names = listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    names.filter(is_part).filter(|name| !name.ends_with("-unsigned"))
}
