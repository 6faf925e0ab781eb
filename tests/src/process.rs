//! Background processes, loopback ports and waiting.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::{Deref, DerefMut};
use std::process::{Child, ChildStdout, Command};
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for an emulated CPU on a loaded host. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// A child process that is killed and reaped when dropped.
#[derive(Debug)]
pub struct Guard {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
}

impl Guard {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self { child: command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")), stdout: None }
    }

    /// Sends a signal such as `libc::SIGTERM`, unless the child has ended.
    pub fn signal(&mut self, signal: i32) {
        if self.child.try_wait().expect("the child's state").is_none() {
            // SAFETY: kill takes no pointers, and the child is not reaped, so the PID is still its own.
            unsafe { libc::kill(self.child.id() as i32, signal) };
        }
    }

    /// The next line of a piped stdout, without its line end.
    #[track_caller]
    pub fn read_line(&mut self) -> String {
        let stdout = self.stdout.get_or_insert_with(|| BufReader::new(self.child.stdout.take().expect("piped stdout")));
        stdout.lines().next().expect("one more line from the child").expect("a line of text")
    }
}

impl Deref for Guard {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.child
    }
}

impl DerefMut for Guard {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.child
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // Both are harmless once the child has ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A loopback port that was free a moment ago.
pub fn free_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| socket.local_addr()).expect("a loopback port").port()
}

/// Waits until a server accepts connections on this loopback port.
#[track_caller]
pub fn wait_for_port(port: u16) {
    wait_until(&format!("a server listens on port {port}"), || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
}

/// Polls `done` until it holds. `what` names the condition if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
