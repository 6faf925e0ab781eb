//! Throw-away QEMU guests: each boots a kernel with an initramfs, runs one script, and powers off.

pub mod debian;
pub mod disk;
mod guest;
mod image;
mod modules;
mod qemu;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use guest::Guest;
pub use image::Image;

use crate::arch::Arch;
use crate::process::{Checked, quote};
use crate::{files, tools};

/// A guest that is ready to boot.
pub struct Machine {
    pub cpus: u32,
    pub memory_gib: u32,
    pub timeout: Duration,
    /// Put the `perf_event` controller on a cgroup v1 mount.
    pub cgroup_v1: bool,
    /// On arm64, make one instruction one nanosecond. The PMU counts instructions only then, but all runs slower.
    /// QEMU keeps one count for all CPUs, so it is exact only with one.
    pub count_instructions: bool,
    /// The image of a disk, whose systemd then runs the script. Of [`Self::image`] that sees only `/suites`.
    pub disk: Option<PathBuf>,
    /// Begins each line of its output.
    pub label: Option<String>,
    /// The guest's files.
    pub image: Image,
    guest: Guest,
    kernel: PathBuf,
    /// Holds the image and what the guest sends back.
    folder: TempDir,
}

impl Machine {
    /// Fetches and builds what `guest` needs, unless the cache has it.
    pub fn new(guest: &Guest) -> Result<Self> {
        tools::require_x86_host()?;
        tools::debian(tools::GUESTS)?;
        files::create_dir(&files::target())?;
        let folder = TempDir::with_prefix_in("guest-", files::target()).context("cannot make the guest's folder")?;
        let kernel = guest.kernel()?;
        let image = Image::new(folder.path().join("root"), guest.arch())?;
        modules::add_drivers(&image, &kernel)?;
        modules::add_test_pmu(&image, guest)?;
        Ok(Self {
            cpus: if guest.arch() == Arch::Aarch64 { 1 } else { 2 },
            memory_gib: 2,
            timeout: Duration::from_secs(600),
            cgroup_v1: false,
            count_instructions: true,
            disk: None,
            label: None,
            image,
            guest: guest.clone(),
            kernel,
            folder,
        })
    }

    /// Fills the cache with all that `guest` needs to boot.
    pub fn prepare(guest: &Guest) -> Result<()> {
        qemu::prepare(&Self { count_instructions: false, ..Self::new(guest)? })
    }

    /// Runs a shell script, in a folder with the path of our working folder, and returns its exit status. Its stdout
    /// and stderr go to ours. Those of `outputs` that then exist in the guest are copied to the host.
    pub fn run(&self, script: &str, outputs: &[PathBuf]) -> Result<u8> {
        let here = env::current_dir().context("cannot find the working folder")?;
        let mut collect = String::new();
        for (index, output) in outputs.iter().enumerate() {
            let output = here.join(output);
            // A folder that the host lacks must be missing in the guest too, so that profiler says so at the start.
            output.parent().filter(|folder| folder.is_dir()).map_or(Ok(()), |folder| self.image.add_folder(folder))?;
            collect += &format!("[ ! -f {0} ] || cp {0} /xtask/result/{index}\n", quote(output));
        }
        self.image.write("/xtask/job", format!("mkdir -p {0}\ncd {0}\n{script}\n", quote(&here)))?;
        self.image.write("/xtask/collect", collect)?;
        self.image.pack(&self.file("initramfs"))?;

        let status = qemu::boot(self).and_then(|()| self.unpack_result());
        let status = status.with_context(|| format!("{}\nguest {} failed", self.console(), self.guest.name()))?;
        for (index, output) in outputs.iter().enumerate() {
            if let Ok(content) = fs::read(self.file(&index.to_string())) {
                files::update(&here.join(output), content)?;
            }
        }
        if fs::read(self.file("oops")).is_ok_and(|lines| !lines.is_empty()) {
            anyhow::bail!("{}\nthe kernel of guest {} hit a bug", self.console(), self.guest.name());
        }
        Ok(status)
    }

    /// What the script wrote to stdout.
    pub fn stdout(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&files::read(&self.file("stdout"))?).into_owned())
    }

    fn unpack_result(&self) -> Result<u8> {
        let sent = self.file("result").metadata().is_ok_and(|result| result.len() > 0);
        anyhow::ensure!(sent, "it stopped without a result");
        Command::new("tar").args(["--extract", "--touch", "--file=result"]).current_dir(&self.folder).run()?;
        String::from_utf8_lossy(&files::read(&self.file("status"))?).trim().parse().context("it sent no exit status")
    }

    /// The end of the console's log.
    fn console(&self) -> String {
        let log = fs::read(self.file("console")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        format!("the guest's console ends with:\n{}", lines[lines.len().saturating_sub(100)..].join("\n"))
    }

    fn file(&self, name: &str) -> PathBuf {
        Path::join(self.folder.path(), name)
    }
}
