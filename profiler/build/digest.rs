//! The digest that ties the checked-in eBPF objects to their sources. The build script and `cargo xtask` share it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

/// What the objects are built from, relative to the checkout. In a folder, only Rust files count.
pub const SOURCES: [&str; 5] = [
    "profiler-common/Cargo.toml",
    "profiler-common/src",
    "profiler-ebpf/Cargo.lock",
    "profiler-ebpf/Cargo.toml",
    "profiler-ebpf/src",
];

/// The file that holds the digest, relative to the checkout.
pub const RECORD: &str = "profiler/objects/source.sha256";

/// What [`RECORD`] should hold for the sources as they are now.
pub fn of_sources(checkout: &Path) -> io::Result<String> {
    let mut files = Vec::new();
    for source in SOURCES {
        collect(checkout, source.into(), &mut files)?;
    }
    files.sort();
    let mut digest = Sha256::new();
    for file in files {
        let content = fs::read(checkout.join(&file))?;
        digest.update(format!("{} {}\n", file.display(), content.len()));
        digest.update(content);
    }
    Ok(format!("{:x}\n", digest.finalize()))
}

/// Whether the objects were built from the sources as they are now.
pub fn is_current(checkout: &Path) -> io::Result<bool> {
    let wanted = of_sources(checkout)?;
    Ok(fs::read_to_string(checkout.join(RECORD)).is_ok_and(|recorded| recorded == wanted))
}

fn collect(checkout: &Path, path: PathBuf, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if !checkout.join(&path).is_dir() {
        files.push(path);
        return Ok(());
    }
    for entry in fs::read_dir(checkout.join(&path))? {
        let entry = entry?;
        let inner = path.join(entry.file_name());
        let kind = entry.file_type()?;
        if kind.is_dir() || kind.is_file() && inner.extension().is_some_and(|ending| ending == "rs") {
            collect(checkout, inner, files)?;
        }
    }
    Ok(())
}
