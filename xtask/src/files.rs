//! Where things live, and file operations whose errors name the file.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};

/// The root of the checkout.
pub fn checkout() -> PathBuf {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").map_or(env!("CARGO_MANIFEST_DIR").into(), PathBuf::from);
    xtask.parent().unwrap_or(&xtask).to_owned()
}

/// Cargo's target folder.
pub fn target() -> PathBuf {
    let chosen = env::var_os("CARGO_TARGET_DIR").and_then(|path| std::path::absolute(path).ok());
    chosen.unwrap_or_else(|| checkout().join("target"))
}

pub fn home() -> PathBuf {
    env::home_dir().unwrap_or_else(target)
}

/// Where downloaded tools and kernels stay, for all checkouts.
pub fn cache() -> PathBuf {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.unwrap_or_else(|| home().join(".cache")).join("profiler")
}

/// Keeps other runs from filling the cache until the result is dropped.
pub fn lock_cache() -> Result<File> {
    create_dir(&cache())?;
    let lock = File::create(cache().join("lock")).and_then(|file| file.lock().map(|()| file));
    lock.with_context(|| format!("cannot lock {}", cache().display()))
}

pub fn create_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make the folder {}", path.display()))
}

/// Makes `path` an empty folder.
pub fn clear_dir(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => create_dir(path),
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Writes a file unless it has this content already, so that nothing is rebuilt for it. True if it was written.
pub fn update(path: &Path, content: impl AsRef<[u8]>) -> Result<bool> {
    if path.is_file() && read(path)? == content.as_ref() {
        return Ok(false);
    }
    path.parent().map_or(Ok(()), create_dir)?;
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(true)
}

/// Copies a file with its permissions, making the folder that it goes to.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    to.parent().map_or(Ok(()), create_dir)?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

/// Every file below `folder`, sorted. Links are listed, not followed.
pub fn below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => found.extend(below(&entry.path())?),
            false => found.push(entry.path()),
        }
    }
    found.sort();
    Ok(found)
}
