//! The values of flags, as people type them.

use std::time::Duration;

use crate::units::Quantity;
use crate::usage::Usage;

/// A time with its unit, or a bare number of `unit`s.
fn time(text: &str, unit: Duration) -> Result<Duration, String> {
    const TEN_YEARS: Duration = Duration::from_hours(87_600);
    let text = text.trim().to_lowercase();
    let time = match text.parse::<f64>() {
        Ok(number) => Duration::try_from_secs_f64(number * unit.as_secs_f64()).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    time.filter(|time| !time.is_zero() && *time <= TEN_YEARS)
        .ok_or_else(|| "expected a time above zero, such as 500ms, 10s or 2m".into())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    time(text, Duration::from_secs(1))
}

pub fn milliseconds(text: &str) -> Result<Duration, String> {
    time(text, Duration::from_millis(1))
}

/// The length of a slice, in whole milliseconds, or 0 for none.
pub fn slice(text: &str) -> Result<Duration, &'static str> {
    if ["off", "none", "0", "0s"].contains(&&*text.trim().to_lowercase()) {
        return Ok(Duration::ZERO);
    }
    let rounded = duration(text).map(|time| Duration::from_millis((time.as_secs_f64() * 1000.0).round() as u64));
    let range = Duration::from_millis(10)..=Duration::from_hours(1);
    rounded.ok().filter(|time| range.contains(time)).ok_or("expected a time from 10ms to 1h, or `off`")
}

/// A number that is bare or in one of `units`.
fn quantity(text: &str, units: &[&str], example: &str) -> Result<u64, String> {
    let Quantity { value, unit } = text.parse()?;
    unit.is_none_or(|unit| units.contains(&unit))
        .then_some(value)
        .ok_or_else(|| format!("expected the like of {example}"))
}

pub fn frequency(text: &str) -> Result<u64, String> {
    match text.trim().to_lowercase().trim_end_matches("hz") {
        // It is lowered to the kernel's limit when the event is opened.
        "max" => Ok(1_000_000_000),
        number => quantity(number, &[], "99 or 10kHz"),
    }
}

/// A clock's period is in nanoseconds, and so may be written as a time.
pub fn period(text: &str) -> Result<u64, String> {
    quantity(text, &["ns", "cycles"], "100000 or 1ms")
}

pub fn weight(text: &str) -> Result<u64, String> {
    quantity(text, &["ns", "cycles"], "10ms or 300")
}

pub fn size(text: &str) -> Result<u64, String> {
    quantity(text, &["bytes"], "64MiB")
}

/// A name or a pattern for one, without the spaces around it.
pub fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|name| !name.is_empty()).map(String::from).ok_or("it is empty")
}

/// The process ids in all the `-p` flags that were given.
pub fn pids(lists: &[String]) -> Result<Vec<u32>, Usage> {
    let typed = lists.iter().flat_map(|list| list.split([',', ' ', '\t', '\r', '\n'])).filter(|pid| !pid.is_empty());
    let parse = |pid: &str| pid.parse().map_err(|_| Usage(format!("-p takes process ids, not `{pid}`")));
    let pids: Vec<u32> = typed.map(parse).collect::<Result<_, _>>()?;
    if pids.is_empty() && !lists.is_empty() { Err(Usage("-p names no process".into())) } else { Ok(pids) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn units_case_and_spaces_are_taken() {
        assert!(
            ["90", " 90S ", "1.5m", "1m 30s", "90000 ms"]
                .iter()
                .all(|text| duration(text) == Ok(Duration::from_secs(90)))
        );
        assert_eq!(milliseconds("250"), duration("0.25"));
        assert_eq!(["10000", "10k", "10 KHz"].map(frequency), [Ok(10_000), Ok(10_000), Ok(10_000)]);
        assert!(["0", "-1", "nan", "1e99", "soon"].iter().all(|text| duration(text).is_err()) && size("5ms").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_time_is_the_same_in_each_unit(ms in 1..100_000_000u64) {
            prop_assert_eq!(duration(&format!("{ms}ms")), Ok(Duration::from_millis(ms)));
            prop_assert_eq!(weight(&format!("{ms} MS")), Ok(ms * 1_000_000));
        }
    }
}
