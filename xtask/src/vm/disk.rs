//! The disk of a guest that is a whole Debian system, with systemd and the container engines.
//!
//! It is Debian 13, since the Docker of Debian 12 does not know `CAP_BPF`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::debian;
use crate::process::{Checked, as_root};
use crate::{files, tools};

const PACKAGES: &str = "systemd-sysv,dbus-user-session,libpam-systemd,apparmor,procps,\
                        docker.io,docker-cli,containerd,podman,crun,uidmap,lxc";

/// The path of the disk's image, which is made unless the cache has it.
pub fn with_engines() -> Result<PathBuf> {
    let guests = files::cache().join("guests");
    let (image, root, draft) =
        (guests.join("engines-trixie.ext4"), guests.join("engines"), guests.join("engines.partial"));
    tools::debian(&["e2fsprogs", "mmdebstrap"])?;
    let _lock = files::lock_cache()?;
    if image.exists() {
        return Ok(image);
    }
    eprintln!("installing Debian 13 with {PACKAGES} into {}", image.display());
    let run = |program| as_root(program, &[("PATH", tools::path())]);
    let remove_root = || run("rm").args(["--recursive", "--force", "--one-file-system"]).arg(&root).run();
    remove_root()?;
    let options = ["--quiet", "--variant=essential", "--include", PACKAGES, "trixie"];
    run("mmdebstrap").args(options).arg(&root).arg(debian::mirror()?).run()?;
    files::update(&draft, "")?;
    run("mke2fs").args(["-q", "-t", "ext4", "-d"]).arg(&root).arg(&draft).arg("3G").run()?;
    remove_root()?;
    fs::rename(&draft, &image).with_context(|| format!("cannot make {}", image.display()))?;
    Ok(image)
}
