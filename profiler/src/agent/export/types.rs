//! What backends call each kind of value. Their built-in views look for the types that Go's own profiles have.

use std::io::Write;

use anyhow::Result;

use crate::formats::pprof::{self, TypeNames};
use crate::profile::{Column, Profile};

pub const CPU: &str = "cpu";

/// Pyroscope and Parca know a profile by `PROFILE:VALUE:UNIT:PERIOD:UNIT`, as in `process_cpu:cpu:nanoseconds:cpu:nanoseconds`.
pub struct Type {
    pub profile: String,
    pub value: String,
    /// The type and unit of the period.
    pub period: [String; 2],
    /// The type of the count of samples.
    pub samples: &'static str,
}

impl Type {
    pub fn of(profile: &Profile, index: usize) -> Self {
        let first_clock = profile.columns.iter().position(|column| ["cpu-clock", "task-clock"].contains(&&*column.key));
        let column = &profile.columns[index];
        // A type is part of a metric's name in queries.
        let plain = column.key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let (profile, value, period, samples) = match column.heap_type() {
            _ if first_clock == Some(index) => ("process_cpu", CPU, [CPU, "ns"], "samples"),
            Some(name) => ("memory", name, ["space", "bytes"], "samples"),
            None if column.key == Column::LOCK => ("mutex", "delay", ["contentions", "count"], "contentions"),
            None => (&*plain, &*plain, [&*plain, &*column.unit], "samples"),
        };
        Self { profile: profile.into(), value: value.into(), period: period.map(String::from), samples }
    }

    /// Writes a profile whose only column is of this type.
    pub fn write_pprof(&self, profile: &Profile, out: &mut dyn Write) -> Result<()> {
        let names = TypeNames { samples: self.samples, columns: vec![&self.value], period: Some(&self.period) };
        pprof::write_named(profile, &names, out)
    }
}

/// Writes a profile of all values for a scraper, which takes it for one of CPU time.
pub fn write_all(mut profile: Profile, out: &mut dyn Write) -> Result<()> {
    let types = Vec::from_iter((0..profile.columns.len()).map(|index| Type::of(&profile, index)));
    let cpu = types.iter().position(|kind| kind.value == CPU);
    cpu.into_iter().for_each(|index| rename(&mut profile, index, CPU));
    let keys = profile.columns.iter().map(|column| &*column.key);
    // Where the values are together, `delay` would not say of what.
    let columns = keys.zip(&types).map(|(key, kind)| if key == Column::LOCK { key } else { &kind.value }).collect();
    let names = TypeNames { samples: "samples", columns, period: cpu.map(|index| &types[index].period) };
    pprof::write_named(&profile, &names, out)
}

/// The column that a scraper asks for by its key or its type.
pub fn find(profile: &Profile, wanted: &str) -> Result<usize, String> {
    let is_wanted = |&index: &usize| {
        let kind = Type::of(profile, index);
        [&profile.columns[index].key, &kind.value, &kind.profile].iter().any(|name| name.eq_ignore_ascii_case(wanted))
    };
    (0..profile.columns.len()).find(is_wanted).ok_or_else(|| {
        let keys = Vec::from_iter(profile.columns.iter().map(|column| &*column.key));
        format!("this agent's profiles have no such value; they have {}", keys.join(", "))
    })
}

/// Gives a column another key throughout `profile`.
fn rename(profile: &mut Profile, index: usize, to: &str) {
    let key = std::mem::replace(&mut profile.columns[index].key, to.into());
    profile.events.iter_mut().filter(|event| event.key == key).for_each(|event| event.key = to.into());
    for cgroup in profile.cgroups.values_mut() {
        let value = cgroup.values.remove(&key);
        cgroup.values.extend(value.map(|value| (to.into(), value)));
    }
}
