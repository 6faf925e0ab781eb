//! A Django site under gunicorn and a Spring Boot service, each in a container, with load from `wrk`.

use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::runtimes::{debians, installed};
use crate::{Container, Guard, Stack, free_port, http_get, wait_for_port, workload_folder};

pub struct Service {
    pub container: Container,
    pub port: u16,
    /// The container has it as `/out`.
    pub folder: TempDir,
}

impl Service {
    /// The application is at `/srv`, which the host lacks. It shares the host's network, and listens on loopback.
    fn start(command: &str, port: u16, mut mounts: Vec<serde_json::Value>) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        mounts.extend(["/usr", "/bin", "/lib", "/lib64", "/etc"].map(|path| Container::bind(path, path, "ro")));
        mounts.push(Container::bind(&folder, "/out", "rw"));
        let container = Container::start("runc", &Vec::from_iter(command.split(' ')), mounts, &["pid", "mount"]);
        Self { container, port, folder }
    }

    /// Its workers are forked, and load the site themselves.
    pub fn django() -> Self {
        let port = free_port();
        let mounts = vec![
            Container::bind(installed("PROFILER_DJANGO"), "/opt/venv", "ro"),
            Container::bind(workload_folder("python"), "/srv", "ro"),
        ];
        let gunicorn = "/opt/venv/bin/python -B -m gunicorn --log-level error --workers 2 --chdir /srv";
        Self::start(&format!("{gunicorn} --bind 127.0.0.1:{port} shop.site"), port, mounts)
    }

    pub fn spring() -> Self {
        let (port, java) = (free_port(), debians("java").program);
        let command =
            format!("{} -jar /srv/service.jar --server.address=127.0.0.1 --server.port={port}", java.display());
        Self::start(&command, port, vec![Container::bind(installed("PROFILER_SPRING"), "/srv", "ro")])
    }

    /// Keeps it busy from when it listens.
    pub fn load(&self) -> Guard {
        wait_for_port(self.port);
        assert!(http_get(self.port, "/cart", "").text().contains("item 7"));
        let url = format!("http://127.0.0.1:{}/cart", self.port);
        Guard::spawn(Command::new("wrk").args(["-t1", "-c4", "-d1h", &url]).stdout(Stdio::null()))
    }

    /// The process that the container began with.
    pub fn first_pid(&self) -> String {
        let is_first = |pid: &String| {
            std::fs::read_to_string(format!("/proc/{pid}/status"))
                .is_ok_and(|status| status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1")))
        };
        self.container.pids().into_iter().find(is_first).expect("the container's first process")
    }
}

impl Stack<'_> {
    /// Whether it is of a thread that serves requests. gunicorn's first process hardly runs.
    pub fn is_request_thread(&self) -> bool {
        self.comm.starts_with("http-nio") || self.comm.starts_with("python")
    }
}
