//! A service on a real framework for each runtime, in a container, with load from `wrk`. There are also redis and a stream of jobs.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::runtimes::{debians, installed};
use crate::{Container, Guard, Stack, free_port, http_get, wait_for_port, workload_folder};

pub struct Service {
    pub container: Container,
    pub port: u16,
    /// The container has it as `/out`.
    pub folder: TempDir,
    /// The web server in front of it, if it needs one.
    _front: Option<Guard>,
}

impl Service {
    /// The application is at `/srv`, which the host lacks. It shares the host's network, and listens on loopback.
    fn start(command: &str, port: u16, mut mounts: Vec<serde_json::Value>) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let system = ["/usr", "/bin", "/lib", "/lib64", "/etc"].into_iter().filter(|path| Path::new(path).exists());
        mounts.extend(system.map(|path| Container::bind(path, path, "ro")));
        mounts.push(Container::bind(&folder, "/out", "rw"));
        let container =
            Container::start("runc", &Vec::from_iter(command.split_whitespace()), mounts, &["pid", "mount"]);
        Self { container, port, folder, _front: None }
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

    /// Puma serves it with threads, and YJIT is on.
    pub fn rails() -> Self {
        let (port, mounts) = (free_port(), vec![Container::bind(workload_folder("ruby"), "/srv", "ro")]);
        let puma = format!("/usr/bin/puma --environment production --threads 4:4 --bind tcp://127.0.0.1:{port}");
        Self::start(&format!("{} --yjit {puma} /srv/shop/site.ru", debians("ruby").program.display()), port, mounts)
    }

    pub fn express() -> Self {
        Self::express_with("")
    }

    pub fn express_with(flags: &str) -> Self {
        let (port, node) = (free_port(), debians("node").program);
        let mounts = vec![
            Container::bind(workload_folder("node"), "/srv", "ro"),
            Container::bind(installed("PROFILER_NODE_MODULES"), "/node_modules", "ro"),
        ];
        Self::start(&format!("{} {flags} /srv/shop/site.js {port}", node.display()), port, mounts)
    }

    /// php-fpm has the opcode cache on, and nginx is in front of it, outside the container.
    pub fn symfony() -> Self {
        let (inner, port, settings) = (free_port(), free_port(), tempfile::tempdir().expect("a temporary folder"));
        let pool = format!("user = root\nlisten = 127.0.0.1:{inner}\npm = static\npm.max_children = 2");
        fs::write(settings.path().join("fpm"), format!("[global]\nerror_log = /tmp/log\n[shop]\n{pool}"))
            .expect("a file");
        let mounts =
            vec![Container::bind(workload_folder("php"), "/srv", "ro"), Container::bind(&settings, "/opt", "ro")];
        let fpm = "/usr/sbin/php-fpm8.2 --nodaemonize --allow-to-run-as-root --fpm-config /opt/fpm";
        let service = Self::start(fpm, port, mounts);
        wait_for_port(inner);

        let paths =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
        let config = format!(
            "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {} server {{
             listen 127.0.0.1:{port}; location / {{ fastcgi_pass 127.0.0.1:{inner}; include /etc/nginx/fastcgi_params;
             fastcgi_param SCRIPT_FILENAME /srv/shop/site.php; fastcgi_param SCRIPT_NAME /site.php; }} }} }}",
            paths.concat()
        );
        fs::write(service.folder.path().join("nginx.conf"), config).expect("a file");
        let mut nginx = Command::new("nginx");
        nginx.arg("-p").arg(service.folder.path()).args(["-e", "stderr", "-c", "nginx.conf"]);
        Self { _front: Some(Guard::spawn(&mut nginx)), ..service }
    }

    /// Gives the load too.
    pub fn busy_redis() -> (Self, Guard) {
        let port = free_port();
        let command = format!("/usr/bin/redis-server --bind 127.0.0.1 --port {port} --dir /tmp --save 86400 1");
        let service = Self::start(&command, port, Vec::new());
        wait_for_port(port);
        let load =
            ["-p", &port.to_string(), "-c", "4", "-P", "64", "-r", "100000", "-t", "set", "-n", "2000000000", "-q"];
        (service, Guard::spawn(Command::new("redis-benchmark").args(load).stdout(Stdio::null())))
    }

    /// Short-lived processes, without end. It listens on no port.
    pub fn jobs() -> Self {
        Self::start("/bin/sh /srv/jobs.sh", 0, vec![Container::bind(workload_folder("jobs"), "/srv", "ro")])
    }

    /// Keeps it busy from when it listens.
    pub fn load(&self) -> Guard {
        self.load_with("")
    }

    pub fn load_with(&self, query: &str) -> Guard {
        wait_for_port(self.port);
        let page = http_get(self.port, "/cart", "").text();
        assert!(page.contains("item 7"), "{page}");
        let url = format!("http://127.0.0.1:{}/cart{query}", self.port);
        Guard::spawn(Command::new("wrk").args(["-t1", "-c4", "-d1h", &url]).stdout(Stdio::null()))
    }

    /// The process that the container began with.
    pub fn first_pid(&self) -> String {
        let is_first = |pid: &String| {
            fs::read_to_string(format!("/proc/{pid}/status"))
                .is_ok_and(|status| status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1")))
        };
        self.container.pids().into_iter().find(is_first).expect("the container's first process")
    }
}

impl Stack<'_> {
    /// Whether it is of a thread that serves requests. gunicorn's first process hardly runs.
    pub fn is_request_thread(&self) -> bool {
        ["http-nio", "python", "puma srv tp", "php-fpm", "node site"].iter().any(|name| self.comm.starts_with(name))
    }
}
