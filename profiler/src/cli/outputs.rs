//! The `-o` and `--format` flags: which format goes where.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;

use crate::formats::file::Destination;
use crate::formats::{Format, render};
use crate::profile::{Frames, Profile};
use crate::text::printable;
use crate::usage::Usage;
use crate::views::View;

const ENDINGS: &[(&str, Format)] = &[
    (".json", Format::Json),
    (".folded", Format::Folded),
    (".collapsed", Format::Folded),
    (".pb.gz", Format::Pprof),
    (".pprof", Format::Pprof),
    (".svg", Format::Svg),
    (".html", Format::Html),
    (".htm", Format::Html),
    (".txt", Format::Table),
];

#[derive(clap::Args, Clone, Debug, Default)]
pub struct OutputArgs {
    /// Write to FILE, in the format of its ending: .json, .folded, .pb.gz, .pprof, .svg, .html or .txt. Repeat for
    /// several; `-` is stdout
    #[arg(short, long = "output", value_name = "FILE")]
    pub output: Vec<PathBuf>,

    /// The format, whatever the ending. Without -o it is written to stdout
    #[arg(long, value_enum, ignore_case = true)]
    pub format: Option<Format>,

    /// Which frames of an interpreter's or VM's stacks to show [default: app in tables, SVG and HTML; all in other formats]
    #[arg(long, value_enum, value_name = "WHICH", ignore_case = true)]
    pub frames: Option<Frames>,

    /// Show the stacks of threads that wait for work, which tables, SVG and HTML otherwise fold into one row
    #[arg(long)]
    pub idle: bool,
}

/// Places that were found writable, each with its format.
pub struct Outputs<F = Format>(Vec<(Destination, F)>);

impl OutputArgs {
    /// The view that the flags ask for, in so many columns.
    pub fn view(&self, width: usize) -> View {
        View { frames: self.frames, idle: self.idle, width, ..View::default() }
    }

    /// Finds out now whether each output can be written. With no `-o`, the profile is saved as `default_file`.
    pub fn open(&self, default_file: Option<&str>) -> Result<Outputs> {
        // As with perf, `record -o NAME` saves what it captured, and `stat -o NAME` writes what it would have shown.
        let saves = default_file.is_some();
        let otherwise = |to: &Destination| if saves && to.is_file() { Format::Pprof } else { Format::Table };
        let mut outputs = Outputs::open(&self.output, self.format, ENDINGS, otherwise)?;
        if let Some(path) = default_file.filter(|_| self.output.is_empty()) {
            let saved =
                Destination::open(Path::new(path)).map_err(|error| anyhow!("{error:#}; choose a file with -o"))?;
            outputs.0.insert(0, (saved.keeping_old(), Format::Pprof));
        }
        if outputs.0.iter().any(|(to, format)| *format == Format::Pprof && to.is_terminal()) {
            bail!(Usage("pprof is binary and would garble the terminal; redirect it, or use -o FILE.pb.gz".into()));
        }
        Ok(outputs)
    }
}

/// The format that each path was given, by `chosen` or by its ending. Where some paths have a known ending and some
/// have none, as in `-o saved.pb.gz -o - --format json`, `chosen` is meant for the latter.
fn formats<F: Copy>(paths: &[PathBuf], chosen: Option<F>, endings: &[(&str, F)]) -> Vec<Option<F>> {
    let by_ending = |path: &PathBuf| {
        let name = path.to_string_lossy().to_ascii_lowercase();
        endings.iter().find(|(ending, _)| name.ends_with(ending)).map(|&(_, format)| format)
    };
    let all_known = paths.iter().all(|path| by_ending(path).is_some());
    paths.iter().map(|path| if all_known { chosen.or(by_ending(path)) } else { by_ending(path).or(chosen) }).collect()
}

impl<F: Copy + ValueEnum> Outputs<F> {
    /// Opens `paths`, or stdout if there is only a `chosen` format.
    pub fn open(
        paths: &[PathBuf],
        chosen: Option<F>,
        endings: &[(&str, F)],
        otherwise: impl Fn(&Destination) -> F,
    ) -> Result<Self> {
        let stdout = [PathBuf::from("-")];
        let paths = if paths.is_empty() && chosen.is_some() { &stdout } else { paths };
        let open = |(path, format): (&PathBuf, Option<F>)| {
            let to = Destination::open(path)?;
            let chosen = format.unwrap_or_else(|| otherwise(&to));
            if let Some(name) = chosen.to_possible_value().filter(|_| format.is_none() && to.is_file()) {
                let (path, name) = (path.to_string_lossy(), name.get_name());
                let why = format!("{} has no ending that names a format", printable(&path));
                // The file matters more than the note.
                let _ = writeln!(io::stderr(), "note: {why}, so it is written as {name}; --format chooses another");
            }
            Ok((to, chosen))
        };
        paths.iter().zip(formats(paths, chosen, endings)).map(open).collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn formats(&self) -> impl Iterator<Item = F> {
        self.0.iter().map(|&(_, format)| format)
    }

    pub fn uses_stdout(&self) -> bool {
        self.0.iter().any(|(to, _)| to.is_stdout())
    }

    /// Whether the only output is text on stdout, which can be written bit by bit.
    pub fn is_live_table(&self) -> bool
    where
        F: PartialEq<Format>,
    {
        matches!(&self.0[..], [(to, format)] if to.is_stdout() && *format == Format::Table)
    }

    /// The regular files among the outputs, as the user named them.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().filter(|(to, _)| to.is_file()).map(|(to, _)| to.path())
    }

    /// Has `fill` write each output. One that fails does not stop the others, and a reader that left is no failure.
    pub fn write_with(&self, fill: impl Fn(F, &mut dyn Write) -> Result<()>) -> Result<()> {
        let reader_left = |error: &anyhow::Error| {
            error
                .chain()
                .filter_map(|cause| cause.downcast_ref())
                .any(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe)
        };
        let failures = self.0.iter().filter_map(|(to, format)| to.write(|out| fill(*format, out)).err());
        let messages: Vec<_> = failures.filter(|error| !reader_left(error)).map(|error| format!("{error:#}")).collect();
        if messages.is_empty() { Ok(()) } else { Err(anyhow!(messages.join("\n"))) }
    }
}

impl Outputs {
    /// Writes `profile` to each output.
    pub fn write(&self, profile: &Profile, view: &View) -> Result<()> {
        self.write_with(|format, out| render(profile, format, view, out))
    }
}
