//! Settings from three places: flags, then environment variables, then a TOML file.
//!
//! The other two are turned into flags, so each setting has one name, one parser and one default.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command, CommandFactory};
use toml::de::{DeTable, DeValue};

use super::{Cli, Usage};
use crate::event::suggestion;

const MOST_BYTES: u64 = 1 << 20;
const TARGETS: &[&str] = &["cgroup", "container", "pid", "all-cpus"];
/// Options that are one choice. A place that gives any of them overrules all of them in the places after it.
const CHOICES: [&[&str]; 2] = [TARGETS, &["freq", "count"]];

/// The flags that one place gives, by the option's long name.
type Layer = BTreeMap<String, Vec<OsString>>;

/// A small file that a person wrote.
pub fn read_text(path: &Path) -> Result<String> {
    crate::text::read_file(path, MOST_BYTES)
}

/// Clap's complaint on one line, without its advice on flags.
fn complaint(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines: Vec<_> =
        text.trim_start_matches("error: ").lines().map(str::trim).take_while(|it| !it.is_empty()).collect();
    lines.join(" ")
}

fn options(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    command.get_arguments().filter_map(|option| Some((option.get_long()?, option)))
}

/// The flags that give the option `name` these values, if its parser takes them.
fn flags(command: &Command, name: &str, option: &Arg, values: &[String]) -> Result<Vec<OsString>, String> {
    let flags: Vec<OsString> = match (option.get_action(), values) {
        (ArgAction::SetTrue, [value]) => match &*value.trim().to_lowercase() {
            "true" | "yes" | "on" | "1" => vec![format!("--{name}").into()],
            "false" | "no" | "off" | "0" => Vec::new(),
            _ => return Err(format!("{name} is true or false")),
        },
        (ArgAction::Append, _) | (_, [_]) => {
            values.iter().map(|value| format!("--{name}={}", value.trim()).into()).collect()
        }
        _ => return Err(format!("{name} takes one value")),
    };
    // A target that a template left empty must not widen the capture to the whole host.
    if TARGETS.contains(&name) && values.iter().all(|value| value.trim().is_empty()) {
        return Err(format!("{name} is empty"));
    }
    command.clone().try_get_matches_from(&flags).map_err(|error| complaint(&error))?;
    Ok(flags)
}

fn from_environment(command: &Command) -> Result<Layer> {
    let mut layer = Layer::new();
    for (name, option) in options(command) {
        let variable = format!("PROFILER_{}", name.to_uppercase().replace('-', "_"));
        let Some(text) = std::env::var_os(&variable) else { continue };
        let text = text.into_string().map_err(|_| Usage(format!("{variable} is not UTF-8")))?;
        let values: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).map(String::from).collect();
        if !values.is_empty() || TARGETS.contains(&name) {
            let flags =
                flags(command, name, option, &values).map_err(|reason| Usage(format!("{variable}: {reason}")))?;
            layer.insert(name.into(), flags);
        }
    }
    Ok(layer)
}

fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix()).ok().map(|it| it.to_string()),
        DeValue::Float(number) => Some(number.as_str().into()),
        DeValue::Boolean(truth) => Some(truth.to_string()),
        _ => None,
    }
}

/// Fails with a line and what is wrong there.
fn from_toml(command: &Command, text: &str) -> Result<Layer, (usize, String)> {
    let line = |offset: usize| text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
    let table = DeTable::parse(text)
        .map_err(|error| (line(error.span().unwrap_or_default().start), error.message().to_owned()))?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut layer = Layer::new();
    for (key, value) in entries {
        let fault = |reason| (line(key.span().start), reason);
        let name = key.get_ref().trim().to_lowercase().replace('_', "-");
        let known = || options(command).filter(|&(name, _)| name != "config");
        let Some((_, option)) = known().find(|&(own, _)| own == name) else {
            let hint = match value.get_ref() {
                DeValue::Table(_) => "; the file has no sections".into(),
                _ => suggestion(&name, known().map(|(name, _)| name)),
            };
            return Err(fault(format!("there is no setting `{}`{hint}", key.get_ref())));
        };
        let values: Option<Vec<_>> = match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| scalar(item.get_ref())).collect(),
            DeValue::Table(pairs) if name == "label" || name.ends_with("-header") => pairs
                .iter()
                .map(|(key, value)| Some(format!("{}={}", key.get_ref(), scalar(value.get_ref())?)))
                .collect(),
            value => scalar(value).map(|value| vec![value]),
        };
        let values =
            values.ok_or_else(|| fault(format!("{name} takes text, a number, true, false or a list of those")))?;
        if layer.insert(name.clone(), flags(command, &name, option, &values).map_err(fault)?).is_some() {
            return Err(fault(format!("{name} is set twice")));
        }
    }
    Ok(layer)
}

/// Adds to `chosen` what it leaves open and `later` gives.
fn fill(chosen: &mut Layer, mut later: Layer) {
    for choice in CHOICES {
        if choice.iter().any(|&name| chosen.get(name).is_some_and(|flags| !flags.is_empty())) {
            later.retain(|name, _| !choice.contains(&&**name));
        }
    }
    later.into_iter().for_each(|(name, flags)| _ = chosen.entry(name).or_insert(flags));
}

/// The arguments of `subcommand`, which is the one that this process was started with.
pub fn gather<A: clap::Args>(subcommand: &'static str) -> Result<A> {
    let command = A::augment_args(Command::new(subcommand)).no_binary_name(true);
    let typed = Cli::command().get_matches();
    let typed = typed.subcommand_matches(subcommand).context("another subcommand is running")?;
    let mut chosen = Layer::new();
    for (name, option) in options(&command) {
        let id = option.get_id().as_str();
        if typed.value_source(id) == Some(ValueSource::CommandLine) {
            let flag = |value| match option.get_action() {
                ArgAction::SetTrue => format!("--{name}").into(),
                _ => OsString::from_iter([format!("--{name}=").as_ref(), value]),
            };
            chosen.insert(name.into(), typed.get_raw(id).into_iter().flatten().map(flag).collect());
        }
    }
    fill(&mut chosen, from_environment(&command)?);
    let parse = |chosen: &Layer| match command.clone().try_get_matches_from(chosen.values().flatten()) {
        Ok(matches) => Ok(matches),
        Err(error) => bail!(Usage(complaint(&error))),
    };
    if let Some(path) = parse(&chosen)?.get_one::<PathBuf>("config") {
        let layer = from_toml(&command, &read_text(path)?);
        fill(&mut chosen, layer.map_err(|(line, reason)| Usage(format!("{}, line {line}: {reason}", path.display())))?);
    }
    Ok(A::from_arg_matches(&parse(&chosen)?)?)
}

#[cfg(test)]
mod tests {
    use clap::Args;
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Result<Layer, (usize, String)> {
        from_toml(&super::super::serve::Args::augment_args(Command::new("serve")).no_binary_name(true), text)
    }

    #[test]
    fn spellings_agree_and_faults_name_their_line() {
        let clean = read("max-series = 1000\nlabel = ['a=b']\nstacks = true").unwrap();
        assert_eq!(read("Max_Series = 1_000\r\nstacks = 'Yes'\r\n[label]\r\na = 'b'\r\n").unwrap(), clean);
        for fault in ["cgroup = []", "pid = ' '", "interval = 0", "listen = [1, 2]", "[serve]", "x", "STACKS = 1"] {
            assert_eq!(read(&format!("stacks = true\n{fault}")).unwrap_err().0, 2, "{fault}");
        }
    }

    #[test]
    fn a_target_overrules_every_later_one() {
        let mut chosen = read("pid = 1\nstacks = false").unwrap();
        fill(&mut chosen, read("cgroup = 'a'\nstacks = true\nfreq = 9").unwrap());
        assert_eq!(chosen.into_values().flatten().collect::<Vec<_>>(), ["--freq=9", "--pid=1"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_unknown_key_is_found_on_its_line(before in proptest::collection::vec("(# [é=a ]{0,5})?\r?\n", 0..9)) {
            let (line, reason) = read(&format!("{}intervall = 5", before.concat())).unwrap_err();
            prop_assert!(line == before.len() + 1 && reason.contains("`interval`"), "{}: {}", line, reason);
        }
    }
}
