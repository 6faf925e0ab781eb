//! A receiver on loopback that answers as it is told to.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use profiler_tests::free_port;

pub enum Reply {
    /// The status, any further header lines, and the body.
    With(u16, &'static str, Vec<u8>),
    Accept,
    Hang,
}

pub struct Push {
    /// The request line and the headers, in lower case.
    pub head: String,
    pub body: Vec<u8>,
    pub at: Instant,
    pub accepted: bool,
}

/// Gives the reply to a push with this body.
type Rule = Box<dyn FnMut(&[u8]) -> Reply + Send>;

struct State {
    reply: Rule,
    pushes: Vec<Push>,
}

pub struct Receiver {
    pub port: u16,
    listener: TcpListener,
    state: Arc<Mutex<State>>,
}

impl Receiver {
    /// Gives these replies, and then accepts everything.
    pub fn start(script: impl IntoIterator<Item = Reply>) -> Self {
        let mut script = VecDeque::from_iter(script);
        Self::replying(move |_| script.pop_front().unwrap_or(Reply::Accept))
    }

    pub fn replying(reply: impl FnMut(&[u8]) -> Reply + Send + 'static) -> Self {
        let port = free_port();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
        let state = Arc::new(Mutex::new(State { reply: Box::new(reply), pushes: Vec::new() }));
        let receiver = Self { port, listener, state };
        receiver.appear();
        receiver
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Refuses connections from now on. The port stays ours.
    pub fn vanish(&self) {
        // SAFETY: the descriptor is open, and shutdown takes no pointers.
        unsafe { libc::shutdown(self.listener.as_raw_fd(), libc::SHUT_RD) };
    }

    pub fn appear(&self) {
        // SAFETY: the descriptor is open, and listen takes no pointers.
        assert_eq!(unsafe { libc::listen(self.listener.as_raw_fd(), 16) }, 0);
        let (listener, state) = (self.listener.try_clone().unwrap(), self.state.clone());
        thread::spawn(move || {
            while let Ok((stream, _)) = listener.accept() {
                let state = state.clone();
                thread::spawn(move || converse(stream, &state));
            }
        });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn accepted(&self) -> usize {
        self.state().pushes.iter().filter(|push| push.accepted).count()
    }

    pub fn take(&self) -> Vec<Push> {
        std::mem::take(&mut self.state().pushes)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.vanish();
    }
}

fn converse(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(stream.try_clone()?), String::new());
    while reader.read_line(&mut head)? > 2 {}
    let head = head.to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
    reader.read_exact(&mut body)?;
    let mut state = state.lock().unwrap();
    let reply = (state.reply)(&body);
    state.pushes.push(Push { head, body, at: Instant::now(), accepted: matches!(reply, Reply::Accept) });
    drop(state);
    let (status, headers, body) = match reply {
        Reply::With(status, headers, body) => (status, headers, body),
        Reply::Accept => (200, "", Vec::new()),
        Reply::Hang => return reader.read(&mut [0]).map(drop),
    };
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), &body].concat())
}
