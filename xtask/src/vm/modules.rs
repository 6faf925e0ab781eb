//! The kernel modules that a guest loads: drivers from the kernel's package, and the test PMU.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{Guest, Image};
use crate::arch::Arch;
use crate::files;
use crate::process::Checked;

/// For the channels to the host, a disk, loop devices and overlayfs. One that a kernel has no file for is taken as built in.
const DRIVERS: [&str; 5] = ["virtio_pci", "virtio_console", "virtio_blk", "loop", "overlay"];

/// Adds the drivers of a kernel at `ROOT/boot/vmlinuz-VERSION`, from `ROOT/lib/modules/VERSION`.
pub fn add_drivers(image: &Image, kernel: &Path) -> Result<()> {
    let mut order = Vec::new();
    if let Some((root, version)) = root_and_version(kernel) {
        let folders = ["lib/modules", "usr/lib/modules"].map(|folder| root.join(folder).join(version));
        let available = folders.iter().find(|folder| folder.join("kernel").is_dir());
        let available = available.map_or(Ok(Vec::new()), |folder| files::below(folder))?;
        for name in DRIVERS {
            add_driver(image, &available, name, &mut order)?;
        }
    }
    image.write("/xtask/drivers", order.iter().map(|module| format!("insmod {module}\n")).collect::<String>())
}

fn root_and_version(kernel: &Path) -> Option<(&Path, &str)> {
    Some((kernel.parent()?.parent()?, kernel.file_name()?.to_str()?.strip_prefix("vmlinuz-")?))
}

/// Adds a module, and puts it in `order` after those that it depends on.
fn add_driver(image: &Image, available: &[PathBuf], name: &str, order: &mut Vec<String>) -> Result<()> {
    let is_named = |file: &&PathBuf| file.ends_with(format!("{name}.ko")) || file.ends_with(format!("{name}.ko.xz"));
    let path = format!("/xtask/{name}.ko");
    let Some(file) = available.iter().find(is_named).filter(|_| !order.contains(&path)) else { return Ok(()) };
    // With --force, xz passes on a file that is not compressed.
    let unpacked = Command::new("xz").args(["--decompress", "--force", "--stdout"]).arg(file).output();
    let module = unpacked.context("cannot run xz")?.stdout;
    let needs = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends=")).unwrap_or_default();
    for dependency in String::from_utf8_lossy(needs).split_terminator(',') {
        add_driver(image, available, dependency, order)?;
    }
    image.write(&path, module)?;
    order.push(path);
    Ok(())
}

/// Builds the test PMU and adds it, if the guest is one of Debian's for x86-64.
pub fn add_test_pmu(image: &Image, guest: &Guest) -> Result<()> {
    let Guest::Debian { arch: Arch::X86_64, .. } = guest else { return Ok(()) };
    let kernel = guest.kernel()?;
    let (root, version) = root_and_version(&kernel).context("the kernel image has no version in its name")?;
    let headers = root.join(format!("usr/src/linux-headers-{version}"));
    // The Makefile beside these headers only includes this one, by the path that it has once installed.
    let makefile = root.join(format!("usr/src/linux-headers-{}/Makefile", version.replace("cloud-amd64", "common")));

    let folder = files::target().join("test-pmu").join(version);
    let changed =
        files::update(&folder.join("test_pmu.c"), files::read(&files::checkout().join("tests/pmu/test_pmu.c"))?)?;
    files::update(&folder.join("Kbuild"), "obj-m := test_pmu.o\nccflags-y := -Werror\n")?;
    let module = folder.join("test_pmu.ko");
    if changed || !module.exists() {
        // A failed build must not leave the module of an older source.
        let _ = std::fs::remove_file(&module);
        let mut make = Command::new("make");
        make.args(["--silent", "--directory"]).arg(headers).arg("--file").arg(makefile);
        make.arg(format!("M={}", folder.display())).args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"]).run()?;
    }
    image.write("/xtask/test_pmu.ko", files::read(&module)?)
}
