//! One capture from the command line: its command, what ends it, what is shown meanwhile, and its exit status.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, MissedTickBehavior};

use super::intervals::{Feed, Intervals};
use super::outputs::{OutputArgs, Outputs};
use super::{saved, values};
use crate::capture::{Capture, Plan};
use crate::event_loop::event_loop;
use crate::formats::{self, Format};
use crate::naming::{self, Symbolizer};
use crate::profile::{Event, Profile};
use crate::scope::{Target, process};
use crate::text::printable;
use crate::units;
use crate::views::View;

/// How long a command has to end once it has been told to.
const COMMAND_GRACE: Duration = Duration::from_secs(3);

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Running and output")]
pub struct RunArgs {
    #[command(flatten)]
    pub outputs: OutputArgs,

    /// Stop after this long, such as 500ms, 10s or 2m; a bare number is seconds
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub duration: Option<Duration>,

    /// Open the events and show their attributes, but capture nothing
    #[arg(long)]
    pub dry_run: bool,

    /// The command to profile. With another target, it only sets how long to run
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

/// Writes to stderr. If that is gone, the capture still goes on.
pub fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// One line for an event, like `perf evlist -v`.
fn describe(event: &Event) -> String {
    let hex = |name: &str| name.starts_with("config") || ["sample_type", "read_format", "bp_addr"].contains(&name);
    let field = |(name, value): (&String, &u64)| {
        if hex(name) { format!("{name}: {value:#x}") } else { format!("{name}: {value}") }
    };
    let cgroup = event.cgroup.iter().map(|path| format!("cgroup: {path}"));
    let fields: Vec<_> = std::iter::once(format!("group: {}", event.group))
        .chain(cgroup)
        .chain(event.attributes.iter().map(field))
        .collect();
    let colon = if event.modifiers.is_empty() { "" } else { ":" };
    printable(&format!("{}{colon}{}: {}", event.name, event.modifiers, fields.join(", "))).into()
}

/// Opens the plan's events and shows them.
pub fn dry_run(plan: Plan, args: &RunArgs) -> Result<ExitCode> {
    let outputs = args.outputs.open(None)?;
    let profile = Capture::dry_run(plan)?;
    profile.notes.iter().for_each(|note| say(&format!("note: {}", printable(note))));
    let lines = |out: &mut dyn Write| profile.events.iter().try_for_each(|event| writeln!(out, "{}", describe(event)));
    if outputs.is_empty() {
        lines(&mut io::stdout())?;
    }
    outputs.write_with(|format, out| match format {
        Format::Table => Ok(lines(out)?),
        _ => formats::render(&profile, format, &View::default(), out),
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Why a capture ended.
#[derive(Clone, Copy)]
enum End {
    Command(ExitStatus),
    Signal(Signal),
    /// The duration has passed, or the target is no more.
    Over,
}

/// A capture that has ended.
pub struct Ended {
    /// What was captured since the last interval, or else all.
    pub profile: Profile,
    /// The notes that stderr has had.
    shown: Vec<String>,
    pub status: ExitCode,
}

impl Ended {
    /// One that ran no command, and whose notes have not been shown.
    pub fn of(profile: Profile) -> Self {
        Self { profile, shown: Vec::new(), status: ExitCode::SUCCESS }
    }

    /// Writes to stderr the notes that it has not had.
    pub fn show_notes(&self) {
        let new = self.profile.notes.iter().filter(|note| !self.shown.contains(note));
        new.for_each(|note| say(&format!("note: {}", printable(note))));
    }

    /// Writes the outputs, and a summary to stderr.
    pub fn report(mut self, outputs: &Outputs, args: &OutputArgs) -> Result<ExitCode> {
        let written = outputs.write(&self.profile, &args.view(saved::table_width()));
        let view = args.view(saved::width_of(io::stderr()));
        if outputs.uses_stdout() {
            self.show_notes();
        } else {
            self.profile.notes.retain(|note| !self.shown.contains(note));
            let _ = formats::render(&self.profile, Format::Table, &view, &mut io::BufWriter::new(io::stderr()));
        }
        written?;
        outputs.files().for_each(|file| say(&format!("Wrote {}", file.display())));
        Ok(self.status)
    }
}

/// Captures until the command, the duration or the target ends, or a signal comes.
pub fn capture(plan: Plan, args: &RunArgs, intervals: Option<Intervals>) -> Result<Ended> {
    if let Some(program) = args.command.first() {
        process::find_program(program)?;
    }
    let stack_bytes = plan.tuning.stack_bytes;
    let run = |feed| event_loop()?.block_on(run(plan, args, feed));
    match intervals {
        Some(intervals) => intervals.during(stack_bytes, |feed| run(Some(feed))),
        None => run(None),
    }
}

async fn run(plan: Plan, args: &RunArgs, mut intervals: Option<Feed>) -> Result<Ended> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    let mut watched = Vec::new();
    if let (Target::Processes(pids), []) = (&plan.target, &args.command[..]) {
        for &pid in pids {
            watched.push(crate::event_loop::watch(process::pidfd(pid)?)?);
        }
    }
    let is_target = matches!(plan.target, Target::Command(_));
    let mut capture = Capture::start(plan)?;
    let started = Instant::now();
    capture.progress().events.iter().for_each(|event| log::info!("{}", describe(event)));
    let mut shown = capture.progress().notes.to_vec();
    shown.iter().for_each(|note| say(&format!("note: {}", printable(note))));
    let mut child = None;
    if let [program, arguments @ ..] = &args.command[..] {
        let mut command = Command::new(program);
        command.args(arguments);
        child = Some(capture.spawn(command).with_context(|| format!("cannot run {}", program.display()))?);
    }
    // A command has the terminal to itself, and so do interval lines.
    let bar = if child.is_none() && intervals.is_none() { ProgressBar::new_spinner() } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template("{spinner} capturing for {elapsed}: {msg}; Ctrl-C ends it")?);
    let every = intervals.as_ref().map_or(Duration::from_secs(1), |intervals| intervals.every);
    let mut ticks = tokio::time::interval_at(started + every, every);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);

    let end = loop {
        bar.set_message(units::counted(capture.samples_so_far(), "sample"));
        let next = capture.run_until(async {
            tokio::select! {
                biased;
                _ = interrupt.recv() => Some(End::Signal(Signal::INT)),
                _ = terminate.recv() => Some(End::Signal(Signal::TERM)),
                _ = hangup.recv() => Some(End::Signal(Signal::HUP)),
                Some(status) = async { child.as_mut()?.wait().await.ok() } => Some(End::Command(status)),
                () = tokio::time::sleep_until(started + args.duration.unwrap_or_default()), if args.duration.is_some() => Some(End::Over),
                () = all_ended(&watched), if !watched.is_empty() => Some(End::Over),
                () = Feed::failed(&mut intervals) => Some(End::Over),
                _ = ticks.tick() => None,
            }
        });
        let mut next = next.await;
        if let Ok(None) = next {
            let ticked = match &intervals {
                Some(intervals) => intervals.cut(&mut capture),
                None => capture.follow_cpus(),
            };
            next = ticked.map(|()| None);
        }
        match next {
            Ok(None) if child.is_none() && capture.target_is_gone() => break Ok(End::Over),
            Ok(None) => {}
            Ok(Some(end)) => break Ok(end),
            Err(error) => break Err(error),
        }
        for note in capture.progress().notes.iter().filter(|_| !bar.is_hidden()) {
            if !shown.contains(note) {
                bar.println(format!("note: {}", printable(note)));
                shown.push(note.clone());
            }
        }
    };
    bar.finish_and_clear();
    let stopped = capture.stop();
    let status = finish_command(child, *end.as_ref().unwrap_or(&End::Over)).await;
    let end = end?;
    stopped?;
    // Nothing is drained any more, so this may wait for every name, and for downloads.
    let mut profile = naming::name(capture.take_interval(), &mut Symbolizer::default());
    if let End::Command(status) = end {
        profile.target.exit_status = Some(shell_status(status));
        profile.target.has_exited |= is_target;
    }
    Ok(Ended { profile, shown, status })
}

/// An exit status as a shell gives it.
fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

async fn all_ended(processes: &[AsyncFd<std::os::fd::OwnedFd>]) {
    for process in processes {
        let _ = process.readable().await;
    }
}

/// Ends a command that outlasted the capture, as perf does, and gives the exit status. Running out of time is no failure.
async fn finish_command(child: Option<Child>, end: End) -> ExitCode {
    let code = |status| ExitCode::from(shell_status(status));
    let (mut child, signal) = match (child, end) {
        (_, End::Command(status)) => return code(status),
        (None, _) => return ExitCode::SUCCESS,
        (Some(child), End::Signal(signal)) => (child, signal),
        (Some(child), End::Over) => (child, Signal::TERM),
    };
    // Ctrl-C has reached the command too, and a second one might cut its clean-up short.
    let has_it = signal == Signal::INT && tokio::time::timeout(Duration::from_millis(200), child.wait()).await.is_ok();
    if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)).filter(|_| !has_it) {
        let _ = kill_process(pid, if signal == Signal::INT { Signal::TERM } else { signal });
    }
    match (tokio::time::timeout(COMMAND_GRACE, child.wait()).await, end) {
        (Ok(Ok(status)), End::Signal(_)) => code(status),
        (Ok(_), _) => ExitCode::SUCCESS,
        (Err(_), _) => {
            say("note: the command was told to end, and is still running");
            ExitCode::SUCCESS
        }
    }
}
