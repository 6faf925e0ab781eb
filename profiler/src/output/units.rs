//! Numbers as people read them.

/// `value` with a comma between thousands.
pub fn grouped(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `value` in `unit`, to three digits: `1.25 ms`, `4.00 KiB`, `12.3 M`. Counts below a million are exact.
pub fn amount(value: u64, unit: &str) -> String {
    match unit {
        "ns" => scaled(value as f64, 1000.0, &["ns", "µs", "ms", "s"]),
        "bytes" => scaled(value as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]),
        _ if value < 1_000_000 => grouped(value),
        _ => scaled(value as f64, 1000.0, &["", "k", "M", "G", "T", "P", "E"]),
    }
}

/// Like [`amount`], for a rate or a mean, which can be below 1.
pub fn fraction(value: f64, unit: &str) -> String {
    if value >= 100.0 || value.fract() == 0.0 {
        return amount(value.round() as u64, unit);
    }
    let decimals = (2.0 - value.log10().floor()).clamp(1.0, 9.0) as usize;
    let suffix = match unit {
        "ns" => " ns",
        "bytes" => " B",
        _ => "",
    };
    format!("{value:.decimals$}{suffix}")
}

fn scaled(mut value: f64, step: f64, names: &[&str]) -> String {
    let mut level = 0;
    while value >= 999.5 && level + 1 < names.len() {
        value /= step;
        level += 1;
    }
    match value {
        _ if level == 0 || value >= 99.95 => format!("{} {}", grouped(value.round() as u64), names[level]),
        9.995.. => format!("{value:.1} {}", names[level]),
        _ => format!("{value:.2} {}", names[level]),
    }
}

/// A share from 0 to 1 as a percentage. Only none reads `0%`, and only all reads `100%`.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0%".into(),
        100.0 => "100%".into(),
        ..0.05 => "<0.1%".into(),
        99.95..100.0 => ">99.9%".into(),
        percent => format!("{percent:.1}%"),
    }
}

/// `part` of `whole` as a percentage, or a dash if there is no whole.
pub fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".into() } else { percent(part as f64 / whole as f64) }
}

/// `count` with `noun`, which takes an `s` unless there is one.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}
