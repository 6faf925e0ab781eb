//! The parameters of the routes, and their limits.

use std::time::Duration;

use crate::clock_time;
use crate::profile::time::Window;

const DEFAULT_SECONDS: u64 = 30;
const MOST_SECONDS: u64 = 300;
/// How much of a parameter's name a refusal repeats.
const LONGEST_NAME: usize = 40;

fn no_such(name: &str, known: &str) -> String {
    format!("there is no parameter `{}`; there are {known}", String::from_iter(name.chars().take(LONGEST_NAME)))
}

/// The length and the cgroup that a query for a pprof file asks for.
pub fn parse_pprof(query: &str) -> Result<(Duration, Option<String>), String> {
    let (mut seconds, mut cgroup) = (DEFAULT_SECONDS, None);
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*name.to_ascii_lowercase() {
            "seconds" => {
                let number = value.trim().parse().ok().filter(|number| (1..=MOST_SECONDS).contains(number));
                seconds = number.ok_or(format!("seconds must be a whole number from 1 to {MOST_SECONDS}"))?;
            }
            "cgroup" if value.trim().is_empty() => return Err("cgroup names no cgroup".into()),
            "cgroup" => cgroup = Some(value.trim().into()),
            _ => return Err(no_such(&name, "seconds and cgroup")),
        }
    }
    Ok((Duration::from_secs(seconds), cgroup))
}

/// What the page, or a route behind it, is asked for.
#[derive(Debug, Default, PartialEq)]
pub struct PageQuery {
    pub window: Option<Window>,
    /// The window to compare with.
    pub base: Option<Window>,
    /// The stacks of idle threads are shown.
    pub idle: bool,
}

fn is_on(value: &str) -> bool {
    !["0", "false", "no", "off"].iter().any(|off| off.eq_ignore_ascii_case(value.trim()))
}

impl PageQuery {
    /// The page itself has its view after the `#`, and lets other parameters pass, as links collect them.
    pub fn of_page(query: &str) -> Self {
        let mut pairs = form_urlencoded::parse(query.as_bytes());
        Self { idle: pairs.any(|(name, value)| name.eq_ignore_ascii_case("idle") && is_on(&value)), ..Self::default() }
    }

    /// No window may be longer than `longest`. One that has no end lasts until `now_ns`.
    pub fn parse(query: &str, longest: Duration, now_ns: u64) -> Result<Self, String> {
        let (mut window, mut base, mut idle) = (Window::default(), Window::default(), false);
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let time = || clock_time::parse(&with_plus(&value)).map(Some).map_err(|reason| format!("{name}: {reason}"));
            match &*name.to_ascii_lowercase().replace('_', "-") {
                "since" => window.since = time()?,
                "until" => window.until = time()?,
                "base-since" => base.since = time()?,
                "base-until" => base.until = time()?,
                "idle" => idle = is_on(&value),
                _ => return Err(no_such(&name, "since, until, base-since, base-until and idle")),
            }
        }
        let checked = |window: Window, prefix: &str| match (window.since, window.until.unwrap_or(now_ns)) {
            _ if !window.is_set() => Ok(None),
            (None, _) => Err(format!("{prefix}until needs {prefix}since")),
            (Some(since), until) if until <= since => Err("the window ends before it begins".into()),
            // A time such as `1h` is read a moment after `now_ns`, and one end of a window a moment after the other.
            (Some(since), until) if Duration::from_nanos(until - since) > longest + Duration::from_secs(1) => {
                let limit = match longest.as_secs() / 86_400 {
                    0 => humantime::format_duration(longest).to_string(),
                    days => format!("{days} days"),
                };
                Err(format!(
                    "the window is longer than the limit of {limit}; choose a shorter one, or use `profiler report`"
                ))
            }
            _ => Ok(Some(window)),
        };
        Ok(Self { window: checked(window, "")?, base: checked(base, "base-")?, idle })
    }
}

/// In a query the `+` of `14:30:00+01:00` means a space, unless its writer has thought of that.
fn with_plus(time: &str) -> String {
    match time.trim().rsplit_once(' ') {
        Some((moment, offset)) if moment.contains(':') && offset.starts_with(|it: char| it.is_ascii_digit()) => {
            format!("{moment}+{offset}")
        }
        _ => time.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    #[test]
    fn an_offset_needs_no_escape() {
        let spellings =
            ["2026-03-01T13:30:00Z", "2026-03-01T14:30:00+01:00", "2026-03-01+14:30+%2B01:00", "@1772371800"];
        let window = Some(Window { since: Some(1_772_371_800_000_000_000), until: None });
        for since in spellings {
            assert_eq!(
                PageQuery::parse(&format!("Since={since}"), HOUR, 1_772_371_900_000_000_000).unwrap().window,
                window
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn seconds_are_taken_within_their_limits(seconds in -5..400i64) {
            let parsed = parse_pprof(&format!("seconds={seconds}&cgroup=%2Fa%20b"));
            let expected = (Duration::from_secs(seconds.unsigned_abs()), Some("/a b".into()));
            prop_assert_eq!(parsed.ok(), (1..=300).contains(&seconds).then_some(expected));
        }

        #[test]
        fn windows_are_taken_within_their_limit(since in 0..9000u64, until in 0..9000u64, prefix in "(base-)?") {
            let parsed = PageQuery::parse(&format!("{prefix}since=@{since}&{prefix}until=@{until}"), HOUR, 0);
            prop_assert_eq!(parsed.is_ok(), (since + 1..=since + 3601).contains(&until));
        }

        #[test]
        fn any_query_gets_an_answer(query in "((since|until|x)=[-+@:.TZ0-9a-z%]{0,30}&?){0,3}") {
            prop_assert!(PageQuery::parse(&query, HOUR, 0).err().is_none_or(|reason| reason.len() < 200));
        }
    }
}
