//! The capture thread. It cuts the one capture into consecutive pieces: at each interval, and wherever a client's
//! profile begins or ends. Every consumer gets whole pieces, so none sees a gap or an overlap.
//! The pieces go on to [`super::profiles`] without names.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, oneshot};

use super::budget::{Budget, LEVERS, SAMPLING, WAITS};
use super::costs::Costs;
use super::export::Export;
use super::metrics::Status;
use super::profiles::{Client, Cut, Profiles};
use super::recent::Snapshot;
use super::{Settings, Told, event_loop, lock, say, spawn};
use crate::capture::{Capture, Plan};
use crate::naming::{Namer, Piece, queue};
use crate::profile::Profile;
use crate::scope::cgroup::Hierarchy;
use crate::scope::{Target, cpus};

/// The bounds of how long a piece waits for names. Within them it is half an interval, so that each interval is
/// exported before the next one ends. The lower bound lets a large file be read once, however short the intervals.
const LEAST_PATIENCE: Duration = Duration::from_secs(3);
const MOST_PATIENCE: Duration = Duration::from_secs(10);
/// The part of [`super::FLUSH_TIME`] for which the last pieces wait for names. The rest is for delivering them.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(2);
/// How soon a cut is tried again that the queue had no room for.
const RETRY_CUT: Duration = Duration::from_millis(100);
/// The least time between two intervals that OOM kills end. A kill of a whole cgroup has many victims, and a crash loop has no end.
const BETWEEN_OOM_KILLS: Duration = Duration::from_secs(1);
/// Where waits are timed only in windows, an interval has at least so many of those, or one in each second.
const LEAST_WINDOWS: u32 = 4;

pub enum Request {
    /// Bring the [`Status`] up to date.
    Refresh(oneshot::Sender<()>),
    /// The profile of the time from now on.
    Profile(Duration, oneshot::Sender<Profile>),
    Recent(oneshot::Sender<Snapshot>),
    /// A process has been killed for memory, so the interval should end now.
    OomKill,
    Stop,
}

struct Engine {
    settings: Settings,
    capture: Capture,
    pieces: queue::Sender<Piece, Cut>,
    hierarchy: Hierarchy,
    /// The ids that the target's cgroups had when the capture began.
    target_ids: Vec<Option<u64>>,
    status: Arc<Mutex<Status>>,
    exports: Vec<Arc<Export>>,
    /// When the profiles that clients have asked for end. One whose client has left is gone, and causes no cut.
    client_ends: Vec<Weak<Instant>>,
    budget: Budget,
    costs: Costs,
    told: Arc<Told>,
}

/// Captures until [`Request::Stop`].
pub fn run(
    settings: Settings,
    status: Arc<Mutex<Status>>,
    exports: Vec<Arc<Export>>,
    inbox: mpsc::Receiver<Request>,
    started: oneshot::Sender<()>,
) -> Result<()> {
    event_loop()?.block_on(async {
        let hierarchy = Hierarchy::holding(target_cgroups(&settings.plan));
        let target_ids = ids(&hierarchy, &settings.plan);
        let capture = Capture::start(settings.plan.clone())?;
        let namer = Namer::start(patience(&settings, &exports))?;
        let (cutoff, told, limits) = (namer.cutoff(), Arc::<Told>::default(), settings.plan.tuning.clone());
        let (pieces, queued) = queue::bounded(limits.stack_bytes);
        let profiles = Profiles::new(namer, limits, status.clone(), told.clone(), exports.clone());
        let naming = spawn("naming", move || profiles.run(queued))?;
        let mut engine = Engine {
            costs: Costs::begin(&capture),
            budget: Budget::new(settings.max_overhead, settings.max_memory),
            settings,
            capture,
            pieces,
            hierarchy,
            target_ids,
            status,
            exports,
            client_ends: Vec::new(),
            told,
        };
        engine.told.tell(engine.capture.progress().notes.clone());
        engine.refresh();
        engine.exports.iter().for_each(|export| export.expect_interval());
        let _ = started.send(());
        let served = engine.serve(inbox).await;
        cutoff.set(Instant::now() + PATIENCE_AT_EXIT);
        let stopped = engine.capture.stop();
        let queued = engine.cut(Cut { ends_interval: true, ..Cut::default() });
        drop(engine.pieces);
        let named = naming.join().map_err(|_| anyhow!("the naming thread crashed"));
        named.and(served).and(stopped).and(queued)
    })
}

fn patience(settings: &Settings, exports: &[Arc<Export>]) -> Duration {
    if exports.is_empty() { MOST_PATIENCE } else { (settings.interval / 2).clamp(LEAST_PATIENCE, MOST_PATIENCE) }
}

fn target_cgroups(plan: &Plan) -> &[String] {
    if let Target::Cgroups(names) = &plan.target { names } else { &[] }
}

fn ids(hierarchy: &Hierarchy, plan: &Plan) -> Vec<Option<u64>> {
    target_cgroups(plan).iter().map(|name| hierarchy.find(name).ok().map(|cgroup| cgroup.id)).collect()
}

impl Engine {
    async fn serve(&mut self, mut inbox: mpsc::Receiver<Request>) -> Result<()> {
        let mut interval_end = Instant::now() + self.settings.interval;
        let mut next_oom_kill = Instant::now();
        loop {
            let mut due =
                self.client_ends.iter().filter_map(Weak::upgrade).map(|until| *until).fold(interval_end, Instant::min);
            if self.pieces.is_full() {
                due = due.max(Instant::now() + RETRY_CUT);
            }
            let oom_kill = self.capture.oom_kill();
            let next = async {
                tokio::select! {
                    biased;
                    () = tokio::time::sleep_until(due.into()) => None,
                    () = oom_kill => Some(Request::OomKill),
                    request = inbox.recv() => Some(request.unwrap_or(Request::Stop)),
                }
            };
            match self.capture.run_until(next).await? {
                Some(Request::Stop) => return Ok(()),
                Some(Request::OomKill) => {
                    interval_end = interval_end.min(next_oom_kill.max(Instant::now()));
                    next_oom_kill = interval_end + BETWEEN_OOM_KILLS;
                }
                Some(Request::Refresh(reply)) if !reply.is_closed() => {
                    self.capture.freshen()?;
                    self.refresh();
                    let _ = reply.send(());
                }
                // A client is refused, and an interval grows longer.
                _ if self.pieces.is_full() => {
                    self.told.tell(["profiles are backed up, so intervals are longer until they move again".into()]);
                }
                Some(Request::Profile(length, reply)) if !reply.is_closed() => {
                    let until = Arc::new(Instant::now() + length);
                    self.client_ends.retain(|until| until.strong_count() > 0);
                    self.client_ends.push(Arc::downgrade(&until));
                    self.capture.drain()?;
                    self.cut(Cut { begins: Some(Client { until, reply }), ..Cut::default() })?;
                }
                Some(Request::Recent(reply)) if !reply.is_closed() => {
                    self.capture.drain()?;
                    self.cut(Cut { page: Some(reply), ..Cut::default() })?;
                }
                Some(_) => {}
                None => {
                    let now = Instant::now();
                    let ends_interval = interval_end <= now;
                    self.capture.drain()?;
                    self.cut(Cut { answers_until: Some(now), ends_interval, ..Cut::default() })?;
                    self.client_ends.retain(|until| until.upgrade().is_some_and(|until| *until > now));
                    if ends_interval {
                        self.exports.iter().for_each(|export| export.expect_interval());
                        self.keep_budget()?;
                        self.follow_target()?;
                        // After a stall, a whole interval follows, not a burst of empty ones.
                        let next = Some(interval_end + self.settings.interval).filter(|&next| next > Instant::now());
                        interval_end = next.unwrap_or(Instant::now() + self.settings.interval);
                    }
                }
            }
        }
    }

    fn refresh(&mut self) {
        let mut status = lock(&self.status);
        for path in status.show_open(self.capture.progress()) {
            status.cgroups.label(&path, self.capture.container_of(&path));
        }
        status.show_health(self.capture.health(), self.budget);
        status.naming_queue = self.pieces.totals();
    }

    /// Ends a piece at the last drain. Its figures go to the metrics at once, and the piece to the naming thread.
    fn cut(&mut self, cut: Cut) -> Result<()> {
        let piece = self.capture.take_interval();
        self.exports.iter().for_each(|export| export.expect_samples(piece.samples()));
        let figures = piece.figures();
        self.costs.add(&piece);
        let mut status = lock(&self.status);
        status.close(&piece, |path| self.hierarchy.find(path).is_ok());
        status.show_health(self.capture.health(), self.budget);
        status.naming_queue = self.pieces.totals();
        let folding = status.cgroups.note();
        drop(status);
        self.told.tell(figures.notes.iter().cloned().chain(folding));
        for (path, kill) in
            figures.cgroups.iter().flat_map(|(path, it)| it.oom_kills.iter().map(move |kill| (path, kill))).take(8)
        {
            let fate = if self.exports.is_empty() {
                "give --output-dir to keep its profile"
            } else {
                "its profile is being exported"
            };
            say(&format!("note: process {} in {} was killed for memory; {fate}", kill.pid, figures.cgroup_name(path)));
        }
        self.pieces.send(
            piece.into(),
            Cut { notes: self.budget.notes().collect(), is_over_memory: self.budget.is_over_memory, ..cut },
        )
    }

    fn keep_budget(&mut self) -> Result<()> {
        let cpus = cpus::online(self.settings.plan.cpus.as_deref())?.len();
        let next = self.budget.after(&self.costs.close(&mut self.capture, cpus));
        let last = std::mem::replace(&mut self.budget, next);
        let back = ["sampling at the full rate again", "timing every wait again", "sampling memory in full again"];
        for lever in (0..LEVERS).filter(|&lever| next.divisors[lever] != last.divisors[lever]) {
            if !self.thin(lever)? {
                self.budget.divisors[lever] = last.divisors[lever];
            } else if next.divisors[lever] == 1 {
                say(&format!("note: {}", back[lever]));
            }
        }
        for note in next.notes().filter(|note| last.notes().all(|old| old != *note)) {
            say(&format!("note: the overhead was {:.2}%; {note}", next.spent * 100.0));
        }
        Ok(())
    }

    /// Has the capture follow one of the budget's divisors, and says whether it could.
    fn thin(&mut self, lever: usize) -> Result<bool> {
        let divisor = self.budget.divisors[lever];
        match lever {
            SAMPLING => self.capture.slow_down(divisor)?,
            WAITS => return self.capture.thin_waits(divisor, self.settings.interval / LEAST_WINDOWS),
            _ => self.capture.thin_memory(divisor),
        }
        Ok(true)
    }

    /// Starts anew when a cgroup of the target has been made again, as a restart of a service does. Events and filters
    /// are bound to the old one.
    fn follow_target(&mut self) -> Result<()> {
        let now = ids(&self.hierarchy, &self.settings.plan);
        if now.iter().zip(&self.target_ids).all(|(now, before)| now.is_none() || now == before) {
            return Ok(());
        }
        let present = target_cgroups(&self.settings.plan).iter().zip(&now).filter(|(_, id)| id.is_some());
        let target = Target::Cgroups(present.map(|(name, _)| name.clone()).collect());
        match Capture::start(Plan { target, ..self.settings.plan.clone() }) {
            Ok(fresh) => {
                self.capture.stop()?;
                self.cut(Cut::default())?;
                lock(&self.status).retire_programs();
                (self.costs, self.target_ids) = (Costs::begin(&fresh), now);
                self.capture = fresh;
                (0..LEVERS).try_for_each(|lever| self.thin(lever).map(drop))?;
                say("note: a cgroup of the target was made again, and is captured from now on");
            }
            Err(error) => {
                self.told.tell([format!("a cgroup of the target was made again, but is not captured: {error:#}")])
            }
        }
        Ok(())
    }
}
