//! Which guests there are, and where their kernels come from.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::debian;
use crate::arch::Arch;
use crate::files;

#[derive(Clone, Debug)]
pub enum Guest {
    /// Debian's cloud kernel. `series` is the part of its meta-packages' names that selects the version.
    Debian {
        name: &'static str,
        arch: Arch,
        series: &'static str,
    },
    Image {
        path: PathBuf,
        arch: Arch,
    },
}

impl Guest {
    pub const X86_6_1: Self = Self::Debian { name: "x86_64-6.1", arch: Arch::X86_64, series: "cloud" };
    pub const X86_6_12: Self = Self::Debian { name: "x86_64-6.12", arch: Arch::X86_64, series: "6.12-cloud" };
    pub const ARM_6_12: Self = Self::Debian { name: "arm64-6.12", arch: Arch::Aarch64, series: "6.12-cloud" };

    /// Takes a guest's name, or the path of a kernel image.
    pub fn parse(text: &str) -> Result<Self> {
        let known = [Self::X86_6_1, Self::X86_6_12, Self::ARM_6_12];
        if let Some(guest) = known.iter().find(|guest| guest.name().eq_ignore_ascii_case(text.trim())) {
            return Ok(guest.clone());
        }
        let mut header = Vec::new();
        if let Err(error) = File::open(text).and_then(|file| file.take(1024).read_to_end(&mut header)) {
            let names = known.map(|guest| guest.name()).join(", ");
            bail!("it is not one of {names}, and cannot be read as a kernel image: {error}");
        }
        let arch = image_arch(&header).context("it is neither an x86 bzImage nor an uncompressed arm64 Image")?;
        Ok(Self::Image { path: std::path::absolute(text)?, arch })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Debian { name, .. } => name,
            Self::Image { .. } => "custom",
        }
    }

    pub fn arch(&self) -> Arch {
        let (Self::Debian { arch, .. } | Self::Image { arch, .. }) = self;
        *arch
    }

    /// The path of the kernel image, which is fetched if need be.
    pub fn kernel(&self) -> Result<PathBuf> {
        let (name, arch, series) = match self {
            Self::Image { path, .. } => return Ok(path.clone()),
            Self::Debian { name, arch, series } => (name, *arch, series),
        };
        let mut packages = vec![format!("linux-image-{series}-{}", arch.debian())];
        if arch == Arch::X86_64 {
            // For the test PMU. Fetched together, they are of the image's revision.
            packages.push(format!("linux-headers-{series}-{}", arch.debian()));
        }
        let boot = debian::unpacked(name, arch, &packages)?.join("boot");
        let image = files::below(&boot)?.into_iter().find(|file| file.to_string_lossy().contains("/boot/vmlinuz-"));
        image.with_context(|| format!("{} has no kernel image", boot.display()))
    }
}

/// The architecture that a kernel image's magic number stands for.
fn image_arch(header: &[u8]) -> Option<Arch> {
    let magics = [(0x202, b"HdrS", Arch::X86_64), (0x38, b"ARM\x64", Arch::Aarch64)];
    magics.into_iter().find(|(at, magic, _)| header.get(*at..at + 4) == Some(*magic)).map(|(.., arch)| arch)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_guest_is_refused_with_the_choices() {
        assert_eq!(Guest::parse(" ARM64-6.12").unwrap().arch(), Arch::Aarch64);
        assert!(Guest::parse("arm64").unwrap_err().to_string().contains("x86_64-6.1, x86_64-6.12, arm64-6.12"));
        assert!(Guest::parse("Cargo.toml").unwrap_err().to_string().contains("bzImage"));
    }
}
