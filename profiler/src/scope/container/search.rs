//! From what a user typed after `--container` to one cgroup.

use std::collections::BTreeMap;

use anyhow::bail;

use super::Names;
use crate::profile::Container;
use crate::usage::Usage;

const MOST_LISTED: usize = 12;

pub fn find(names: &mut Names, typed: &str, cgroups: &[String]) -> anyhow::Result<String> {
    // kubectl shows ids as `containerd://ID`, and `docker inspect` shows names as `/web`.
    let wanted = typed.trim().rsplit("://").next().unwrap_or_default().trim_matches('/');
    if wanted.is_empty() {
        bail!(Usage("--container needs a name or the start of an id".into()));
    }
    let owners: BTreeMap<&str, Container> = cgroups.iter().filter_map(|cgroup| names.look_up(cgroup)).collect();
    let best = owners.values().filter_map(|container| fit(container, wanted)).min();
    let fitting: Vec<_> =
        owners.iter().filter(|(_, container)| best.is_some() && fit(container, wanted) == best).collect();
    match fitting[..] {
        [(cgroup, _)] => Ok((*cgroup).to_owned()),
        [] => {
            let spellings = owners.values().flat_map(spellings);
            let scored = spellings.map(|name| (strsim::normalized_damerau_levenshtein(&name, wanted), name));
            let nearest = scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0));
            let hint =
                nearest.map_or("give its cgroup with -G instead".into(), |(_, name)| format!("did you mean `{name}`?"));
            bail!("no running container, pod or unit is called `{wanted}` or has an id that starts so; {hint}")
        }
        _ => {
            let lines = fitting.iter().take(MOST_LISTED).map(|(cgroup, container)| {
                let id: String = container.id.iter().flat_map(|id| id.chars()).take(12).collect();
                format!("\n  {}  {id}  {cgroup}", spellings(container).first().map_or("-", String::as_str))
            });
            let more = (fitting.len() > MOST_LISTED).then(|| format!("\n  and {} more", fitting.len() - MOST_LISTED));
            let lines: String = lines.chain(more).collect();
            bail!(
                "`{wanted}` fits {} containers; give one's full name or id, or its cgroup with -G:{lines}",
                fitting.len()
            )
        }
    }
}

/// Its names, fullest first: `namespace/pod/container`, `pod/container`, `container`.
fn spellings(container: &Container) -> Vec<String> {
    let parts: Vec<&str> =
        [&container.namespace, &container.pod, &container.name].into_iter().flatten().map(String::as_str).collect();
    // A container whose own name is unknown gets no spellings. Otherwise it would match its pod's name, and make that
    // name ambiguous.
    let nameless = container.name.is_none() && container.id.as_deref().is_some_and(super::path::is_id);
    let whole = (0..parts.len()).filter(|_| !nameless).map(|first| parts[first..].join("/"));
    let service = container.name.iter().filter_map(|name| Some(name.strip_suffix(".service")?.to_owned()));
    whole.chain(service).chain(container.alias.clone()).collect()
}

/// How well `wanted` fits; less is better. Names come before ids, as in Docker, and containers before units.
fn fit(container: &Container, wanted: &str) -> Option<(u8, bool)> {
    let names = spellings(container);
    let id = container.id.as_deref().unwrap_or_default();
    let tests = [
        id == wanted || names.iter().any(|name| name == wanted),
        names.iter().any(|name| name.eq_ignore_ascii_case(wanted)),
        id.get(..wanted.len()).is_some_and(|start| start.eq_ignore_ascii_case(wanted)),
    ];
    Some((tests.iter().position(|passed| *passed)? as u8, container.runtime == "systemd"))
}
