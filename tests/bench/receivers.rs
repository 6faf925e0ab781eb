//! Backends on loopback that accept every push, and keep its bytes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use flate2::read::GzDecoder;

type Pushes = Mutex<Vec<Vec<u8>>>;

pub struct Receiver {
    pub port: u16,
    pushes: Arc<Pushes>,
}

impl Receiver {
    pub fn http() -> Self {
        Self::start(serve_http)
    }

    /// The OpenTelemetry profiler speaks nothing else.
    pub fn grpc() -> Self {
        Self::start(serve_grpc)
    }

    fn start(serve: fn(TcpStream, &Pushes) -> io::Result<()>) -> Self {
        let (listener, pushes) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Pushes>::default());
        let receiver = Self { port: listener.local_addr().unwrap().port(), pushes: pushes.clone() };
        std::thread::spawn(move || {
            for (stream, pushes) in listener.incoming().flatten().zip(std::iter::repeat(pushes)) {
                std::thread::spawn(move || serve(stream, &pushes));
            }
        });
        receiver
    }

    /// What has come since the last call, unpacked.
    pub fn take(&self) -> Vec<u8> {
        let mut all = Vec::new();
        for push in std::mem::take(&mut *self.pushes.lock().unwrap()) {
            if GzDecoder::new(&push[..]).read_to_end(&mut all).is_err() {
                all.extend(push);
            }
        }
        all
    }
}

fn serve_http(mut stream: TcpStream, pushes: &Pushes) -> io::Result<()> {
    let mut requests = BufReader::new(stream.try_clone()?);
    loop {
        let head = requests.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let length = head.filter_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok()).last();
        let mut body = vec![0; length.ok_or(io::ErrorKind::UnexpectedEof)?];
        requests.read_exact(&mut body)?;
        pushes.lock().unwrap().push(body);
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")?;
    }
}

/// As much of HTTP/2 as one client needs that makes one call at a time. Each call gets an empty message.
fn serve_grpc(mut stream: TcpStream, pushes: &Pushes) -> io::Result<()> {
    const PREFACE_BYTES: usize = 24;
    const MESSAGE_PREFIX: [u8; 5] = [0; 5];
    const DATA: u8 = 0;
    const HEADERS: u8 = 1;
    const SETTINGS: u8 = 4;
    const PING: u8 = 6;
    const WINDOW_UPDATE: u8 = 8;
    const END_STREAM: u8 = 1;
    const ACK: u8 = 1;
    const END_HEADERS: u8 = 4;
    let (mut frames, mut message) = (stream.try_clone()?, Vec::new());
    let mut send = |kind: u8, flags: u8, id: [u8; 4], payload: &[u8]| {
        stream.write_all(&[&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &id, payload].concat())
    };
    frames.read_exact(&mut [0; PREFACE_BYTES])?;
    // Neither a stream nor the connection then has to wait for more room before 1 GiB.
    send(SETTINGS, 0, [0; 4], &[0, 4, 64, 0, 0, 0])?;
    send(WINDOW_UPDATE, 0, [0; 4], &[64, 0, 0, 0])?;
    loop {
        let mut head = [0; 9];
        frames.read_exact(&mut head)?;
        let [high, middle, low, kind, flags, id @ ..] = head;
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        frames.read_exact(&mut payload)?;
        match kind {
            SETTINGS if flags & ACK == 0 => send(SETTINGS, ACK, id, &[])?,
            PING if flags & ACK == 0 => send(PING, ACK, id, &payload)?,
            DATA => message.extend(payload),
            _ => {}
        }
        if kind == DATA && flags & END_STREAM != 0 {
            pushes.lock().unwrap().push(std::mem::take(&mut message).split_off(MESSAGE_PREFIX.len()));
            // `:status 200` and the name `content-type` are in HPACK's static table.
            send(HEADERS, END_HEADERS, id, b"\x88\x0f\x10\x10application/grpc")?;
            send(DATA, 0, id, &MESSAGE_PREFIX)?;
            send(HEADERS, END_HEADERS | END_STREAM, id, b"\x00\x0bgrpc-status\x010")?;
        }
    }
}
