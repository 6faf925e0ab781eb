//! Times of day as people type and read them. Everywhere else a time is nanoseconds since 1970.

use jiff::fmt::temporal::Pieces;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{Timestamp, ZonedDateTime, civil};

const EXPECTED: &str = "expected a time such as `15m`, `14:30`, `yesterday 23:50`, `2026-03-01 14:30`, \
                        `2026-03-01T14:30:00Z` or `@1772375400`";

pub fn now_ns() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

pub fn parse(text: &str) -> Result<u64, String> {
    parse_at(text, &ZonedDateTime::now())
}

fn parse_at(text: &str, now: &ZonedDateTime) -> Result<u64, String> {
    let text = Vec::from_iter(text.split_whitespace()).join(" ").to_lowercase();
    let text = text.replace(" gmt", " utc").replace("+0000 utc", "+0000").replace(" utc", "z");
    let ago = || {
        let length = text.trim_start_matches("now-").trim_start_matches('-').trim_end_matches("ago").trim();
        let length = humantime::parse_duration(length).ok()?;
        now.timestamp().checked_sub(length).ok()
    };
    let seconds = || {
        let since_1970 = humantime::parse_duration(&format!("{}s", text.strip_prefix('@')?)).ok()?;
        Timestamp::UNIX_EPOCH.checked_add(since_1970).ok()
    };
    let dated = with_date(&text, now).unwrap_or_else(|| text.clone()).replace(" +", "+").replace(" -", "-");
    let exact = (text == "now").then(|| now.timestamp()).or_else(|| dated.parse().ok());
    let moment = match (exact, dated.parse()) {
        (Some(moment), _) => moment,
        (None, Ok(local)) => in_zone(local, now.time_zone())?,
        (None, Err(_)) => seconds().or_else(ago).ok_or(EXPECTED)?,
    };
    moment.as_nanosecond().max(0).try_into().map_err(|_| EXPECTED.into())
}

/// A time of today or yesterday, with its date. If it has an offset, those are the days at that offset.
fn with_date(text: &str, now: &ZonedDateTime) -> Option<String> {
    let (days_back, clock) = match text.split_once(' ').unwrap_or((text, "00:00")) {
        ("yesterday", clock) => (1, clock),
        ("today", clock) => (0, clock),
        _ => (0, text),
    };
    // A bare number would pass for a time of day.
    let (hour, rest) = clock.split_once(':').filter(|(hour, _)| (1..=2).contains(&hour.len()))?;
    let clock = format!("{hour:0>2}:{}", rest.replace(' ', ""));
    let offset = Pieces::parse(&format!("1970-01-01 {clock}")).ok()?.to_numeric_offset();
    let today = offset.map_or(now.date(), |offset| offset.to_datetime(now.timestamp()).date());
    Some(format!("{} {clock}", today.checked_sub(jiff::Span::new().days(days_back)).ok()?))
}

/// Around a change to or from summer time, a local time may mean two moments or none.
fn in_zone(local: civil::DateTime, zone: &TimeZone) -> Result<Timestamp, String> {
    let moment = zone.to_ambiguous_timestamp(local);
    let either = |why: &str, offsets: [Offset; 2]| {
        let [before, after] = offsets.map(|it| format!("`{} {}`", local.strftime("%F %T"), offset_text(it)));
        Err(format!("{why}; write {before} or {after}"))
    };
    match moment.offset() {
        AmbiguousOffset::Fold { before, after } => {
            either("that time is ambiguous: it came twice, as the clocks went back", [before, after])
        }
        AmbiguousOffset::Gap { before, after } => {
            either("that time was skipped, as the clocks went forward", [before, after])
        }
        AmbiguousOffset::Unambiguous { .. } => moment.unambiguous().map_err(|_| EXPECTED.into()),
    }
}

fn offset_text(offset: Offset) -> String {
    let minutes = offset.seconds().abs() / 60;
    match offset.seconds() {
        0 => "UTC".into(),
        seconds => format!("{}{:02}:{:02}", if seconds < 0 { '-' } else { '+' }, minutes / 60, minutes % 60),
    }
}

/// A moment in the local time zone, to the millisecond. [`parse`] reads it back.
pub struct Local {
    pub date: String,
    pub time: String,
    pub offset: String,
}

impl Local {
    pub fn of(ns: u64) -> Self {
        Self::in_zone(ns, TimeZone::system())
    }

    fn in_zone(ns: u64, zone: TimeZone) -> Self {
        let moment = Timestamp::from_nanosecond(ns.into()).unwrap_or(Timestamp::MAX).to_zoned_datetime(zone);
        let time = moment.strftime(if moment.millisecond() == 0 { "%T" } else { "%T%.3f" }).to_string();
        Self { date: moment.date().to_string(), time, offset: offset_text(moment.offset()) }
    }
}

impl std::fmt::Display for Local {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {} {}", self.date, self.time, self.offset)
    }
}

/// `2026-03-01 14:30:00 to 14:30:02 +01:00`, with whatever differs between the two said twice.
pub fn range(start_ns: u64, end_ns: u64) -> String {
    let (start, end) = (Local::of(start_ns), Local::of(end_ns));
    match (start.date == end.date, start.offset == end.offset) {
        (true, true) => format!("{} {} to {} {}", start.date, start.time, end.time, end.offset),
        (false, true) => format!("{} {} to {end}", start.date, start.time),
        _ => format!("{start} to {end}"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn berlin() -> TimeZone {
        TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()
    }

    #[test]
    fn times_as_people_type_them() {
        let now =
            civil::date(2026, 3, 1).at(15, 0, 0, 0).to_zoned_datetime(TimeZone::fixed(jiff::tz::offset(2))).unwrap();
        let half_past_two = 1_772_368_200_000_000_000;
        let relative = ["30m", "-30min", " 30 minutes AGO ", "14:30", "Today  14:30", "12:30 UTC", "@1772368200"];
        let absolute = ["2026-03-01 14:30", "2026-03-01T12:30:00Z", "2026-03-01 12:30 UTC", "2026-03-01T07:30-05:00"];
        for text in relative.into_iter().chain(absolute).chain(["2026-03-01 07:30:00 -05:00", "7:30 -05:00"]) {
            assert_eq!(parse_at(text, &now), Ok(half_past_two), "{text}");
        }
        for text in ["now-30m", "12:30 GMT", "2026-03-01 12:30:00 +0000 UTC"] {
            assert_eq!(parse_at(text, &now), Ok(half_past_two), "{text}");
        }
        assert_eq!(parse_at("yesterday", &now), parse_at("2026-02-28", &now));
        assert_eq!(parse_at("@1772368200.25", &now), Ok(half_past_two + 250_000_000));
        assert_eq!(parse_at("2026-03-01", &now), parse_at("00:00", &now));
        assert_eq!(parse_at("yesterday 15:00", &now), parse_at("24h", &now));
        for text in ["", "10", "01/02/2026", "soon", "@", "now 5m", "now+5m", "25:00"] {
            assert_eq!(parse_at(text, &now), Err(EXPECTED.into()), "{text}");
        }
    }

    #[test]
    fn a_time_that_summer_time_repeats_or_skips_is_refused_with_both_readings() {
        let now = Timestamp::UNIX_EPOCH.to_zoned_datetime(berlin());
        let [twice, never] = ["2026-10-25 02:30", "2026-03-29 02:30"].map(|text| parse_at(text, &now).unwrap_err());
        assert!(
            twice.contains("twice") && twice.contains("02:30:00 +02:00` or `2026-10-25 02:30:00 +01:00`"),
            "{twice}"
        );
        assert!(never.contains("skipped"), "{never}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_time_of_day_at_any_offset_is_now(minute in 29_000_000..30_000_000i64, own in -12..=14i8, typed in -12..=14i8) {
            let at = |hours| Timestamp::from_second(minute * 60).unwrap().to_zoned_datetime(TimeZone::fixed(jiff::tz::offset(hours)));
            let text = at(typed).strftime("%R %:z").to_string();
            prop_assert_eq!(parse_at(&text, &at(own)), Ok(minute as u64 * 60_000_000_000));
        }

        /// These hours hold the one that came twice.
        #[test]
        fn what_is_shown_reads_back(ms in 1_792_880_000_000..1_792_900_000_000u64) {
            let shown = Local::in_zone(ms * 1_000_000, berlin()).to_string();
            prop_assert_eq!(parse_at(&shown, &Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC)), Ok(ms * 1_000_000));
        }
    }
}
