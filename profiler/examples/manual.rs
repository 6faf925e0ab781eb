//! Writes the man pages and shell completions below the folder given, for `cargo xtask dist`. As an example, it keeps
//! their generators out of the binary.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use clap_complete::Shell;

fn main() -> Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).context("usage: manual FOLDER")?);
    let (pages, completions) = (folder.join("man"), folder.join("completions"));
    fs::create_dir_all(&pages)?;
    fs::create_dir_all(&completions)?;
    clap_mangen::generate_to(profiler::command(), pages)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut profiler::command(), "profiler", &completions)?;
    }
    Ok(())
}
