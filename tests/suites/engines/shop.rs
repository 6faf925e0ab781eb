//! A container that runs a Python program, under each engine.

use std::process::Command;
use std::sync::Once;

use profiler_tests::{Profile, Run};

/// The guest has no Python, so these names can only come from the container's own files.
const FUNCTIONS: [&str; 2] = ["checkout (/shop.py)", "_PyEval_EvalFrameDefault"];
const PROGRAM: &str = "/usr/bin/python3.11 -S /shop.py";
const AS_USER: &str = "systemd-run --quiet --wait --pipe --user --machine user@ -p KillMode=process";

#[track_caller]
pub fn sh(script: &str) -> String {
    Run::ok(Command::new("sh").args(["-ec", script])).stdout
}

/// Makes the image, as an archive and in Docker.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        sh(r#"[ -e /shop.tar ] && exit
            printf 'def checkout():\n    while True:\n        pass\n\n\ncheckout()\n' > container/shop.py
            mkdir -p container/proc container/sys container/dev
            tar -c -C container . > /shop.tar
            # The guest has no network, and its kernel here no modules for one.
            echo '{"bridge": "none", "iptables": false}' > /etc/docker/daemon.json
            systemctl reset-failed
            systemctl restart docker
            docker import /shop.tar shop
            useradd --create-home user
            loginctl enable-linger user"#);
    });
}

/// A running container, which is removed when this is dropped.
pub struct Shop {
    pub name: String,
    /// What the profiler should call its engine.
    runtime: &'static str,
    restart: String,
    remove: String,
}

impl Shop {
    fn start(runtime: &'static str, name: &str, [start, restart, remove]: [&str; 3]) -> Self {
        prepare();
        let [start, restart, remove] =
            [start, restart, remove].map(|it| it.replace("NAME", name).replace("PROGRAM", PROGRAM));
        let shop = Self { name: name.into(), runtime, restart, remove };
        sh(&start);
        shop
    }

    pub fn docker(name: &str) -> Self {
        let start = "docker run --detach --network none --name NAME shop PROGRAM";
        Self::start("docker", name, [start, "docker restart --time 0 NAME", "docker rm --force NAME"])
    }

    pub fn containerd(name: &str) -> Self {
        let start = "docker save shop | ctr image import -; ctr run --detach --null-io docker.io/library/shop:latest NAME PROGRAM";
        let stop = "ctr task delete --force NAME";
        let (restart, remove) =
            (format!("{stop}; ctr task start --detach --null-io NAME"), format!("{stop}; ctr container rm NAME"));
        Self::start("containerd", name, [start, &restart, &remove])
    }

    pub fn podman(name: &str, is_rootless: bool) -> Self {
        let podman = format!("{} podman", if is_rootless { AS_USER } else { "" });
        let start =
            format!("{podman} import /shop.tar shop; {podman} run --detach --network none --name NAME shop PROGRAM");
        Self::start(
            "podman",
            name,
            [&start, &format!("{podman} restart --time 0 NAME"), &format!("{podman} rm --force --time 0 NAME")],
        )
    }

    pub fn lxc(name: &str) -> Self {
        let configure = "mkdir -p /var/lib/lxc/NAME
            printf 'lxc.rootfs.path = %s/container\\nlxc.init.cmd = PROGRAM\\nlxc.net.0.type = empty\\nlxc.apparmor.profile = unconfined\\n' $PWD > /var/lib/lxc/NAME/config";
        let (start, stop) = ("lxc-start NAME", "lxc-stop --kill NAME");
        Self::start("lxc", name, [&format!("{configure}\n{start}"), &format!("{stop}; {start}"), stop])
    }

    pub fn restart(&self) {
        sh(&self.restart);
    }

    /// Whether `profile` is of this container alone, under its name, and has the names of its code.
    pub fn is_named_in(&self, profile: &Profile) -> bool {
        let container = |cgroup| &profile.cgroup(cgroup)["container"];
        let is_own = |cgroup| container(cgroup)["name"] == self.name && container(cgroup)["runtime"] == self.runtime;
        let named =
            profile.count(|stack| FUNCTIONS.iter().all(|function| stack.has(function)) && !stack.has("[truncated]"));
        profile.stacks().all(|stack| is_own(stack.cgroup)) && named >= 50 && named * 10 >= profile.count(|_| true) * 9
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        Run::of(Command::new("sh").args(["-c", &self.remove]));
    }
}
