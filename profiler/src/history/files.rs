//! Finding the files that may have some of a window, and the names that the agent gives its own.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use jiff::civil::DateTime;

use super::{File, head};
use crate::clock_time::{Local, range};
use crate::profile::time::{Span, Window};

/// The endings of the files that a directory stands for.
const ENDINGS: &[&str] = &[".pb.gz", ".pprof", ".folded"];
/// The longest interval of the agent, and a minute in which to end it.
const LONGEST_INTERVAL_MS: u64 = 3_660_000;
/// An interval grows longer while the agent is stopped or held up. Then it is its last before the window, among those of a few agents.
const EARLIER_FILES: usize = 8;

/// Names sort by time, and have no colon for scp or tar to stumble over.
pub fn file_name(start_ns: u64, has_oom_kill: bool) -> String {
    let time = humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_nanos(start_ns));
    format!("profile-{}{}.pb.gz", time.to_string().replace([':', '-'], ""), if has_oom_kill { "-oom" } else { "" })
}

/// The start in a name that [`file_name`] could have made, in milliseconds since 1970.
pub fn named_start_ms(name: &str) -> Option<u64> {
    let time = name.strip_prefix("profile-")?.strip_suffix(".pb.gz")?;
    let time = time
        .strip_suffix("-oom")
        .unwrap_or(time)
        .strip_suffix('Z')
        .filter(|it| it.len() == "19700101T000000.000".len())?;
    jiff::tz::Offset::UTC.to_timestamp(time.parse::<DateTime>().ok()?).ok()?.as_millisecond().try_into().ok()
}

/// The files that may have some of `window`, in the order in which they were given, and by name within a directory.
pub struct Files {
    pub window: Window,
    pub found: Vec<File>,
    /// The first and the last file of each directory, and each file that was given by itself.
    outermost: Vec<PathBuf>,
}

impl Files {
    /// Each of `paths` is a file or a directory of them.
    pub fn find(paths: &[PathBuf], window: Window) -> Result<Self> {
        let mut files = Self { window, found: Vec::new(), outermost: Vec::new() };
        for path in paths {
            if path.is_dir() {
                let has_any = files.add_directory(path)?;
                ensure!(has_any, "{} holds no file that ends in {}", path.display(), ENDINGS.join(", "));
            } else {
                files.outermost.push(path.clone());
                files.found.push(File { path: path.clone(), may_vanish: false, is_likely_earlier: false });
            }
        }
        Ok(files)
    }

    /// The files in the agent's directory, which may be none yet. No other's count.
    pub fn of_agent(directory: Option<&Path>, window: Window) -> Result<Self> {
        let mut files = Self { window, found: Vec::new(), outermost: Vec::new() };
        if let Some(directory) = directory.filter(|directory| directory.exists()) {
            files.add_directory(directory)?;
            files.found.retain(|file| file.named_start_ms().is_some());
        }
        Ok(files)
    }

    /// Says whether it has any file, in the window or not.
    fn add_directory(&mut self, directory: &Path) -> Result<bool> {
        let listed = directory.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<std::ffi::OsString> =
            listed.with_context(|| format!("cannot list {}", directory.display()))?;
        names.retain(|name| {
            let name = name.to_string_lossy().to_ascii_lowercase();
            !name.starts_with('.') && ENDINGS.iter().any(|ending| name.ends_with(ending))
        });
        names.sort();
        self.outermost.extend(names.first().into_iter().chain(names.last()).map(|name| directory.join(name)));
        let starts = Vec::from_iter(names.iter().map(|name| named_start_ms(name.to_str()?)));
        let early_ms = (self.window.since.unwrap_or(0) / 1_000_000).saturating_sub(LONGEST_INTERVAL_MS);
        let earliest_ms = starts.iter().rev().flatten().filter(|&&ms| ms < early_ms).nth(EARLIER_FILES - 1);
        let is_near = |ms: u64| {
            earliest_ms.is_none_or(|&earliest| ms >= earliest)
                && self.window.until.is_none_or(|ns| ms <= ns / 1_000_000)
        };
        let near = names.iter().zip(&starts).filter(|(_, start)| start.is_none_or(is_near));
        let last_before = starts.iter().flatten().filter(|&&ms| ms < self.window.since.unwrap_or(0) / 1_000_000).max();
        let file = |(name, start): (_, &Option<u64>)| {
            let is_likely_earlier = start.as_ref().zip(last_before).is_some_and(|(own, last)| own < last);
            File { path: directory.join(name), may_vanish: true, is_likely_earlier }
        };
        self.found.extend(near.map(file).filter(|file| file.path.is_file()));
        Ok(!names.is_empty())
    }

    /// Leaves out those whose first bytes show that they have none of the window.
    pub fn narrowed(mut self) -> Self {
        let window = self.window;
        // One that begins in the window needs no look.
        let begins_inside = |ms: u64| [ms, ms + 1].into_iter().all(|ms| window.holds(ms.saturating_mul(1_000_000)));
        self.found.retain(|file| {
            !window.is_set() || file.named_start_ms().is_some_and(begins_inside) || !file.is_outside(window)
        });
        self
    }

    /// What to tell a reader whose window has nothing.
    pub(super) fn why_nothing(&self) -> String {
        let asked = match (self.window.since, self.window.until) {
            (Some(since), Some(until)) => format!("from {}", range(since, until)),
            (Some(since), None) => format!("since {}", Local::of(since)),
            (None, until) => format!("before {}", Local::of(until.unwrap_or(0))),
        };
        let slices = |path: &PathBuf| Vec::from_iter(head(path, false).timeline.slices().map(|(_, span)| span));
        let holds_start = |span: &Span| self.window.since.is_some_and(|ns| (span.start_ns..span.end_ns).contains(&ns));
        let around = self.found.iter().flat_map(|file| slices(&file.path)).find(holds_start);
        let hint = match (around, Span::around(&Vec::from_iter(self.outermost.iter().flat_map(slices)))) {
            (Some(slice), _) => format!("; that lies in the slice from {}", range(slice.start_ns, slice.end_ns)),
            (None, Some(all)) => {
                let is_later = self.window.since.is_some_and(|since| since >= all.end_ns);
                let lag = if is_later { ", and an agent saves one only when its interval ends" } else { "" };
                format!("; the files are from {}{lag}", range(all.start_ns, all.end_ns))
            }
            (None, None) => String::new(),
        };
        format!("no file's capture began a slice {asked}{hint}; widen the window")
    }
}

impl File {
    pub fn named_start_ms(&self) -> Option<u64> {
        named_start_ms(self.path.file_name()?.to_str()?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_window_looks_at_few_files_however_many_there_are() {
        let (folder, minute_ns) = (tempfile::tempdir().unwrap(), 60_000_000_000);
        let names = (0..1440).map(|minute| file_name(minute * minute_ns, false)).chain(["other.pb.gz".into()]);
        names.for_each(|name| std::fs::write(folder.path().join(name), "").unwrap());
        let window = Window { since: Some(700 * minute_ns), until: Some(701 * minute_ns - 1) };
        let found = Files::find(&[folder.path().into()], window).unwrap().found;
        let minutes = Vec::from_iter(found.iter().map(|file| Some(file.named_start_ms()? / 60_000)));
        assert_eq!(minutes, Vec::from_iter([None].into_iter().chain((700 - 61 - 8..=700).map(Some))));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_gives_its_start_back(start_ns in 0..1u64 << 63, has_oom_kill: bool) {
            let name = file_name(start_ns, has_oom_kill);
            prop_assert_eq!(named_start_ms(&name), Some(start_ns / 1_000_000));
            prop_assert_eq!(named_start_ms(&name.replace('Z', "Z.old")), None);
        }
    }
}
