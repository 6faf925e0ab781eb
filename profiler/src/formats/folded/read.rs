//! Folded stacks as other tools write them and people save them.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;

use crate::formats::load::{self, MOST_DEPTH, MOST_RECORDS, NO_CGROUP};
use crate::profile::{Column, Frame, Module, Place, Profile, Stack, Symbol, add, sum};
use crate::units::grouped;
use crate::views::table::grid::shortened;

/// The format does not say whether its values are counts of samples or weights, such as nanoseconds. They are taken as
/// weights if their total or their smallest is above these limits, which no profiler's counts reach.
const WEIGHTS_ABOVE_TOTAL: u64 = 100_000_000;
const WEIGHTS_ABOVE_LEAST: u64 = 100_000;

/// A line's value.
#[derive(Clone, Copy)]
struct Count {
    whole: u64,
    thousandths: u64,
}

pub fn read(text: &str) -> Result<Profile> {
    ensure!(
        !text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"')),
        "it is JSON, which is only written; give the .pb.gz file that -o saves"
    );
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'))) {
        let quoted = || format!("line {number} (`{}`)", shortened(line.trim(), 60));
        lines.extend(parse_line(line).with_context(quoted)?);
        load::limit(lines.len(), MOST_RECORDS, "lines")?;
    }
    ensure!(!lines.is_empty(), "it holds no stacks");

    let fractional = lines.iter().any(|(_, count)| count.thousandths > 0);
    let key = if fractional { "thousandths" } else { "count" };
    let column = Column { key: key.into(), unit: "count".into(), ..Column::default() };
    let mut profile = Profile { columns: vec![column], ..Profile::default() };
    let (cgroup, comm): (Arc<str>, Arc<str>) = (NO_CGROUP.into(), "".into());
    let mut ids = HashMap::default();
    for &(stack, Count { whole, thousandths }) in &lines {
        let names = stack.split(';').map(str::trim).filter(|name| !name.is_empty());
        let frames = names.map(|name| *ids.entry(name).or_insert_with(|| profile.intern(frame(name)))).collect();
        let stack = Stack { cgroup: cgroup.clone(), pid: 0, tid: 0, comm: comm.clone(), frames, weight_page: None };
        let value = if fractional { whole.saturating_mul(1000).saturating_add(thousandths) } else { whole };
        add(&mut profile.sums_mut(stack).values[0], value);
    }

    if fractional {
        profile.note("the folded values have decimals, so they are given in thousandths".into());
    } else {
        count_samples(&mut profile);
    }
    let ends_in_count = |stack: &str| stack.rsplit_once(' ').is_some_and(|(_, word)| parse_count(word).is_some());
    if lines.iter().all(|(stack, _)| ends_in_count(stack)) {
        profile.note(
            "every line ends in two numbers, as in a differential file; the first was read as part of the name".into(),
        );
    }
    load::add_totals(&mut profile);
    Ok(profile)
}

/// The stack and its value, or nothing for a blank line or a comment.
fn parse_line(line: &str) -> Result<Option<(&str, Count)>> {
    let content = line.trim();
    if content.is_empty() || content.starts_with("# ") {
        return Ok(None);
    }
    // Some tools write an empty stack as a space and a count.
    let (stack, word) = line.trim_end().rsplit_once(char::is_whitespace).unwrap_or_default();
    load::limit(stack.matches(';').count() + 1, MOST_DEPTH, "frames")?;
    match parse_count(word) {
        Some(count) => Ok(Some((stack.trim(), count))),
        None if content.starts_with('#') => Ok(None),
        None if word.starts_with(|c: char| c.is_ascii_digit() || c == '-') => {
            bail!("its count must be a plain number of 0 or more, without units or separators")
        }
        None => bail!("it does not end in a space and a count; folded stacks look like `main;work 12`"),
    }
}

fn parse_count(word: &str) -> Option<Count> {
    if let Ok(whole) = word.parse() {
        return Some(Count { whole, thousandths: 0 });
    }
    let value = word.parse().ok().filter(|value| (0.0..u64::MAX as f64).contains(value))?;
    Some(Count { whole: value as u64, thousandths: (value.fract() * 1000.0).round() as u64 })
}

/// Undoes what [`Frame::names`] does, so that kernel and unnamed frames are known as such.
fn frame(text: &str) -> Frame {
    let in_file = || {
        let (path, digits) = text.strip_prefix('[')?.strip_suffix(']')?.rsplit_once("+0x")?;
        let offset = u64::from_str_radix(digits, 16).ok()?;
        let module = Arc::new(Module { path: path.into(), build_id: None });
        Some(Frame::new(Place::File { module, offset }, Vec::new()))
    };
    in_file().filter(|frame| frame.names().eq([text])).unwrap_or_else(|| {
        let kernel = text.strip_suffix(Frame::KERNEL_SUFFIX).map(|name| (Place::Kernel, name));
        let (place, name) = kernel.unwrap_or((Place::Elsewhere, text));
        Frame::new(place, (name != Frame::UNKNOWN).then(|| Symbol::named(name)).into_iter().collect())
    })
}

/// Works out how many samples each row stands for, which the format does not say and `diff` needs.
fn count_samples(profile: &mut Profile) {
    let values = || profile.stacks.values().map(|sums| sums.values[0]).filter(|&value| value > 0);
    let mut period = 1;
    if sum(values()) > WEIGHTS_ABOVE_TOTAL || values().min() > Some(WEIGHTS_ABOVE_LEAST) {
        period = values().fold(0, common_divisor);
        if period < 1000 {
            return profile.note("the folded values are too large to be sample counts, so those are unknown".into());
        }
        profile.note(format!("the folded values were read as samples of {} each", grouped(period)));
    }
    profile.stacks.values_mut().for_each(|sums| sums.samples = sums.values[0] / period);
}

fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "main;operator new(unsigned long) 3\nmain;worker 2;read_[k] 40\n";

    #[test]
    fn files_as_people_save_them_equal_clean_ones() {
        let clean = read(CLEAN).unwrap();
        assert_eq!((clean.samples.seen, clean.stacks.len()), (43, 2));
        let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
            CLEAN.replace('\n', "\r"),
            format!("\n# made on day 2\n#comment\n{}", CLEAN.replace('\n', "  \n \n")),
            CLEAN.replace(" 40", "\t40.0").replace(';', "; ").trim_end().into(),
            CLEAN.replace(" 40", " 30\nmain;worker 2;read_[k]; 10"),
        ];
        for bytes in texts.iter().map(String::as_bytes).chain([&*utf16]) {
            assert_eq!(load::parse(bytes).unwrap(), clean, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn a_bad_line_is_named_by_number() {
        for bad in
            ["main;work", "main -3", "main 1,234", "main 5ms", "main inf", "17", &format!("{} 1", "f;".repeat(20_000))]
        {
            let error = read(&format!("main 1\r\n\r\n{bad}\r\n")).unwrap_err();
            assert!(error.to_string().starts_with("line 3 "), "{error:#}");
        }
    }

    #[test]
    fn periods_are_not_taken_for_samples() {
        let samples = |text| read(text).map(|profile| (profile.samples.seen, profile.notes.len())).unwrap();
        assert_eq!(samples("a 1000\nb 9000"), (10_000, 0));
        assert_eq!(samples("a 20202020\nb 30303030"), (5, 1));
        assert_eq!(samples("a 20202021\nb 30303030"), (0, 1));
        assert_eq!(read("a 0.25\nb 2").unwrap().cgroups[NO_CGROUP].values["thousandths"], 2250);
    }
}
