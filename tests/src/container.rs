//! A real container, started by an OCI runtime.

use std::fs;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Cgroup, Guard, Run, wait_until};

/// Dropping it has the runtime kill and delete it.
pub struct Container {
    runtime: String,
    pub name: String,
    pub cgroup: String,
    running: Guard,
    _bundle: TempDir,
}

impl Container {
    /// Runs `args` in an empty root with these mounts, and returns once its program is running.
    pub fn start(runtime: &str, args: &[&str], mounts: Vec<Value>, namespaces: &[&str]) -> Self {
        let bundle = tempfile::tempdir().expect("a temporary folder");
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let own = format!("profiler-test-{}-{}", process::id(), STARTED.fetch_add(1, Ordering::Relaxed));
        let (name, cgroup) = (format!("{own}-box"), format!("/{own}"));
        fs::create_dir_all(bundle.path().join("root/dev")).expect("a folder in the bundle");
        let system = [("/proc", "proc"), ("/dev", "tmpfs"), ("/tmp", "tmpfs")];
        let system = system.map(|(path, kind)| json!({"destination": path, "type": kind, "source": kind}));
        let config = json!({
            "ociVersion": "1.0.0",
            "root": {"path": "root"},
            "process": {"args": args, "cwd": "/", "user": {"uid": 0, "gid": 0}, "env": ["PATH=/bin", "HOME=/tmp"]},
            "mounts": Vec::from_iter(system.into_iter().chain(mounts)),
            "linux": {"cgroupsPath": cgroup, "namespaces": Vec::from_iter(namespaces.iter().map(|kind| json!({"type": kind})))},
        });
        fs::write(bundle.path().join("config.json"), config.to_string()).expect("config.json");
        let mut command = Command::new(runtime);
        command.args(["run", "--bundle"]).arg(bundle.path()).arg(&name).stdin(Stdio::null()).stdout(Stdio::null());
        let mut container =
            Self { runtime: runtime.into(), name, cgroup, running: Guard::spawn(&mut command), _bundle: bundle };
        wait_until("the container's program runs", || {
            assert_eq!(container.running.try_wait().expect("the runtime's state"), None, "{runtime} has ended");
            let runs = |pid: &String| {
                fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|words| words.starts_with(args[0].as_bytes()))
                    // A server may change what its command line shows.
                    || fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program == Path::new(args[0]))
            };
            container.pids().iter().any(runs) && container.ask("state").stdout.contains("running")
        });
        container
    }

    /// A mount of the host's `from` at `to`.
    pub fn bind(from: impl AsRef<Path>, to: &str, access: &str) -> Value {
        let source = from.as_ref().canonicalize().expect("a path to bind");
        json!({"destination": to, "type": "bind", "source": source, "options": ["rbind", access]})
    }

    /// As the host numbers them.
    pub fn pids(&self) -> Vec<String> {
        let list = fs::read_to_string(Cgroup::mount().join(&self.cgroup[1..]).join("cgroup.procs")).unwrap_or_default();
        list.lines().map(String::from).collect()
    }

    fn ask(&self, command: &str) -> Run {
        Run::of(Command::new(&self.runtime).args(command.split(' ')).arg(&self.name))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.ask("delete --force");
    }
}
