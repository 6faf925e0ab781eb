//! From a container's id or a pod's UID to names, through the files of Docker, containerd, CRI-O, Podman and kubelet.

use std::collections::HashMap;

use serde::Deserialize;

use super::host::Host;
use super::path::{self, Kind};
use crate::profile::Container;

/// Each holds `NAMESPACE/ID/config.json`. The last three belong to k3s and RKE2, k0s and MicroK8s.
pub const CONTAINERD_TASKS: [&str; 4] = [
    "/run/containerd/io.containerd.runtime.v2.task",
    "/run/k3s/containerd/io.containerd.runtime.v2.task",
    "/run/k0s/containerd/io.containerd.runtime.v2.task",
    "/var/snap/microk8s/common/run/containerd/io.containerd.runtime.v2.task",
];
const STORAGE_DRIVERS: [&str; 4] = ["overlay", "vfs", "btrfs", "zfs"];
/// Kubernetes allows 253 characters.
const LONGEST_NAME: usize = 256;

type Labels = HashMap<String, String>;

/// The parts of an OCI `config.json` that matter here.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub annotations: Labels,
    pub linux: Linux,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Linux {
    pub cgroups_path: String,
}

/// Whatever can be learned about the owner of `cgroup`; at least what the path says.
pub fn describe(host: &Host, cgroup: &str, kind: Kind) -> Container {
    let bare = |runtime: &str, id: Option<&str>| Container {
        runtime: runtime.into(),
        id: id.map(Into::into),
        ..Container::default()
    };
    let mut container = match kind {
        Kind::Unit { name } => return Container { name: Some(name.into()), ..bare("systemd", None) },
        Kind::Named { runtime, id, name } => Container { name: Some(name.into()), ..bare(runtime, id) },
        Kind::EcsTask { id } => bare("ecs", Some(id)),
        Kind::Pod { uid } => bare("kubernetes", Some(&uid)),
        Kind::Container { runtime, id } => {
            let user = path::user(cgroup);
            let found = docker(host, id, user)
                .or_else(|| containerd(host, id))
                .or_else(|| cri_o(host, id).filter(|_| runtime != Some("podman")))
                .or_else(|| podman(host, id, user).filter(|_| runtime != Some("cri-o")));
            let unknown = runtime.unwrap_or(if path::pod(cgroup).is_some() { "kubernetes" } else { "unknown" });
            found.or_else(|| container_log(host, unknown, id)).unwrap_or_else(|| bare(unknown, Some(id)))
        }
    };
    if let Some((_, task)) = path::ecs_task(cgroup) {
        (container.runtime, container.pod) = ("ecs".into(), Some(task.into()));
    }
    if container.pod.is_none() {
        (container.namespace, container.pod) = path::pod(cgroup).and_then(|(_, uid)| pod_log(host, &uid)).unzip();
    }
    container
}

/// A container named by its labels or annotations. `name` is used if they give it no name.
pub fn labelled(runtime: &str, id: &str, name: Option<&str>, labels: &Labels) -> Container {
    // A pod can add annotations of its own, so only the keys that this runtime sets are believed.
    let keys = match runtime {
        "containerd" => ["cri.container-name", "cri.sandbox-name", "cri.sandbox-namespace"],
        _ => ["container.name", "pod.name", "pod.namespace"],
    };
    let label = |key: &str| labels.get(key).map(String::as_str);
    let [own, pod, namespace] = keys.map(|key| label(&format!("io.kubernetes.{key}")));
    // containerd gives a pod's pause container no name. Call it `POD`, as the other runtimes do.
    let sandbox = (label("io.kubernetes.cri.container-type") == Some("sandbox")).then_some("POD");
    let [name, pod, namespace] = [own.or(sandbox).or(label("nerdctl/name")).or(name), pod, namespace]
        .map(|text| Some(text.filter(|text| !text.is_empty())?.chars().take(LONGEST_NAME).collect()));
    Container { runtime: runtime.into(), id: Some(id.into()), name, pod, namespace, alias: None }
}

/// Names a container as its task definition does. Docker's name for it differs in each task.
fn name_by_ecs(container: &mut Container, labels: &Labels) {
    let label = |key| Some(labels.get(&format!("com.amazonaws.ecs.{key}"))?.chars().take(LONGEST_NAME).collect());
    let Some(name) = label("container-name") else { return };
    container.runtime = "ecs".into();
    container.alias = container.name.replace(name);
    container.namespace = label("task-definition-family");
    container.pod = label("task-arn").and_then(|arn: String| Some(arn.rsplit_once('/')?.1.into()));
}

fn home(host: &Host, user: Option<u32>) -> Option<String> {
    let user = user?.to_string();
    host.text("/etc/passwd")?.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, id, _, _, home, _] if id == user => Some(home.to_owned()),
        _ => None,
    })
}

fn docker(host: &Host, id: &str, user: Option<u32>) -> Option<Container> {
    #[derive(Deserialize)]
    struct Daemon {
        #[serde(rename = "data-root")]
        data_root: String,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        name: String,
        config: Option<Config>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Config {
        labels: Option<Labels>,
    }
    let roots = [
        host.json("/etc/docker/daemon.json").map(|daemon: Daemon| daemon.data_root),
        Some("/var/lib/docker".into()),
        Some("/var/snap/docker/common/var-lib-docker".into()),
        home(host, user).map(|home| format!("{home}/.local/share/docker")),
    ];
    let saved: Saved =
        roots.iter().flatten().find_map(|root| host.json(&format!("{root}/containers/{id}/config.v2.json")))?;
    let labels = saved.config.and_then(|config| config.labels).unwrap_or_default();
    // An image brings labels of its own, so they count only where the name shows that kubelet or ECS made the container.
    let (name, none) = (saved.name.trim_start_matches('/'), Labels::new());
    let mut container = labelled("docker", id, Some(name), if name.starts_with("k8s_") { &labels } else { &none });
    if name.starts_with("ecs-") {
        name_by_ecs(&mut container, &labels);
    }
    Some(container)
}

fn containerd(host: &Host, id: &str) -> Option<Container> {
    CONTAINERD_TASKS.iter().find_map(|tasks| {
        host.list(tasks).find_map(|namespace| {
            let spec: Spec = host.json(&format!("{tasks}/{namespace}/{id}/config.json"))?;
            Some(labelled(if namespace == "moby" { "docker" } else { "containerd" }, id, None, &spec.annotations))
        })
    })
}

/// The directories in which the storage library of CRI-O and Podman keeps containers.
fn storage(host: &Host, user: Option<u32>) -> Vec<String> {
    let settings = host.text("/etc/containers/storage.conf").unwrap_or_default();
    let configured = settings.lines().filter_map(|line| {
        let (key, value) = line.split_once('=')?;
        matches!(key.trim(), "runroot" | "graphroot").then(|| value.split(['"', '\'']).nth(1))?
    });
    let system = configured.chain(["/run/containers/storage", "/var/lib/containers/storage"]).map(String::from);
    let rootless = [
        home(host, user).map(|home| format!("{home}/.local/share/containers/storage")),
        user.map(|user| format!("/run/user/{user}/containers")),
    ];
    let roots = system.chain(rootless.into_iter().flatten());
    roots.flat_map(|root| STORAGE_DRIVERS.map(|driver| format!("{root}/{driver}-containers"))).collect()
}

fn cri_o(host: &Host, id: &str) -> Option<Container> {
    let spec: Spec = storage(host, None).iter().find_map(|at| host.json(&format!("{at}/{id}/userdata/config.json")))?;
    Some(labelled("cri-o", id, None, &spec.annotations)).filter(|container| container.pod.is_some())
}

fn podman(host: &Host, id: &str, user: Option<u32>) -> Option<Container> {
    #[derive(Deserialize)]
    struct Stored {
        id: String,
        #[serde(default)]
        names: Vec<String>,
    }
    // Containers run with `--rm` are in the second list.
    let lists = storage(host, user)
        .into_iter()
        .flat_map(|at| ["", "volatile-"].map(|kind| format!("{at}/{kind}containers.json")));
    let stored = lists.filter_map(|list| host.json::<Vec<Stored>>(&list)).flatten().find(|stored| stored.id == id)?;
    Some(labelled("podman", id, stored.names.first().map(String::as_str), &Labels::new()))
}

/// kubelet links each container's log as `POD_NAMESPACE_CONTAINER-ID.log`, whatever the runtime.
fn container_log(host: &Host, runtime: &str, id: &str) -> Option<Container> {
    let ending = format!("-{id}.log");
    host.list("/var/log/containers").find_map(|link| {
        let [pod, namespace, name] = link.strip_suffix(&ending)?.split('_').collect::<Vec<_>>()[..] else {
            return None;
        };
        let [id, name, pod, namespace] = [id, name, pod, namespace].map(|text| Some(text.to_owned()));
        Some(Container { runtime: runtime.into(), id, name, pod, namespace, alias: None })
    })
}

/// The namespace and name of a pod, whose logs kubelet keeps in `NAMESPACE_POD_UID`.
fn pod_log(host: &Host, uid: &str) -> Option<(String, String)> {
    host.list("/var/log/pods").find_map(|directory| {
        let (namespace, pod) = directory.strip_suffix(uid)?.strip_suffix('_')?.split_once('_')?;
        Some((namespace.to_owned(), pod.to_owned()))
    })
}
