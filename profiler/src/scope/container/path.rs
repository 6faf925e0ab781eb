//! What a cgroup's path alone says about its owner, under the cgroupfs and the systemd driver.

#[derive(Clone, Debug, PartialEq)]
pub enum Kind<'a> {
    /// `runtime` is `None` if the path does not say which it is, as is common with the cgroupfs driver.
    Container {
        runtime: Option<&'static str>,
        id: &'a str,
    },
    /// A container or task whose name is in the path.
    Named {
        runtime: &'static str,
        id: Option<&'a str>,
        name: &'a str,
    },
    EcsTask {
        id: &'a str,
    },
    Pod {
        uid: String,
    },
    Unit {
        name: &'a str,
    },
}

/// What comes before the id, and the runtime that puts it there.
const PREFIXES: [(&str, &str); 6] = [
    ("docker-", "docker"),
    ("cri-containerd-", "containerd"),
    ("nerdctl-", "containerd"),
    ("crio-", "cri-o"),
    ("libpod-", "podman"),
    ("libpod-payload-", "podman"),
];

/// Each component of `path`, paired with the path up to it: `/a/b` gives `("/a", "a")` and `("/a/b", "b")`.
pub fn components(path: &str) -> impl DoubleEndedIterator<Item = (&str, &str)> {
    let ending = move |name: &str| &path[..name.as_ptr().addr() - path.as_ptr().addr() + name.len()];
    path.split('/').filter(|name| !name.is_empty()).map(move |name| (ending(name), name))
}

/// The owner of `path`, and its topmost cgroup.
///
/// The outermost container counts, because a container chooses the names below its own and could pose as another.
pub fn owner(path: &str) -> Option<(&str, Kind<'_>)> {
    let container =
        components(path).find_map(|(top, name)| Some((top, container(top, name).or_else(|| named(top, name))?)));
    let unit = || components(path).rev().find(|(_, name)| name.ends_with(".service") || name.ends_with(".scope"));
    container
        .or_else(|| pod(path).map(|(top, uid)| (top, Kind::Pod { uid })))
        .or_else(|| ecs_task(path).map(|(top, id)| (top, Kind::EcsTask { id })))
        // systemd puts an underscore before a name that could be taken for one of the kernel's files.
        .or_else(|| unit().map(|(top, name)| (top, Kind::Unit { name: name.strip_prefix('_').unwrap_or(name) })))
}

pub fn is_id(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn container<'a>(top: &str, name: &'a str) -> Option<Kind<'a>> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (before, id) = name.split_at_checked(name.len().checked_sub(64)?).filter(|(_, id)| is_id(id))?;
    let runtime = match before {
        "" => top.ends_with(&format!("/docker/{id}")).then_some("docker"),
        // The prefix may also have the form `slice:prefix:`. A runtime that uses the cgroupfs driver, but is given a
        // `cgroupsPath` meant for systemd, uses that text as the directory's name.
        _ => {
            let prefix = before.split_once(':').map_or(before, |(_, prefix)| prefix).replace(':', "-");
            Some(PREFIXES.iter().find(|(known, _)| *known == prefix)?.1)
        }
    };
    Some(Kind::Container { runtime, id })
}

/// Whether `text` is 32 hex digits, with or without the dashes of a UUID.
fn is_uuid(text: &str) -> bool {
    [32, 36].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

fn named<'a>(top: &str, name: &'a str) -> Option<Kind<'a>> {
    let parent = &top[..top.len() - name.len()];
    let lxc = |name| Kind::Named { runtime: "lxc", id: None, name };
    match components(top).next()?.1 {
        // Incus and LXD use LXC. The other two forms are those of LXC 3, and of LXC 2 and Proxmox.
        _ if let Some(own) = name.strip_prefix("lxc.payload.").filter(|own| !own.is_empty()) => Some(lxc(own)),
        "lxc.payload" | "lxc" if components(parent).count() == 1 => Some(lxc(name)),
        // The allocation's id, a dot, and the task's name.
        "nomad.slice" | "nomad" => {
            let (id, task) = name.strip_suffix(".scope").unwrap_or(name).split_at_checked(36)?;
            let name = task.strip_prefix(['.', '-']).filter(|task| is_uuid(id) && !task.is_empty())?;
            Some(Kind::Named { runtime: "nomad", id: Some(id), name })
        }
        // On Fargate a container's id is its task's, a dash and a number.
        "ecs" => {
            let (task, number) = name.split_once('-')?;
            let is_container = is_uuid(task) && number.parse::<u64>().is_ok();
            is_container.then_some(Kind::Named { runtime: "ecs", id: Some(name), name })
        }
        _ => None,
    }
}

/// The cgroup and id of the task of Amazon ECS in which `path` lies.
pub fn ecs_task(path: &str) -> Option<(&str, &str)> {
    let root = components(path).next()?.1;
    components(path).find_map(|(top, name)| {
        let id = match root {
            "ecs" => name,
            "ecstasks.slice" => name.strip_prefix("ecstasks-")?.strip_suffix(".slice")?,
            _ => return None,
        };
        is_uuid(id).then_some((top, id))
    })
}

/// The cgroup and UID of the pod in which `path` lies.
pub fn pod(path: &str) -> Option<(&str, String)> {
    components(path).find_map(|(top, name)| {
        let uid = match name.split_once(".slice") {
            Some((slice, _)) => slice.rsplit_once("-pod")?.1,
            None => name.strip_prefix("pod")?,
        };
        // A static pod's UID is a hash without dashes.
        let valid = uid.len() >= 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || matches!(byte, b'-' | b'_'));
        (valid && top.contains("kubepods")).then(|| (top, uid.replace('_', "-")))
    })
}

/// The UID of the user whose systemd slice holds `path`. A user's rootless runtimes are trusted to name only the
/// cgroups in that user's own slice.
pub fn user(path: &str) -> Option<u32> {
    path.strip_prefix("/user.slice/user-")?.split_once(".slice/")?.0.parse().ok()
}

/// The path for which an OCI `cgroupsPath` stands. For systemd it has the form `slice:prefix:name`.
pub fn from_oci(setting: &str) -> String {
    let [slice, prefix, name] = setting.split(':').collect::<Vec<_>>()[..] else { return setting.to_owned() };
    let stem = slice.strip_suffix(".slice").unwrap_or("system");
    // `a-b.slice` lies in `a.slice`, and `-.slice` is the root.
    let ends = stem.match_indices('-').map(|(at, _)| at).chain([stem.len()]).filter(|_| stem != "-");
    ends.map(|end| format!("/{}.slice", &stem[..end])).chain([format!("/{prefix}-{name}.scope")]).collect()
}
