//! Prometheus's text format, version 0.0.4.

use std::fmt::{self, Display, Write};

#[derive(Default)]
pub struct Text {
    pub out: String,
    family: &'static str,
    /// The comments of a family that has had no sample yet. One that gets none is left out.
    heading: String,
}

impl Text {
    /// Begins a family, whose name is given without the common prefix.
    pub fn family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        self.family = name;
        self.heading = format!("# HELP profiler_{name} {help}\n# TYPE profiler_{name} {kind}\n");
        self
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.family(name, "counter", help)
    }

    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.family(name, "gauge", help)
    }

    /// Adds a sample. Each of `labels` comes from [`labels`].
    pub fn sample(&mut self, labels: &[&str], value: impl Display) {
        self.part("", labels, value);
    }

    /// Adds a sample of the part of a histogram that has this suffix.
    pub fn part(&mut self, suffix: &str, labels: &[&str], value: impl Display) {
        self.out.extend([&std::mem::take(&mut self.heading), "profiler_", self.family, suffix]);
        for (index, label) in labels.iter().enumerate() {
            self.out.extend([if index == 0 { "{" } else { "," }, label]);
        }
        // Writing to a string cannot fail.
        let _ = writeln!(self.out, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}

/// Names with their escaped values.
pub fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let pair = |(name, value): (&str, &str)| {
        format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
    };
    pairs.into_iter().map(pair).collect::<Vec<_>>().join(",")
}

pub fn label(name: &str, value: &str) -> String {
    labels([(name, value)])
}

/// Nanoseconds, shown exactly as seconds.
pub struct Seconds(pub u64);

impl Display for Seconds {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{:09}", self.0 / 1_000_000_000, self.0 % 1_000_000_000)
    }
}
