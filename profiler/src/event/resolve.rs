//! From parsed event lists to groups: what each name means on this machine, and which events are opened together.

use anyhow::Result;
use perf_event_open_sys::bindings as abi;

use super::modifiers::Modifiers;
use super::pmu::Pmu;
use super::syntax::{self, Item, Term, Typed, Word};
use super::{Event, Group, Machine, Mistake, Role, Tracepoint, generic, is_software, suggestion, terms, wildcard};
use crate::usage::Usage;

/// The most events that the lists may expand to. A pattern such as `syscalls:*` stays well below it.
const MOST_EVENTS: usize = 4096;

/// The groups that the `-e` arguments in `lists` stand for.
pub fn resolve(lists: &[String], machine: &Machine) -> Result<Vec<Group>> {
    let mut groups = Vec::new();
    let (mut position, mut count) = (0, 0);
    for list in lists {
        let wrong = |mistake: Mistake| Usage(mistake.show(list));
        for item in syntax::parse(list).map_err(wrong)? {
            let typed = position..position + item.events.len();
            position = typed.end;
            let expanded = expand(&item, machine, &mut count).map_err(|failure| match failure {
                Failure::Mistake(mistake) => wrong(mistake).into(),
                Failure::Machine(error) => error,
            })?;
            groups.extend(expanded.into_iter().map(|group| Group { typed: typed.clone(), ..group }));
        }
    }
    Ok(groups)
}

enum Failure {
    Mistake(Mistake),
    /// The list may be right, but the machine could not be asked.
    Machine(anyhow::Error),
}

impl From<Mistake> for Failure {
    fn from(mistake: Mistake) -> Self {
        Self::Mistake(mistake)
    }
}

/// The groups to open for one item of a list. A group in braces is copied for each PMU instance that its events are
/// tied to. Without braces, every event that the item stands for becomes a group of its own.
fn expand(item: &Item, machine: &Machine, count: &mut usize) -> Result<Vec<Group>, Failure> {
    let shared = Modifiers::parse(item.modifiers)?;
    let mut members = Vec::new();
    for typed in &item.events {
        let (events, modifiers) = meanings(typed, machine)?;
        *count += events.len();
        if *count > MOST_EVENTS {
            return Err(typed.head.mistake(format!("more than {MOST_EVENTS} events")).into());
        }
        members.extend(events.into_iter().map(|event| (event, modifiers.clone())));
    }
    let mut instances = Vec::new();
    for (event, _) in &members {
        if event.instance.is_some() && !instances.contains(&&event.instance) {
            instances.push(&event.instance);
        }
    }
    let on = |instance| members.iter().filter(|(e, _)| e.instance.is_none() || &e.instance == instance).collect();
    let sets: Vec<Vec<_>> = match (item.braces, instances.is_empty()) {
        (false, _) => members.iter().map(|member| vec![member]).collect(),
        (true, true) => vec![members.iter().collect()],
        (true, false) => instances.into_iter().map(on).collect(),
    };
    let mut groups = Vec::new();
    for set in sets {
        let leader_samples = shared.has('S') || set[0].1.has('S');
        let weak = shared.has('W') || set.iter().any(|(_, own)| own.has('W'));
        let mut group = Group { leader_samples, weak, ..Group::default() };
        for (event, own) in set {
            let mut event = event.clone();
            own.apply(&shared, group.events.is_empty(), &mut event)?;
            group.events.push(event);
        }
        groups.push(group);
    }
    Ok(groups)
}

/// The events, at least one, that `typed` stands for, and its own modifiers.
fn meanings(typed: &Typed, machine: &Machine) -> Result<(Vec<Event>, Modifiers), Failure> {
    let (head, terms) = (typed.head, typed.terms.as_deref().unwrap_or_default());
    let mut parts = typed.parts.as_slice();
    let mut events = if let Some((address, length)) = typed.watch {
        // A lone `w` could be the modifier `W` in another case, but here it means writes.
        let access =
            parts.first().filter(|word| word.is("w") || !Modifiers::could_be(**word) || parts.len() > 1).copied();
        parts = &parts[usize::from(access.is_some())..];
        with_terms(vec![breakpoint(address, length, access)?], terms)?
    } else if let Some(event) = generic::lookup(head.text) {
        on_each_core(event, terms, machine)?
    } else if let pmus @ [_, ..] = &matching_pmus(typed, machine)[..] {
        on_pmus(pmus, machine, |pmu| format!("{}/{}/", pmu.name, terms::spell(terms)), None, terms)?
    } else if let pmus @ [first, ..] = &pmus_with_alias(typed, machine)[..] {
        let alias = first.alias(head.text).map_or(head.text, |(known, _)| known);
        let name = |pmu: &Pmu| if pmus.len() > 1 { format!("{}/{alias}/", pmu.name) } else { alias.to_owned() };
        on_pmus(pmus, machine, name, Some(head), terms)?
    } else if let [name, rest @ ..] = parts {
        parts = rest;
        with_terms(tracepoints(typed, *name, machine)?, terms)?
    } else {
        return Err(unknown(typed, machine).into());
    };
    for event in &mut events {
        if is_topdown_metric(event, machine) {
            event.role = Role::Metric;
        }
        if event.attr.type_ == abi::PERF_TYPE_TRACEPOINT && event.tracepoint.is_none() {
            event.tracepoint = Some(Tracepoint { id: event.attr.config, fields: Vec::new() });
        }
    }
    let mut words = parts.iter().copied().chain(typed.modifiers);
    let modifiers = Modifiers::parse(words.next())?;
    match words.next() {
        Some(extra) => Err(extra.mistake("modifiers go together, after one colon").into()),
        None => Ok((events, modifiers)),
    }
}

/// Whether `event` is one of Intel's top-down metrics. The kernel recognises them by their encoding, event 0 with a
/// umask from 0x80 to 0x87, so this does too: the user may have typed the code and not the name.
fn is_topdown_metric(event: &Event, machine: &Machine) -> bool {
    let has_slots = machine.pmus.iter().any(|pmu| pmu.kind == event.attr.type_ && pmu.alias("slots").is_some());
    has_slots && event.attr.config & 0xf8ff == 0x8000
}

fn with_terms(mut events: Vec<Event>, terms: &[Term]) -> Result<Vec<Event>, Mistake> {
    events.iter_mut().try_for_each(|event| terms::apply(terms, None, event))?;
    Ok(events)
}

fn on_each_core(event: Event, terms: &[Term], machine: &Machine) -> Result<Vec<Event>, Mistake> {
    let cores = machine.hybrid_pmus();
    if cores.is_empty() || is_software(&event.attr) {
        return with_terms(vec![event], terms);
    }
    let on = |pmu: &Pmu| {
        let mut copy = Event { instance: Some(pmu.name.clone()), cpus: pmu.cpus.clone(), ..event.clone() };
        copy.name = format!("{}/{}/", pmu.name, event.name);
        terms::apply(terms, None, &mut copy)?;
        terms::direct(pmu, &mut copy);
        Ok(copy)
    };
    cores.into_iter().map(on).collect()
}

/// The PMU that `pmu/.../` names. Failing that, as in perf, `imc` and `uncore_imc` mean every `uncore_imc_N`.
fn matching_pmus<'a>(typed: &Typed, machine: &'a Machine) -> Vec<&'a Pmu> {
    if typed.terms.is_none() || !typed.parts.is_empty() {
        return Vec::new();
    }
    if let Some(exact) = machine.pmus.iter().find(|pmu| typed.head.is(&pmu.name)) {
        return vec![exact];
    }
    if typed.head.is("cpu") {
        return machine.pmus.iter().filter(|pmu| pmu.is_core()).collect();
    }
    let Ok(pattern) = wildcard(typed.head.text) else { return Vec::new() };
    let matches = |name: &str| {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_');
        pattern.is_match(name) || pattern.is_match(stem)
    };
    machine
        .pmus
        .iter()
        .filter(|pmu| matches(&pmu.name) || pmu.name.strip_prefix("uncore_").is_some_and(matches))
        .collect()
}

fn pmus_with_alias<'a>(typed: &Typed, machine: &'a Machine) -> Vec<&'a Pmu> {
    let is_system = || machine.tracepoints(typed.head.text, "*").is_ok_and(|found| !found.is_empty());
    let pmus: Vec<_> = machine.pmus.iter().filter(|pmu| pmu.alias(typed.head.text).is_some()).collect();
    let ambiguous = !pmus.is_empty() && typed.parts.first().is_some_and(|word| !Modifiers::could_be(*word));
    if ambiguous && is_system() { Vec::new() } else { pmus }
}

fn on_pmus(
    pmus: &[&Pmu],
    machine: &Machine,
    name: impl Fn(&Pmu) -> String,
    alias: Option<Word>,
    terms: &[Term],
) -> Result<Vec<Event>, Mistake> {
    let hybrid = !machine.hybrid_pmus().is_empty();
    let on = |pmu: &&Pmu| {
        let mut event = pmu.event(name(pmu));
        event.instance = (pmus.len() > 1 || hybrid && pmu.is_core()).then(|| pmu.name.clone());
        if let Some(alias) = alias {
            terms::choose(pmu, alias, terms, &mut event)?;
        }
        terms::apply(terms, Some(pmu), &mut event)?;
        Ok(event)
    };
    // A name may match several PMUs, not all of which know every term. Those that fail are skipped, and the first
    // mistake is reported only if they all fail.
    let (events, mut mistakes): (Vec<_>, Vec<_>) = pmus.iter().map(on).partition(Result::is_ok);
    mistakes.truncate(usize::from(events.is_empty()));
    events.into_iter().chain(mistakes).collect()
}

fn tracepoints(typed: &Typed, name: Word, machine: &Machine) -> Result<Vec<Event>, Failure> {
    let system = typed.head;
    for word in [system, name] {
        wildcard(word.text).map_err(|error| word.mistake(error.to_string()))?;
    }
    let found = machine.tracepoints(system.text, name.text);
    if Modifiers::could_be(name) && !found.as_ref().is_ok_and(|found| !found.is_empty()) {
        return Err(unknown(typed, machine).into());
    }
    let found = found.map_err(Failure::Machine)?;
    if found.is_empty() {
        let whole = format!("{}:{}", system.text, name.text);
        let known_system = machine.tracepoints(system.text, "*").is_ok_and(|found| !found.is_empty());
        let help = help(suggestion(&whole, machine.tracepoints("*", "*").unwrap_or_default()));
        return Err(if known_system { name } else { system }
            .mistake(format!("unknown tracepoint `{whole}`{help}"))
            .into());
    }
    let event = |name: String| {
        let tracepoint = machine.tracepoint(&name).map_err(Failure::Machine)?;
        let event = Event::new(name, abi::PERF_TYPE_TRACEPOINT, tracepoint.id);
        Ok(Event { tracepoint: Some(tracepoint), ..event })
    };
    found.into_iter().map(event).collect()
}

fn breakpoint(address: Word, length: Option<Word>, access: Option<Word>) -> Result<Event, Mistake> {
    let mut kind = if access.is_some() { 0 } else { abi::HW_BREAKPOINT_RW };
    if let Some(access) = access {
        for (offset, letter) in access.text.char_indices() {
            let bit = "rwx".find(letter.to_ascii_lowercase()).map(|place| 1 << place).filter(|bit| kind & bit == 0);
            kind |= bit.ok_or_else(|| Mistake::new(access.at + offset, "the access is r, w, rw or x"))?;
        }
        if kind > abi::HW_BREAKPOINT_X {
            return Err(access.mistake("a breakpoint watches either execution (x) or data (r, w), not both"));
        }
    }
    let mut name = format!("mem:{:#x}", address.number()?);
    let bytes = match length {
        Some(length) if !(1..=8).contains(&length.number()?) => return Err(length.mistake("the length is 1 to 8")),
        Some(length) => length.number().inspect(|bytes| name += &format!("/{bytes}"))?,
        // An execution breakpoint has a fixed length: that of a pointer on x86, and of an instruction on arm64.
        None if kind == abi::HW_BREAKPOINT_X && cfg!(target_arch = "x86_64") => 8,
        None => 4,
    };
    name.extend(access.map(|access| format!(":{}", access.text.to_ascii_lowercase())));
    let mut event = Event::new(name, abi::PERF_TYPE_BREAKPOINT, 0);
    event.attr.bp_type = kind;
    event.attr.bp_addr = address.number()?;
    event.attr.bp_len = bytes;
    Ok(event)
}

fn help(suggestion: String) -> String {
    if suggestion.is_empty() { "; `profiler list` shows what this machine has".into() } else { suggestion }
}

fn unknown(typed: &Typed, machine: &Machine) -> Mistake {
    let head = typed.head;
    if ["duration_time", "user_time", "system_time"].iter().any(|name| head.is(name)) {
        return head.mistake(format!("`{}` is perf's own figure, not an event; leave it out", head.text));
    }
    if let Some(reason) = machine.why_absent(|name| head.is(name)) {
        return head.mistake(reason);
    }
    if head.is("cpu") && typed.terms.is_some() {
        return head.mistake("this machine has no PMU for its CPUs; `profiler list` shows what it can count");
    }
    let generic = generic::generic_names().into_iter().flat_map(|(_, spellings)| spellings);
    let aliases = machine.pmus.iter().flat_map(|pmu| pmu.aliases.keys().cloned());
    let pmus = machine.pmus.iter().filter(|_| typed.terms.is_some()).map(|pmu| pmu.name.clone());
    let mut near = suggestion(head.text, generic.chain(aliases).chain(pmus));
    let mut all_aliases = machine.pmus.iter().flat_map(|pmu| pmu.aliases.values());
    let has_tables = !machine.without_pmu.is_empty() || all_aliases.any(|alias| alias.description.is_some());
    if near.is_empty() && head.text.contains('.') && !has_tables {
        near = "; for a vendor's event use --event-tables, or give its code, as in cpu/event=0xc0,umask=0x1/".into();
    } else if near.is_empty()
        && let Some(tracepoint) = machine.tracepoints("*", head.text).unwrap_or_default().first()
    {
        near = format!("; did you mean `{tracepoint}`?");
    }
    let what = if typed.terms.is_some() { "PMU or event" } else { "event" };
    head.mistake(format!("unknown {what} `{}`{}", head.text, help(near)))
}
