//! What `report`, `annotate` and `diff` share: finding saved profiles, adding them up, and narrowing the sum.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::{Timestamp, ZonedDateTime, civil};

use crate::formats::load;
use crate::profile::{Kind, Levels, Profile, is_within, time_covered};

/// The endings of the files that a directory stands for.
const ENDINGS: &[&str] = &[".pb.gz", ".pprof", ".folded"];
/// How many cgroups an error lists.
const LISTED: usize = 10;

#[derive(clap::Args, Default)]
pub struct Window {
    /// Only files whose capture began at or after TIME: `15m` ago, `14:30` today, `2026-03-01 14:30` in local time, or
    /// `2026-03-01T14:30:00Z`
    #[arg(long, value_name = "TIME", value_parser = time_from_now, allow_hyphen_values = true)]
    pub since: Option<u64>,

    /// Only files whose capture began before TIME
    #[arg(long, value_name = "TIME", value_parser = time_from_now, allow_hyphen_values = true)]
    pub until: Option<u64>,
}

impl Window {
    fn holds(&self, start_ns: u64) -> bool {
        self.since.is_none_or(|since| start_ns >= since) && self.until.is_none_or(|until| start_ns < until)
    }

    fn is_set(&self) -> bool {
        self.since.or(self.until).is_some()
    }
}

pub fn time_from_now(text: &str) -> Result<u64, &'static str> {
    time(text, &ZonedDateTime::now())
        .ok_or("expected a time such as `15m`, `14:30`, `2026-03-01 14:30` or `2026-03-01T14:30:00Z`")
}

/// `text` in nanoseconds since 1970.
fn time(text: &str, now: &ZonedDateTime) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let local = |time: civil::DateTime| Some(time.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp());
    let ago = || {
        let length = humantime::parse_duration(text.trim_start_matches('-').trim_end_matches("ago").trim()).ok()?;
        now.timestamp().checked_sub(length).ok()
    };
    let moment = (text == "now")
        .then(|| now.timestamp())
        .or_else(|| text.replace(" utc", "z").parse().ok())
        .or_else(|| local(text.parse().ok()?))
        // A bare number would pass for a time of day.
        .or_else(|| local(now.date().to_datetime(text.parse().ok().filter(|_| text.contains(':'))?)))
        .or_else(|| Timestamp::from_second(text.strip_prefix('@')?.parse().ok()?).ok())
        .or_else(ago)?;
    moment.as_nanosecond().max(0).try_into().ok()
}

/// The sum of the profiles at `paths`, each a file or a directory of them, that began within `window`.
pub fn read(paths: &[PathBuf], window: &Window) -> Result<Profile> {
    let mut sum: Option<Profile> = None;
    let (mut spans, mut levels) = (Vec::new(), Levels::default());
    for given in paths {
        for path in files(given)? {
            if window.is_set() && path.is_file() && load::start_ns(&path).is_some_and(|start| !window.holds(start)) {
                continue;
            }
            let profile = match load::read(&path) {
                // `serve` removes its oldest files as it goes.
                Err(_) if path != *given && !path.exists() => continue,
                read => read?,
            };
            ensure!(
                profile.start_ns > 0 || !window.is_set(),
                "{} records no time for --since or --until",
                path.display()
            );
            if !window.holds(profile.start_ns) {
                continue;
            }
            spans.push((profile.start_ns, profile.duration_ns));
            levels.add(&profile);
            match &mut sum {
                Some(sum) => {
                    add(sum, &profile).with_context(|| format!("cannot add {} to the others", path.display()))?
                }
                None => sum = Some(profile),
            }
        }
    }
    let mut sum = sum.context("no file's capture began in that time; widen --since and --until")?;
    levels.replace_in(&mut sum);
    if spans.len() > 1 && sum.columns.iter().any(|column| column.kind != Kind::Sum) {
        sum.note(
            "memory that is held is not added up: it is that of the last file, and its peak that of the highest".into(),
        );
    }
    Ok(Profile { duration_ns: time_covered(spans), ..sum })
}

fn add(sum: &mut Profile, profile: &Profile) -> Result<()> {
    if let Some((key, theirs, ours)) = profile.unit_conflict(sum) {
        bail!("its `{key}` is in {theirs} and theirs is in {ours}");
    }
    let new = profile.columns.iter().filter(|column| sum.columns.iter().all(|known| known.key != column.key));
    load::limit(sum.columns.len() + new.count(), load::MOST_COLUMNS, "kinds of value together with them")?;
    sum.merge_sums(profile);
    Ok(())
}

fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let listed = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listed.with_context(|| format!("cannot list {}", path.display()))?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        !name.starts_with('.') && ENDINGS.iter().any(|ending| name.ends_with(ending)) && file.is_file()
    });
    ensure!(!files.is_empty(), "{} holds no file that ends in {}", path.display(), ENDINGS.join(", "));
    files.sort();
    Ok(files)
}

/// Keeps the cgroup or container that the user means by `wanted`, with its descendants.
pub fn narrow(profile: &mut Profile, wanted: &str) -> Result<()> {
    let paths = profile.find_cgroups(wanted);
    if paths.is_empty() {
        let mut known: Vec<_> = profile.cgroups.keys().take(LISTED).map(|path| profile.cgroup_name(path)).collect();
        known.extend((profile.cgroups.len() > LISTED).then(|| "more, which `report --by cgroup` lists".into()));
        known.extend(known.is_empty().then(|| "none".into()));
        bail!("the profile has no cgroup or container `{wanted}`; it has {}", known.join(", "));
    }
    profile.retain_cgroups(|own| paths.iter().any(|path| is_within(own, path)));
    Ok(())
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::formats::{Format, render};
    use crate::profile::OpenWaits;
    use crate::views::View;

    /// The start and the open waits of three intervals each from two hosts, and of a capture long before.
    const CAPTURES: [(u64, u64); 7] = [(100, 1), (110, 2), (120, 4), (103, 8), (113, 16), (123, 32), (5, 64)];

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn open_waits_are_each_hosts_last_in_any_order_of_files(captures in Just(CAPTURES.to_vec()).prop_shuffle()) {
            let folder = tempfile::tempdir().unwrap();
            let save = |(start_ns, count)| {
                let mut profile = Profile { start_ns, duration_ns: 10, ..Profile::default() };
                let waits = OpenWaits { count, oldest_ns: count };
                profile.cgroups.entry("/a".into()).or_default().open.insert("offcpu".into(), waits);
                let path = folder.path().join(format!("{start_ns}.pb.gz"));
                render(&profile, Format::Pprof, &View::default(), &mut std::fs::File::create(&path).unwrap()).unwrap();
                path
            };
            let sum = read(&Vec::from_iter(captures.into_iter().map(save)), &Window::default()).unwrap();
            prop_assert_eq!(sum.cgroups["/a"].open["offcpu"], OpenWaits { count: 4 + 32, oldest_ns: 32 });
        }
    }

    #[test]
    fn times_as_people_type_them() {
        let zone = jiff::tz::TimeZone::fixed(jiff::tz::offset(2));
        let now = civil::date(2026, 3, 1).at(15, 0, 0, 0).to_zoned_datetime(zone).unwrap();
        let half_past_two = 1_772_368_200_000_000_000;
        let relative = ["30m", "-30min", " 30 minutes AGO ", "14:30", "@1772368200"];
        let absolute = ["2026-03-01 14:30", "2026-03-01T12:30:00Z", "2026-03-01 12:30 UTC", "2026-03-01T07:30-05:00"];
        for text in relative.into_iter().chain(absolute) {
            assert_eq!(time(text, &now), Some(half_past_two), "{text}");
        }
        assert_eq!(time("2026-03-01", &now), time("00:00", &now));
        for text in ["", "10", "01/02/2026", "soon"] {
            assert_eq!(time(text, &now), None, "{text}");
        }
    }
}
