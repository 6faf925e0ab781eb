//! Each runtime's paths and files, laid out in a temporary root.

use proptest::prelude::*;
use serde_json::json;
use tempfile::TempDir;

use super::*;

const UID: &str = "0b1c2d3e-1111-2222-3333-444455556666";
const TASKS: &str = "/run/containerd/io.containerd.runtime.v2.task";

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, path: &str, content: impl ToString) -> &Self {
        let path = self.0.path().join(&path[1..]);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content.to_string()).unwrap();
        self
    }

    fn docker(&self, id: &str, name: &str) -> &Self {
        let saved = json!({"Name": format!("/{name}"), "Config": {"Labels": null}});
        self.write(&format!("/var/lib/docker/containers/{id}/config.v2.json"), saved)
    }

    fn cri(&self, id: &str, namespace: &str, pod: &str, name: &str) -> &Self {
        let annotations = json!({
            "io.kubernetes.cri.container-name": name,
            "io.kubernetes.cri.sandbox-name": pod,
            "io.kubernetes.cri.sandbox-namespace": namespace,
        });
        self.write(&format!("{TASKS}/k8s.io/{id}/config.json"), json!({"annotations": annotations}))
    }

    fn names(&self) -> Names {
        Names::on(Host::at([self.0.path()]))
    }

    /// As `runtime namespace/pod/name`.
    fn describe(&self, cgroup: &str) -> String {
        self.names().of(cgroup).map_or("none".into(), |found| {
            let names: Vec<String> = [found.namespace, found.pod, found.name].into_iter().flatten().collect();
            format!("{} {}", found.runtime, names.join("/"))
        })
    }
}

fn id(digit: char) -> String {
    digit.to_string().repeat(64)
}

#[test]
fn docker_under_both_drivers() {
    let (node, a, b) = (Node::new(), id('a'), id('b'));
    node.docker(&a, "web").write("/etc/docker/daemon.json", json!({"data-root": "/data"}));
    node.write(&format!("/data/containers/{b}/config.v2.json"), json!({"Name": "/db"}));
    for cgroup in [format!("/docker/{a}"), format!("/system.slice/docker-{a}.scope"), format!("/own/parent/{a}/child")]
    {
        assert_eq!(node.describe(&cgroup), "docker web");
    }
    assert_eq!(node.describe(&format!("/docker/{b}")), "docker db");
    assert_eq!(node.describe(&format!("/docker/{a}/docker/{b}")), "docker web", "a container posed as another");
    assert_eq!(node.names().of(&format!("/docker/{}", id('c'))).unwrap().id, Some(id('c')));
}

#[test]
fn lxc_nomad_and_ecs() {
    let (node, a, b, task) = (Node::new(), id('a'), id('b'), "0123456789abcdef".repeat(2));
    let labels = json!({
        "com.amazonaws.ecs.container-name": "app",
        "com.amazonaws.ecs.task-definition-family": "shop",
        "com.amazonaws.ecs.task-arn": format!("arn:aws:ecs:eu-west-1:1:task/prod/{task}"),
    });
    for (id, name) in [(&a, "/ecs-shop-3-app-f00d"), (&b, "/impostor")] {
        let saved = json!({"Name": name, "Config": {"Labels": labels}});
        node.write(&format!("/var/lib/docker/containers/{id}/config.v2.json"), saved);
    }
    let (slice, app) = (format!("/ecstasks.slice/ecstasks-{task}.slice"), format!("ecs shop/{task}/app"));
    for (cgroup, expected) in [
        ("/lxc.payload.web/system.slice/nginx.service".into(), "lxc web"),
        (format!("/lxc.payload.shop_web/docker/{a}"), "lxc shop_web"),
        ("/lxc.payload/web".into(), "lxc web"),
        ("/lxc/101/ns/init.scope".into(), "lxc 101"),
        ("/lxc.monitor.web".into(), "none"),
        ("/lxc".into(), "none"),
        (format!("/nomad.slice/share.slice/{UID}.api.v2.scope"), "nomad api.v2"),
        (format!("/nomad.slice/{UID}-api.scope/child"), "nomad api"),
        (format!("/nomad/{UID}.api"), "nomad api"),
        ("/nomad.slice/share.slice".into(), "none"),
        (format!("{slice}/docker-{a}.scope"), &app),
        (format!("/ecs/prod/{task}/{a}"), &app),
        (format!("/docker/{a}"), &app),
        (format!("/docker/{b}"), "docker impostor"),
        (format!("/docker/{b}/lxc.payload.web"), "docker impostor"),
        (format!("/ecs/{task}/{task}-17"), &format!("ecs {task}/{task}-17")),
        (format!("/ecs/{task}/{}", id('c')), &format!("ecs {task}")),
        (slice.clone(), &format!("ecs {task}")),
    ] {
        assert_eq!(node.describe(&cgroup), expected, "{cgroup}");
    }
    let cgroups = [slice.clone(), format!("{slice}/docker-{a}.scope")];
    for (typed, index) in [(&*task, 0), ("app", 1), ("ecs-shop-3-app-f00d", 1)] {
        assert_eq!(search::find(&mut node.names(), typed, &cgroups).unwrap(), cgroups[index]);
    }
}

#[test]
fn kubernetes_on_each_runtime() {
    let (node, a, b, c) = (Node::new(), id('a'), id('b'), id('c'));
    let labels = json!({
        "io.kubernetes.container.name": "app", "io.kubernetes.pod.name": "cart-0", "io.kubernetes.pod.namespace": "shop",
    });
    node.cri(&a, "shop", "cart-0", "app")
        .write(
            &format!("/run/containers/storage/overlay-containers/{b}/userdata/config.json"),
            json!({"annotations": labels}),
        )
        .write(&format!("/var/log/containers/cart-0_shop_side-car-{c}.log"), "")
        .write(&format!("/var/log/pods/shop_cart-0_{UID}/app/0.log"), "");
    let slice = format!("kubepods-burstable-pod{}.slice", UID.replace('-', "_"));
    let (systemd, cgroupfs) =
        (format!("/kubepods.slice/kubepods-burstable.slice/{slice}"), format!("/kubepods/pod{UID}"));
    for (cgroup, expected) in [
        (format!("{systemd}/cri-containerd-{a}.scope"), "containerd shop/cart-0/app"),
        (format!("{cgroupfs}/{a}"), "containerd shop/cart-0/app"),
        (format!("/system.slice/containerd.service/{slice}:cri-containerd:{a}"), "containerd shop/cart-0/app"),
        (format!("{systemd}/crio-{b}.scope/container"), "cri-o shop/cart-0/app"),
        (format!("{cgroupfs}/crio-{b}"), "cri-o shop/cart-0/app"),
        (format!("{cgroupfs}/{c}"), "kubernetes shop/cart-0/side-car"),
        (format!("{systemd}/crio-conmon-{b}.scope"), "kubernetes shop/cart-0"),
        (systemd.clone(), "kubernetes shop/cart-0"),
        ("/kubepods/burstable".into(), "none"),
    ] {
        assert_eq!(node.describe(&cgroup), expected, "{cgroup}");
    }
}

#[test]
fn podman_with_and_without_root() {
    let (node, a, b) = (Node::new(), id('a'), id('b'));
    node.write(
        "/etc/containers/storage.conf",
        "[storage]\r\n# graphroot = \"/no\"\r\n graphroot = \"/store\" # moved\r\n",
    )
    .write("/store/overlay-containers/containers.json", json!([{"id": a, "names": ["web"]}]))
    .write("/etc/passwd", "dev:x:1000:1000::/home/dev:/bin/sh\n")
    .write(
        "/home/dev/.local/share/containers/storage/vfs-containers/volatile-containers.json",
        json!([{"id": b, "names": ["job"]}]),
    );
    assert_eq!(node.describe(&format!("/machine.slice/libpod-{a}.scope/container")), "podman web");
    assert_eq!(node.describe(&format!("/libpod_parent/libpod-{a}")), "podman web");
    assert_eq!(node.describe(&format!("/system.slice/web.service/libpod-payload-{a}")), "podman web");
    let session = "/user.slice/user-1000.slice/user@1000.service/user.slice";
    assert_eq!(node.describe(&format!("{session}/libpod-{b}.scope")), "podman job");
    assert_eq!(node.describe(&format!("/machine.slice/libpod-{b}.scope")), "podman ", "a user named root's container");
}

#[test]
fn bare_runtimes_and_units() {
    let node = Node::new();
    let v1 = json!({"perf_event": "/sys/fs/cgroup/perf_event/old", "": "/sys/fs/cgroup/unified/old"});
    node.write("/run/crun/one/status", json!({"cgroup-path": "/any/where"}))
        .write("/run/runc/two/state.json", json!({"cgroup_paths": {"": "/sys/fs/cgroup/system.slice/runc-two.scope"}}))
        .write("/run/runc/three/state.json", json!({"cgroup_paths": v1}))
        .write(&format!("{TASKS}/default/four/config.json"), json!({"linux": {"cgroupsPath": "/default/four"}}))
        .write(&format!("{TASKS}/default/five/config.json"), json!({"linux": {"cgroupsPath": "a-b.slice:ctr:five"}}))
        .write("/run/crun/damaged/status", "{");
    for (cgroup, expected) in [
        ("/any/where/below", "crun one"),
        ("/any/whereas", "none"),
        ("/system.slice/runc-two.scope", "runc two"),
        ("/old", "runc three"),
        ("/default/four", "containerd four"),
        ("/a.slice/a-b.slice/ctr-five.scope", "containerd five"),
        ("/system.slice/nginx.service/workers", "systemd nginx.service"),
        ("/user.slice/user-1.slice/user@1.service/app.slice/_cpu.service", "systemd cpu.service"),
        ("/system.slice", "none"),
        ("/", "none"),
    ] {
        assert_eq!(node.describe(cgroup), expected, "{cgroup}");
    }
}

#[test]
fn a_late_name_is_found_and_outlives_its_state() {
    let node = Node::new();
    let (mut names, cgroup) = (node.names(), format!("/docker/{}", id('a')));
    assert_eq!(names.of(&cgroup).unwrap().name, None);
    node.docker(&id('a'), "web");
    std::thread::sleep(FIRST_WAIT);
    assert_eq!(names.of(&cgroup).unwrap().name.as_deref(), Some("web"));
    std::fs::remove_dir_all(node.0.path().join("var")).unwrap();
    std::thread::sleep(FIRST_WAIT * 2);
    assert_eq!(names.of(&cgroup).unwrap().name.as_deref(), Some("web"));
}

#[test]
fn a_removed_cgroup_is_forgotten_after_its_grace() {
    let mut names = Node::new().names();
    let before = Instant::now();
    ["/removed", "/idle"].into_iter().for_each(|cgroup| drop(names.of(cgroup)));
    names.sweep(before + GRACE, |_| false);
    assert_eq!(names.known.len(), 2);
    names.sweep(Instant::now() + GRACE * 2, |cgroup| cgroup == "/idle");
    assert_eq!(Vec::from_iter(names.known.keys()), ["/idle"]);
}

#[test]
fn memory_is_bounded() {
    let mut names = Node::new().names();
    (0..MOST_REMEMBERED * 2).for_each(|number| drop(names.of(&format!("/{number}"))));
    assert!(names.known.len() <= MOST_REMEMBERED);
}

#[test]
fn finds_what_users_type() {
    let (node, a, b, c, d) = (Node::new(), id('a'), id('b'), id('c'), format!("ab{}", &id('d')[2..]));
    node.docker(&a, "Web").docker(&d, "bb").cri(&b, "shop", "cart-0", "app").cri(&c, "test", "cart-1", "app");
    node.write(&format!("/var/log/pods/shop_cart-0_{UID}/app/0.log"), "");
    let pod = format!("/kubepods/pod{UID}");
    let cgroups = [
        format!("/docker/{a}"),
        format!("/docker/{d}"),
        format!("{pod}/{b}"),
        pod,
        "/system.slice/nginx.service".into(),
        format!("/kubepods/pod{}/{c}", "0".repeat(32)),
        format!("/docker/{a}/child"),
    ];
    let find = |typed: &str| search::find(&mut node.names(), typed, &cgroups).map_err(|error| error.to_string());
    let by_id = format!("containerd://{b}");
    let typed: [&[&str]; 5] = [
        &["Web", " web ", "/Web", "aa", "AAAA", &a],
        &["bb", "abd"],
        &["shop/cart-0/app", "cart-0/app", "bbb", &by_id],
        &["cart-0", "shop/cart-0/"],
        &["nginx", "nginx.service"],
    ];
    for (cgroup, typed) in cgroups.iter().zip(typed) {
        typed.iter().for_each(|typed| assert_eq!(find(typed).as_ref(), Ok(cgroup), "{typed}"));
    }
    let ambiguous = find("app").unwrap_err();
    assert!(ambiguous.contains("shop/cart-0/app") && ambiguous.contains("test/cart-1/app"), "{ambiguous}");
    assert!(find("a").unwrap_err().contains("fits 2"));
    assert!(find("ngnix").unwrap_err().contains("did you mean `nginx`"));
    assert!(find(" ").unwrap_err().contains("needs a name"));
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn an_owner_is_an_ancestor(cgroup in "(/|é|:|-|pod|kubepods|\\.slice|\\.scope|docker-|[a-f]{32}|user-1){0,14}") {
        prop_assert!(path::owner(&cgroup).is_none_or(|(top, _)| std::path::Path::new(&cgroup).starts_with(top)));
        prop_assert!(path::from_oci(&cgroup) == cgroup || cgroup.matches(':').count() == 2);
    }
}
