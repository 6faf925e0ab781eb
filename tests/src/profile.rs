//! Questions that tests ask of the JSON output.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;

/// A profile as JSON, with what the run that made it printed.
#[derive(Clone, Debug)]
pub struct Profile {
    pub json: Value,
    pub stdout: String,
    pub stderr: String,
}

/// One entry of `stacks`.
#[derive(Clone, Debug)]
pub struct Stack<'a> {
    pub cgroup: &'a str,
    pub pid: u32,
    pub comm: &'a str,
    /// From root to leaf.
    pub frames: Vec<&'a str>,
    pub samples: u64,
    pub json: &'a Value,
}

impl<'a> Stack<'a> {
    fn new(json: &'a Value) -> Self {
        Self {
            cgroup: text(&json["cgroup"]),
            pid: number(json, "pid") as u32,
            comm: text(&json["comm"]),
            frames: list(json, "frames").iter().map(text).collect(),
            samples: number(json, "samples"),
            json,
        }
    }

    /// The innermost frame, or the empty string if there is no frame.
    pub fn leaf(&self) -> &'a str {
        self.frames.last().copied().unwrap_or_default()
    }

    /// Whether any frame has this name.
    pub fn has(&self, frame: &str) -> bool {
        self.frames.contains(&frame)
    }

    pub fn value(&self, key: &str) -> u64 {
        value(self.json, key)
    }
}

impl Profile {
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let json = serde_json::from_str(text).unwrap_or_else(|error| panic!("not JSON ({error}): {text:.500}"));
        Self { json, stdout: String::new(), stderr: String::new() }
    }

    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        Self::parse(&fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display())))
    }

    pub fn stacks(&self) -> impl Iterator<Item = Stack<'_>> {
        list(&self.json, "stacks").iter().map(Stack::new)
    }

    /// The sum of the value `key` over the stacks that `chosen` accepts.
    pub fn sum(&self, key: &str, chosen: impl Fn(&Stack) -> bool) -> u64 {
        self.stacks().filter(chosen).map(|stack| stack.value(key)).sum()
    }

    /// The part, from 0 to 1, of the value `key` that lies in the stacks that `chosen` accepts.
    #[track_caller]
    pub fn share(&self, key: &str, chosen: impl Fn(&Stack) -> bool) -> f64 {
        let all = self.sum(key, |_| true);
        assert!(all > 0, "no stack has any {key}\n{}", self.stderr);
        self.sum(key, chosen) as f64 / all as f64
    }

    /// Each leaf function with its share of the value `key`, largest first.
    pub fn leaf_shares(&self, key: &str) -> Vec<(&str, f64)> {
        let mut sums = BTreeMap::<_, u64>::new();
        for stack in self.stacks().filter(|stack| stack.value(key) > 0) {
            *sums.entry(stack.leaf()).or_default() += stack.value(key);
        }
        let all: u64 = sums.values().sum();
        let mut shares: Vec<_> = sums.into_iter().map(|(leaf, sum)| (leaf, sum as f64 / all as f64)).collect();
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        shares
    }

    pub fn events(&self) -> &[Value] {
        list(&self.json, "events")
    }

    #[track_caller]
    pub fn event(&self, key: &str) -> &Value {
        self.find("events", "key", key)
    }

    /// The `total` of the event `key`.
    #[track_caller]
    pub fn total(&self, key: &str) -> u64 {
        number(self.event(key), "total")
    }

    #[track_caller]
    pub fn cgroup(&self, path: &str) -> &Value {
        self.find("cgroups", "path", path)
    }

    pub fn notes(&self) -> Vec<&str> {
        list(&self.json, "notes").iter().map(text).collect()
    }

    /// Checks that counters and samples add up exactly. For `stat`, which has no stacks, see
    /// [`Self::assert_counters_add_up`].
    #[track_caller]
    pub fn assert_adds_up(&self) {
        self.assert_counters_add_up();
        self.assert_interval_adds_up();
    }

    /// Checks all that holds for one interval too: cgroups and stacks sum to each event's `total`, and
    /// `seen = kept + dropped`.
    #[track_caller]
    pub fn assert_interval_adds_up(&self) {
        self.assert_cgroups_add_up();
        for event in self.events() {
            let key = text(&event["key"]);
            assert_eq!(self.sum(key, |_| true), number(event, "total"), "stacks against the total of {event}");
        }
        let samples = &self.json["samples"];
        let reasons = samples["dropped"].as_object().expect("samples.dropped");
        let dropped: u64 = reasons.keys().map(|reason| number(&samples["dropped"], reason)).sum();
        assert_eq!(number(samples, "seen"), number(samples, "kept") + dropped, "seen = kept + dropped in {samples}");
    }

    /// Checks for each event that the cgroups sum to `total` and, unless it is scaled, that `total + outside = read`.
    #[track_caller]
    pub fn assert_counters_add_up(&self) {
        self.assert_cgroups_add_up();
        for event in self.events().iter().filter(|event| event["scaled"] != true) {
            let charged = number(event, "total") + number(event, "outside");
            assert_eq!(charged, number(event, "read"), "total + outside in {event}");
        }
    }

    #[track_caller]
    fn assert_cgroups_add_up(&self) {
        for event in self.events() {
            let (key, total) = (text(&event["key"]), number(event, "total"));
            let by_cgroup: u64 = list(&self.json, "cgroups").iter().map(|cgroup| value(cgroup, key)).sum();
            assert_eq!(by_cgroup, total, "cgroups against the total of {event}");
        }
    }

    #[track_caller]
    fn find(&self, name: &str, field: &str, wanted: &str) -> &Value {
        let entries = list(&self.json, name);
        let Some(entry) = entries.iter().find(|entry| entry[field] == wanted) else {
            let present: Vec<_> = entries.iter().map(|entry| text(&entry[field])).collect();
            panic!("{wanted} is not among the {name} {present:?}\n{}", self.stderr);
        };
        entry
    }
}

/// Checks that `actual` is within `percent` of `expected`.
#[track_caller]
pub fn assert_near(actual: u64, expected: u64, percent: f64) {
    let allowed = expected as f64 * percent / 100.0;
    assert!(actual.abs_diff(expected) as f64 <= allowed, "{actual} is not within {percent}% of {expected}");
}

/// An entry of `values`, where a missing one means zero.
fn value(owner: &Value, key: &str) -> u64 {
    owner["values"].get(key).map_or(0, |_| number(&owner["values"], key))
}

fn number(object: &Value, field: &str) -> u64 {
    object[field].as_u64().unwrap_or_else(|| panic!("no whole number {field} in {object}"))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

fn list<'a>(object: &'a Value, field: &str) -> &'a [Value] {
    object[field].as_array().unwrap_or_else(|| panic!("no list {field} in {:.500}", object.to_string()))
}

/// Checks that a function has the same share for us as for a peer, within sampling error. Each is its samples and all.
#[track_caller]
pub fn assert_same_share(name: &str, [ours, all_ours]: [f64; 2], [theirs, all_theirs]: [f64; 2]) {
    let (pooled, shares) = ((ours + theirs) / (all_ours + all_theirs), [ours / all_ours, theirs / all_theirs]);
    let errors = (shares[0] - shares[1]).abs() / (pooled * (1.0 - pooled) * (1.0 / all_ours + 1.0 / all_theirs)).sqrt();
    eprintln!(
        "{name}: {:.2}% here, {:.2}% there, {errors:.1} standard errors apart",
        100.0 * shares[0],
        100.0 * shares[1]
    );
    assert!(errors <= 4.5, "{name}: {ours} of {all_ours}, but for the peer {theirs} of {all_theirs}");
}
