//! The live view in a terminal, and the loop that joins its keys, its signals and its capture.
//!
//! Capturing, naming stacks and reading the terminal can each block. Each has a thread of its own, so that this one
//! can always answer a signal and give the terminal back.

mod draw;
mod feed;
mod save;
mod screen;
mod sheet;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod waits;
mod window;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::capture::Plan;
use crate::event_loop::event_loop;
use crate::profile::Frames;
use crate::text::printable;
use screen::{Screen, Stop};
pub use sheet::is_cpu_time;
use state::{Action, State};
use window::Window;

/// Shows `plan`'s capture until the user or a signal ends it. The figures cover the last `intervals` times `delay`.
pub fn run(plan: Plan, delay: Duration, intervals: usize, frames: Frames) -> Result<()> {
    screen::check()?;
    if io::stderr().is_terminal() {
        log::set_max_level(log::LevelFilter::Off);
    }
    let mut saved = Vec::new();
    let ended = event_loop()?.block_on(show(plan, delay, intervals, frames, &mut saved));
    for path in saved {
        let _ = writeln!(io::stderr(), "Wrote {}", printable(&path.to_string_lossy()));
    }
    ended
}

async fn show(plan: Plan, delay: Duration, intervals: usize, frames: Frames, saved: &mut Vec<PathBuf>) -> Result<()> {
    let on = |number| signal(SignalKind::from_raw(number));
    let (mut interrupt, mut quit) = (on(libc::SIGINT)?, on(libc::SIGQUIT)?);
    let (mut terminate, mut hangup) = (on(libc::SIGTERM)?, on(libc::SIGHUP)?);
    let (mut stop, mut resumed, mut resized) = (on(libc::SIGTSTP)?, on(libc::SIGCONT)?, on(libc::SIGWINCH)?);

    let sources = plan.latency.iter().map(|source| source.key.clone()).collect();
    let mut state = State::new(Window::new(intervals, plan.tuning.max_stacks), sources);
    state.frames = frames;
    let coloured = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut screen = Screen::new()?;
    let mut keys = screen::keys()?;
    let mut updates = feed::start(plan, delay)?;
    loop {
        screen.draw(|frame| draw::draw(frame, &mut state, coloured))?;
        tokio::select! {
            biased;
            _ = interrupt.recv() => return Ok(()),
            _ = quit.recv() => return Ok(()),
            _ = terminate.recv() => return Ok(()),
            _ = hangup.recv() => return Ok(()),
            _ = stop.recv() => screen.suspend(Stop::Process),
            _ = resumed.recv() => screen.repaint(),
            _ = resized.recv() => screen.repaint(),
            key = keys.recv() => match state.press(key.context("cannot read keys from the terminal")?) {
                Some(Action::Quit) => return Ok(()),
                Some(Action::Suspend) => screen.suspend(Stop::Job),
                Some(Action::Repaint) => screen.repaint(),
                Some(Action::Save) => state.message = Some(match save::save(&state.shown(), ".".as_ref()) {
                    Ok(path) => format!("Saved {}", saved.push_mut(path).file_name().unwrap_or_default().display()),
                    Err(error) => format!("Not saved: {error:#}"),
                }),
                None => {}
            },
            update = updates.recv(), if !state.ended => match update.context("the capture stopped unexpectedly")?? {
                Some(interval) => state.add(interval),
                None => state.ended = true,
            },
            // No signal says that a running job has been brought to the foreground.
            () = tokio::time::sleep(Duration::from_secs(1)) => {}
        }
    }
}
