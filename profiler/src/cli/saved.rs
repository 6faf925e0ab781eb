//! What `report`, `annotate` and `diff` share: the window of time, the cgroup, and the width of tables.

use std::io::{self, IsTerminal};

use anyhow::{Result, bail};

use crate::clock_time::{self, Local};
use crate::profile::time::Window;
use crate::profile::{Profile, is_within};
use crate::usage::Usage;

/// How many cgroups an error lists.
const LISTED: usize = 10;

#[derive(clap::Args, Default)]
pub struct WindowArgs {
    /// Only slices that begin at or after TIME: `15m` ago, `14:30` today, `yesterday 23:50`, `2026-03-01 14:30` in local
    /// time, or `2026-03-01T14:30:00Z`
    #[arg(long, value_name = "TIME", value_parser = clock_time::parse, allow_hyphen_values = true)]
    pub since: Option<u64>,

    /// Only slices that begin before TIME
    #[arg(long, value_name = "TIME", value_parser = clock_time::parse, allow_hyphen_values = true)]
    pub until: Option<u64>,
}

impl WindowArgs {
    pub fn window(&self) -> Result<Window> {
        if let Some((since, until)) = self.since.zip(self.until).filter(|(since, until)| until < since) {
            let (since, until) = (Local::of(since), Local::of(until));
            bail!(Usage(format!(
                "the window ends at {until}, before it begins at {since}; a time alone is of today, and `yesterday 23:50` of the day before"
            )));
        }
        Ok(Window { since: self.since, until: self.until })
    }
}

/// Keeps the cgroup or container that the user means by `wanted`, with its descendants.
pub fn narrow(profile: &mut Profile, wanted: &str, window: Window) -> Result<()> {
    let paths = find(profile, wanted, window)?;
    profile.retain_cgroups(|own| paths.iter().any(|path| is_within(own, path)));
    Ok(())
}

/// The paths of the cgroups that the user means by `wanted`. The profile has been cut to `window`.
pub fn find(profile: &Profile, wanted: &str, window: Window) -> Result<Vec<String>> {
    let paths = profile.find_cgroups(wanted);
    if paths.is_empty() {
        let mut known: Vec<_> = profile.cgroups.keys().take(LISTED).map(|path| profile.cgroup_name(path)).collect();
        known.extend((profile.cgroups.len() > LISTED).then(|| "more, which `report --by cgroup` lists".into()));
        known.extend(known.is_empty().then(|| "none".into()));
        let when = if window.is_set() { " in that window" } else { "" };
        bail!("the profile has no cgroup or container `{wanted}`{when}; it has {}", known.join(", "));
    }
    Ok(paths)
}

/// The width for tables: the terminal's, or no limit where a program or a file gets them.
pub fn table_width() -> usize {
    width_of(io::stdout())
}

/// The width for tables that are written to `stream`.
pub fn width_of(stream: impl std::os::fd::AsFd + IsTerminal) -> usize {
    let columns = rustix::termios::tcgetwinsize(&stream).map_or(0, |size| size.ws_col.into());
    if stream.is_terminal() && columns > 0 { columns } else { usize::MAX }
}
