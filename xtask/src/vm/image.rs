//! A guest's files: busybox, the init script, and host programs with their shared libraries.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::debian;
use crate::arch::Arch;
use crate::files;
use crate::process::Checked;

/// The guest's root, as a folder on the host.
pub struct Image {
    root: PathBuf,
    arch: Arch,
}

impl Image {
    pub fn new(root: PathBuf, arch: Arch) -> Result<Self> {
        let image = Self { root, arch };
        image.add_as(&busybox(arch)?, Path::new("/bin/busybox"))?;
        image.write("/init", include_str!("init.sh"))?;
        image.write("/xtask/run_job", include_str!("run_job.sh"))?;
        fs::set_permissions(image.root.join("init"), Permissions::from_mode(0o755))?;
        Ok(image)
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        files::update(&self.staged(Path::new(path))?, content).map(drop)
    }

    pub fn add_folder(&self, path: &Path) -> Result<()> {
        files::create_dir(&self.staged(path)?)
    }

    /// Copies a host file to the same path in the guest, with the libraries that it needs.
    pub fn add(&self, path: &Path) -> Result<()> {
        self.add_as(path, path)
    }

    /// Copies all that is in `folder` to the guest's folder `to`, over what is there.
    pub fn add_tree(&self, folder: &Path, to: &str) -> Result<()> {
        let to = self.staged(Path::new(to))?;
        files::create_dir(&to)?;
        Command::new("cp").args(["--archive", "--remove-destination"]).arg(folder.join(".")).arg(to).run()
    }

    /// Like [`Self::add`], for a word that may or may not name a file.
    pub fn add_if_file(&self, path: &Path) -> Result<()> {
        let is_kernels = ["/proc", "/sys", "/dev"].iter().any(|folder| path.starts_with(folder));
        if is_kernels || !path.is_file() {
            return Ok(());
        }
        match elf_machine(path)? {
            Some(machine) if machine != self.machine() && is_applet(path)? => self.link_applet(path),
            _ => self.add(path),
        }
    }

    /// Puts a host program on the guest's `PATH`, unless busybox has one of that name.
    pub fn add_unless_applet(&self, program: &Path) -> Result<()> {
        match is_applet(program)? {
            true => Ok(()),
            false => self.add_as(program, &Path::new("/bin").join(program.file_name().unwrap_or_default())),
        }
    }

    /// Copies a host file to `to` in the guest, with the libraries that it needs.
    pub fn add_as(&self, from: &Path, to: &Path) -> Result<()> {
        let staged = self.staged(to)?;
        if staged.exists() {
            return Ok(());
        }
        files::copy(from, &staged)?;
        let Some(machine) = elf_machine(from)? else { return Ok(()) };
        ensure!(machine == self.machine(), "{} is not a program for {}", from.display(), self.arch.name());

        let mut readelf = Command::new("readelf");
        let listing = readelf.args(["--wide", "--program-headers", "--dynamic"]).arg(from).env("LC_ALL", "C").text()?;
        for loader in bracketed(&listing, "[Requesting program interpreter: ").map(Path::new) {
            self.add_library(loader.file_name().unwrap_or_default().as_ref(), &[], loader)?;
        }
        let origin = fs::canonicalize(from)?.with_file_name("");
        let own_folders = bracketed(&listing, "path: [").flat_map(|list| list.split(':'));
        let own_folders: Vec<_> =
            own_folders.map(|folder| folder.replace("$ORIGIN", &origin.to_string_lossy()).into()).collect();
        for name in bracketed(&listing, "Shared library: [").map(Path::new) {
            self.add_library(name, &own_folders, &Path::new("/lib").join(self.arch.gnu_target()).join(name))?;
        }
        Ok(())
    }

    fn add_library(&self, name: &Path, own_folders: &[PathBuf], to: &Path) -> Result<()> {
        let target = self.arch.gnu_target();
        let system = [format!("/usr/lib/{target}"), format!("/usr/{target}/lib"), "/usr/local/lib".into()];
        let folders = own_folders.iter().cloned().chain(system.map(PathBuf::from)).chain(["/usr/lib".into()]);
        let Some(library) = folders.map(|folder| folder.join(name)).find(|path| path.is_file()) else {
            bail!("cannot find the library {} for {}", name.display(), self.arch.name());
        };
        self.add_as(&library, to)
    }

    /// Lets busybox stand in for a host program of the wrong architecture, such as `/bin/sh`.
    fn link_applet(&self, path: &Path) -> Result<()> {
        let staged = self.staged(path)?;
        match staged.exists() {
            true => Ok(()),
            false => files::copy(&self.root.join("bin/busybox"), &staged),
        }
    }

    /// Writes the initramfs.
    pub fn pack(&self, archive: &Path) -> Result<()> {
        let archive = File::create(archive).with_context(|| format!("cannot write {}", archive.display()))?;
        let script = "find . -print0 | cpio --null --create --format=newc --owner=0:0 --quiet";
        Command::new("sh").args(["-c", script]).current_dir(&self.root).stdout(archive).run_as_is()
    }

    /// Where a guest's path lies on the host. No number of `..` leads out of the root.
    fn staged(&self, path: &Path) -> Result<PathBuf> {
        let mut inside = PathBuf::new();
        for component in path::absolute(path)?.components() {
            match component {
                Component::Normal(name) => inside.push(name),
                Component::ParentDir => {
                    // The guest can go up only from a folder that it has.
                    files::create_dir(&self.root.join(&inside))?;
                    inside.pop();
                }
                _ => {}
            }
        }
        Ok(self.root.join(inside))
    }

    fn machine(&self) -> u16 {
        match self.arch {
            Arch::X86_64 => libc::EM_X86_64,
            Arch::Aarch64 => libc::EM_AARCH64,
        }
    }
}

fn busybox(arch: Arch) -> Result<PathBuf> {
    Ok(debian::unpacked(&format!("busybox-{}", arch.name()), arch, &["busybox-static".into()])?.join("bin/busybox"))
}

fn is_applet(program: &Path) -> Result<bool> {
    let applets = Command::new(busybox(Arch::HOST)?).arg("--list").text()?;
    Ok(applets.lines().any(|applet| program.ends_with(applet)))
}

/// The `e_machine` of an ELF file; `None` for any other file.
fn elf_machine(path: &Path) -> Result<Option<u16>> {
    let mut header = Vec::new();
    let read = File::open(path).and_then(|file| file.take(20).read_to_end(&mut header));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(match header[..] {
        [0x7f, b'E', b'L', b'F', .., low, high] => Some(u16::from_le_bytes([low, high])),
        _ => None,
    })
}

/// On each line of readelf's output that has `opening`, the text from there to the closing bracket.
fn bracketed<'a>(listing: &'a str, opening: &'a str) -> impl Iterator<Item = &'a str> {
    listing.lines().filter_map(move |line| line.split_once(opening)?.1.strip_suffix(']'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_the_root() {
        let root = tempfile::tempdir().unwrap();
        let image = Image { root: root.path().to_owned(), arch: Arch::HOST };
        assert_eq!(image.staged(Path::new("/a/../../../etc/./b")).unwrap(), root.path().join("etc/b"));
    }
}
