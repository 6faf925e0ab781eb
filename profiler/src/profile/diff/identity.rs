//! What stays the same about a function across rebuilds, and about a container across restarts.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use regex::Regex;

use crate::profile::{Cgroup, Container, Profile, Stack, Symbol};

/// Patterns, each with what replaces it.
struct Rules(Vec<(Regex, &'static str)>);

impl Rules {
    fn new(rules: &[(&str, &'static str)]) -> Self {
        Self(rules.iter().map(|&(pattern, with)| (Regex::new(pattern).expect("a valid pattern"), with)).collect())
    }

    fn apply(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text, (pattern, with)| pattern.replace_all(&text, *with).into_owned())
    }
}

static FUNCTION: LazyLock<Rules> = LazyLock::new(|| {
    Rules::new(&[
        // Copies and pieces that a compiler makes, as they are spelled in C and in demangled C++.
        (r"(\.(llvm|isra|constprop|part|lto_priv|__uniq|cold)\.[0-9]+|\.cold)+(_\[k\])?$", "$3"),
        (r"( \[clone [^\]]*\])+$", ""),
        // Rust's symbol hash.
        (r"::h[0-9a-f]{16}$", ""),
        // An offset means nothing in another build, so unnamed code is compared by file.
        (r"^\[(.*)\+0x[0-9a-f]+\]$", "[$1]"),
        // The JVM's numbers for lambdas, and V8's marks for its tiers.
        (r"\$\$Lambda(\$[0-9]+)?[/.](0x)?[0-9a-f]+", "$$$$Lambda"),
        (r"^(JS|LazyCompile|Function):[*~^+]", "$1:"),
    ])
});

/// The random endings of the pods of a Deployment, CronJob, DaemonSet or Job. Kubernetes draws them without vowels.
static POD: LazyLock<Rules> =
    LazyLock::new(|| Rules::new(&[(r"(-[b-df-hj-np-tv-xz24-9]{6,10}|-[0-9]{8})?-[b-df-hj-np-tv-xz24-9]{5}$", "-*")]));

/// UUIDs, container ids, and the numbers of transient systemd units.
static IDS: LazyLock<Rules> = LazyLock::new(|| {
    Rules::new(&[
        (r"[0-9a-f]{8}([-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{12,}", "*"),
        (r"(^|/)(session-c?|run-u|run-p[0-9]+-i)[0-9]+\.", "$1*."),
    ])
});

/// The name of a function, without what changes from one build or run to the next.
pub fn function(name: &str) -> String {
    FUNCTION.apply(name)
}

/// The name of the cgroup at `path`, without what changes when it restarts. Replicas get the same name.
pub fn cgroup(profile: &Profile, path: &str) -> String {
    let container = profile.cgroups.get(path).and_then(|cgroup| cgroup.container.clone());
    let lasting = container.map(|container| Container { pod: container.pod.map(|pod| POD.apply(&pod)), ..container });
    IDS.apply(lasting.and_then(|container| container.full_name()).as_deref().unwrap_or(path))
}

/// Two profiles whose functions and cgroups go by those names, so that their stacks match.
pub fn lasting(mut profiles: [Profile; 2]) -> [Profile; 2] {
    // Two captures of one cgroup each are of the same thing, whatever it was called.
    let is_one = profiles.iter().all(|profile| profile.cgroups.len() == 1);
    let one_name = profiles[1].cgroups.keys().next().filter(|_| is_one).map(|path| cgroup(&profiles[1], path));
    for profile in &mut profiles {
        profile.forget_slices();
        profile.change_frames(|frame| {
            if frame.symbols.is_empty() {
                frame.symbols = frame.names().map(|name| Symbol::named(&name)).collect();
            }
            frame.symbols.iter_mut().for_each(|symbol| symbol.name = function(&symbol.name).into());
        });
        let name = |path: &Arc<str>| (path.clone(), one_name.clone().unwrap_or_else(|| cgroup(profile, path)).into());
        let names: BTreeMap<Arc<str>, Arc<str>> = profile.cgroups.keys().map(name).collect();
        for (path, figures) in std::mem::take(&mut profile.cgroups) {
            profile.cgroups.entry(names[&path].clone()).or_default().merge(&Cgroup { container: None, ..figures });
        }
        for (stack, sums) in std::mem::take(&mut profile.stacks) {
            let cgroup = names.get(&stack.cgroup).unwrap_or(&stack.cgroup).clone();
            profile.sums_mut(Stack { cgroup, ..stack }).add(&sums);
        }
    }
    profiles
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_lose_only_what_a_build_adds() {
        for (name, lasting) in [
            ("parse.isra.0.cold", "parse"),
            ("copy.constprop.3_[k]", "copy_[k]"),
            ("f(int) [clone .part.0] [clone .cold]", "f(int)"),
            ("app::run::h0123456789abcdef.llvm.99", "app::run"),
            ("[libc.so.6+0x1f0]", "[libc.so.6]"),
            ("App$$Lambda$14/0x0000000800c03000.run", "App$$Lambda.run"),
            ("JS:*fib /app.js:1", "JS:fib /app.js:1"),
            ("main.part", "main.part"),
            ("main.work.func1", "main.work.func1"),
        ] {
            assert_eq!(function(name), lasting);
        }
    }

    #[test]
    fn containers_lose_only_what_a_restart_changes() {
        let pod = |pod: &str| {
            let container = Container { pod: Some(pod.into()), name: Some("app".into()), ..Container::default() };
            let cgroups = [("/x".into(), Cgroup { container: Some(container), ..Cgroup::default() })].into();
            cgroup(&Profile { cgroups, ..Profile::default() }, "/x")
        };
        let pods = ["web-7d4b9c8f6-x2x9z", "agent-k8s4p", "db-0", "my-redis"];
        assert_eq!(pods.map(pod), ["web-*/app", "agent-*/app", "db-0/app", "my-redis/app"]);
        let path = format!("/system.slice/docker-{}.scope", "3f".repeat(32));
        assert_eq!(cgroup(&Profile::default(), &path), "/system.slice/docker-*.scope");
    }
}
