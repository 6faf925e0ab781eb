//! A PMU as sysfs describes it: its number, its CPUs, where each term's bits go, and its named events.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use perf_event_open_sys::bindings::perf_event_attr;

use super::Event;

#[derive(Debug, Default)]
pub struct Pmu {
    pub name: String,
    /// Its `perf_event_attr.type`.
    pub kind: u32,
    /// The CPUs in the PMU's `cpus` file. Core PMUs have that file where they may cover only some of the CPUs, as on
    /// Arm and on Intel's hybrid CPUs.
    pub cpus: Option<Vec<u32>>,
    /// The CPUs through which an uncore PMU is read.
    pub cpumask: Option<Vec<u32>>,
    pub formats: BTreeMap<String, Format>,
    pub aliases: BTreeMap<String, Alias>,
}

/// The bits of one of the `config` words that hold a term, lowest first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    word: usize,
    mask: u64,
}

/// A named event.
#[derive(Clone, Debug, Default)]
pub struct Alias {
    /// Such as `event=0xcd,umask=0x1,ldlat=3`.
    pub terms: String,
    pub unit: String,
    pub scale: Option<f64>,
    /// From a vendor's table.
    pub description: Option<Arc<str>>,
}

impl Format {
    /// The whole word that `config`, `config1`, `config2` or `config3` names.
    pub fn whole(name: &str) -> Option<Self> {
        let word = ["config", "config1", "config2", "config3"].iter().position(|w| w.eq_ignore_ascii_case(name))?;
        Some(Self { word, mask: u64::MAX })
    }

    /// Reads the like of `config:0-7,32-35`.
    pub fn parse(text: &str) -> Option<Self> {
        let (word, bits) = text.split_once(':')?;
        let mask = crate::scope::cpus::parse(bits)?
            .into_iter()
            .try_fold(0, |mask, bit| Some(mask | 1u64.checked_shl(bit)?))?;
        (mask != 0).then_some(Self { mask, ..Self::whole(word)? })
    }

    pub fn largest(self) -> u64 {
        u64::MAX >> self.mask.count_zeros()
    }

    /// Replaces the term's bits in `attr` with `value`, which is at most [`Self::largest`].
    pub fn store(self, value: u64, attr: &mut perf_event_attr) {
        let word = match self.word {
            0 => &mut attr.config,
            1 => &mut attr.config1,
            2 => &mut attr.config2,
            _ => &mut attr.config3,
        };
        let places = (0..64).filter(|bit| self.mask >> bit & 1 == 1);
        *word = places.enumerate().fold(*word & !self.mask, |word, (from, to)| word | (value >> from & 1) << to);
    }
}

fn line(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The name and content of each file in `directory`.
fn files(directory: &Path) -> BTreeMap<String, String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, line(&entry.path())?))).collect()
}

impl Pmu {
    pub fn read(directory: &Path) -> Option<Self> {
        let events = files(&directory.join("events"));
        let about_another = |name: &str| [".unit", ".scale", ".per-pkg", ".snapshot"].iter().any(|s| name.ends_with(s));
        let aliases = events.iter().filter(|(name, _)| !about_another(name)).map(|(name, terms)| {
            let unit = events.get(&format!("{name}.unit")).cloned().unwrap_or_default();
            let scale = events.get(&format!("{name}.scale")).and_then(|scale| scale.parse().ok());
            let scale = scale.filter(|scale: &f64| scale.is_finite());
            (name.clone(), Alias { terms: terms.clone(), unit, scale, description: None })
        });
        let formats = files(&directory.join("format")).into_iter();
        let cpus = |file| crate::scope::cpus::parse(&line(&directory.join(file))?);
        Some(Self {
            name: directory.file_name()?.to_str()?.to_owned(),
            kind: line(&directory.join("type"))?.parse().ok()?,
            cpus: cpus("cpus"),
            cpumask: cpus("cpumask"),
            formats: formats.filter_map(|(name, text)| Some((name, Format::parse(&text)?))).collect(),
            aliases: aliases.collect(),
        })
    }

    pub fn is_core(&self) -> bool {
        self.name == "cpu" || self.cpus.is_some()
    }

    pub fn alias(&self, name: &str) -> Option<(&String, &Alias)> {
        self.aliases.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))
    }

    pub fn format(&self, name: &str) -> Option<Format> {
        let own = self.formats.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        own.map(|(_, format)| *format).or_else(|| Format::whole(name))
    }

    /// An event of this PMU with no term set.
    pub fn event(&self, name: String) -> Event {
        let mut event = Event::new(name, self.kind, 0);
        let is_ibs = self.name.starts_with("ibs_");
        // A `cpumask` file usually marks an uncore PMU. AMD's IBS may have one too, yet it samples the running task.
        event.uncore = self.cpumask.is_some() && !self.is_core() && !is_ibs;
        event.always_precise = is_ibs;
        event.cpus = self.cpus.clone().or_else(|| self.cpumask.clone());
        event
    }
}
