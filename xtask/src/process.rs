//! Running other programs.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, ensure};

/// Ways to run a command that must succeed.
pub trait Checked {
    /// Runs it with its output on our stderr, which leaves stdout to `profiler` and the tests.
    fn run(&mut self) -> Result<()>;
    /// Runs it with its output going wherever the command says.
    fn run_as_is(&mut self) -> Result<()>;
    /// Runs it and returns its stdout.
    fn text(&mut self) -> Result<String>;
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(io::stderr()).run_as_is()
    }

    fn run_as_is(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run `{}`", line(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", line(self));
        Ok(())
    }

    fn text(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run `{}`", line(self)))?;
        ensure!(output.status.success(), "`{}` failed ({})", line(self), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// A command that runs `program` as root with these variables, through sudo if need be.
pub fn as_root(program: impl AsRef<OsStr>, variables: &[(&str, OsString)]) -> Command {
    // SAFETY: geteuid takes no arguments and cannot fail.
    if unsafe { libc::geteuid() } == 0 {
        let mut command = Command::new(program);
        command.envs(variables.iter().cloned());
        return command;
    }
    // sudo clears the environment, so the variables go in as arguments.
    let mut command = Command::new("sudo");
    command.arg("env");
    for (name, value) in variables {
        command.arg([name.as_ref(), value.as_os_str()].join("=".as_ref()));
    }
    command.arg(program);
    command
}

/// The folders of `PATH`.
pub fn search_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect()
}

/// Where `PATH` has this program.
pub fn which(program: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// `word` as a shell must see it to take it literally.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_survives_the_shell() {
        for word in ["", "a b", "it's", "$HOME `id` \\ \" *", "{a,b}:S", "two\nlines"] {
            let echoed = Command::new("sh").arg("-c").arg(format!("printf %s {}", quote(word))).text().unwrap();
            assert_eq!(echoed, word);
        }
    }
}
