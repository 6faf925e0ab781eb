//! The always-on agent: one capture, shared by HTTP clients and by the exports.
//!
//! ```text
//! main thread     server, routes  --requests-->  engine      capture thread
//!                    ^    ^------- Status <--------|
//!                    |                             | a queue of pieces
//!                    +-------- profiles <------ profiles    naming thread
//!                                                  +--queues-->  export    a thread for each
//! ```
//!
//! The capture thread never waits for names, for a client or for a receiver.

mod budget;
mod costs;
mod engine;
pub mod export;
mod metrics;
mod past;
mod profiles;
mod query;
mod recent;
mod routes;
mod server;
mod usage;

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use crate::capture::Plan;
use crate::event_loop::event_loop;
use crate::sync::{lock, spawn};
use crate::text::printable;
use engine::Request;
use export::Export;
use metrics::Status;

/// From a signal to the exit, which leaves the kernel a second of the promised five to tear the capture down.
const FLUSH_TIME: Duration = Duration::from_secs(4);
/// Requests that can wait for the capture thread. One whose client has given up waits too.
const MOST_REQUESTS: usize = 256;

/// Everything that decides what the agent does, but for its exports.
#[derive(Clone)]
pub struct Settings {
    pub plan: Plan,
    pub listen: SocketAddr,
    pub token: Option<String>,
    pub interval: Duration,
    /// Where an export keeps files, which the page reads.
    pub output_dir: Option<PathBuf>,
    /// A share of the watched CPUs' time.
    pub max_overhead: f64,
    /// The resident memory of its processes, in bytes.
    pub max_memory: u64,
    pub max_series: usize,
    pub series_grace: Duration,
}

/// Writes a line to stderr. If that is gone, the agent still goes on.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// The notes that stderr has had, so that one which holds for every interval is written only once.
#[derive(Default)]
struct Told(Mutex<HashSet<String>>);

impl Told {
    const MOST_REMEMBERED: usize = 1024;

    fn tell(&self, notes: impl IntoIterator<Item = String>) {
        let mut told = lock(&self.0);
        if told.len() >= Self::MOST_REMEMBERED {
            told.clear();
        }
        let new: Vec<_> = notes.into_iter().filter(|note| told.insert(note.clone())).collect();
        drop(told);
        new.iter().for_each(|note| say(&format!("note: {note}")));
    }
}

/// Serves until a signal comes or the capture fails.
pub fn run(settings: Settings, exports: Vec<Arc<Export>>) -> Result<()> {
    let runtime = event_loop()?;
    let (result, deadline) = runtime.block_on(serve(settings, &exports))?;
    runtime.shutdown_background();
    exports.iter().for_each(|export| export.close());
    exports.iter().for_each(|export| export.wait(deadline));
    result
}

/// Gives how the capture ended, and the time by which the process must.
async fn serve(settings: Settings, exports: &[Arc<Export>]) -> Result<(Result<()>, Instant)> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    let listener = tokio::net::TcpListener::bind(settings.listen)
        .await
        .with_context(|| format!("cannot listen on {}; choose another address with --listen", settings.listen))?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && settings.token.is_none() {
        say("note: whoever reaches this address sees the names of cgroups, processes and functions; see --token-file");
    }

    let status = Arc::new(Mutex::new(Status::new(&settings)));
    let (requests, inbox) = mpsc::channel(MOST_REQUESTS);
    let routes = Arc::new(routes::Routes::new(&settings, status.clone(), requests.clone(), exports.to_vec()));
    let ((started, has_started), (ended, mut has_ended)) = (oneshot::channel(), oneshot::channel());
    let exports = exports.to_vec();
    let capture = move || _ = ended.send(engine::run(settings, status, exports, inbox, started));
    spawn("capture", capture)?;
    let served = routes.clone();
    tokio::spawn(async move {
        if has_started.await.is_ok() {
            say(&format!("listening on http://{address}"));
            server::accept(listener, served).await;
        }
    });

    let outcome = |ended: Result<Result<()>, _>| ended.context("the capture thread crashed").and_then(|result| result);
    tokio::select! {
        ended = &mut has_ended => return Ok((outcome(ended), Instant::now() + FLUSH_TIME)),
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => {}
    }
    let deadline = Instant::now() + FLUSH_TIME;
    let stopped = async {
        let _ = requests.send(Request::Stop).await;
        has_ended.await
    };
    let result = tokio::time::timeout_at(deadline.into(), stopped).await.map(outcome).unwrap_or_else(|_| {
        say("note: the last interval could not be finished in time, and is lost");
        Ok(())
    });
    let _ = tokio::time::timeout_at(deadline.min(Instant::now() + FLUSH_TIME / 4).into(), routes.answered()).await;
    Ok((result, deadline))
}
