//! What passes between the profiler and its worker: JSON messages behind a length, with open files attached.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use profiler_common::probe::Site;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::binaries::image::{Allocator, Disassembled, FILES, Named, Plan, Position, SplitFile};

const LONGEST_MESSAGE: usize = 16 << 20;
/// The sources of a binary, and the file that a question is about.
const MOST_FILES: usize = FILES + 1;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub id: u64,
    pub load: Option<Load>,
    pub question: Question,
}

#[derive(Serialize, Deserialize)]
pub struct Load {
    pub plan: Plan,
    /// Which of the sources are attached.
    pub present: [bool; FILES],
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Question {
    /// Of these file offsets, in rising order.
    Names(Vec<u64>),
    /// Gives the worker the file of split DWARF that it has asked for. If that was found, it is attached last.
    SplitFile {
        id: u64,
        is_attached: bool,
    },
    Function(String),
    Allocator,
    /// At these file offsets, in rising order.
    Instructions(Vec<u64>),
    Positions(Vec<u64>),
    LinesAround(u64),
    Forget,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub answer: Result<Answer, String>,
    /// Files that the worker no longer holds.
    pub dropped: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Names(Vec<Named>),
    /// The names can be had once these have been given.
    Wanted(Vec<SplitFile>),
    Function(Result<Vec<(u64, Site)>, String>),
    Allocator(Result<Allocator, String>),
    Instructions(Vec<Disassembled>),
    Positions(Vec<Vec<Position>>),
    LinesAround(Vec<u64>),
    Done,
}

pub fn send(socket: &UnixStream, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    send_bytes(socket, &[&body.len().to_ne_bytes()[..], &body].concat(), files)
}

/// Sends bytes as they are. The other side must know how many to expect.
pub fn send_bytes(socket: &UnixStream, mut rest: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        attached.push(SendAncillaryMessage::ScmRights(files));
    }
    while !rest.is_empty() {
        rest = &rest[retry_on_intr(|| sendmsg(socket, &[IoSlice::new(rest)], &mut attached, SendFlags::NOSIGNAL))?..];
        attached.clear();
    }
    Ok(())
}

pub fn receive<T: DeserializeOwned>(socket: &UnixStream, deadline: Instant) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut files = Vec::new();
    let mut length = [0; size_of::<usize>()];
    receive_bytes(socket, &mut length, &mut files, deadline)?;
    let length = Some(usize::from_ne_bytes(length)).filter(|length| *length <= LONGEST_MESSAGE);
    let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
    receive_bytes(socket, &mut body, &mut files, deadline)?;
    Ok((serde_json::from_slice(&body)?, files))
}

/// Fills `buffer`, and adds to `files` those that come with it.
pub fn receive_bytes(
    socket: &UnixStream,
    mut buffer: &mut [u8],
    files: &mut Vec<OwnedFd>,
    deadline: Instant,
) -> io::Result<()> {
    while !buffer.is_empty() {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&left)) {
            Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
            Err(Errno::INTR) => continue,
            ready => ready?,
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let count = recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut attached, RecvFlags::CMSG_CLOEXEC)?.bytes;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for message in attached.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        files.truncate(MOST_FILES);
        buffer = &mut buffer[count..];
    }
    Ok(())
}
