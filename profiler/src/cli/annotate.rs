//! `profiler annotate`: one function of saved profiles, by source line and by instruction.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::input::InputArgs;
use super::outputs::Outputs;
use super::{saved, values};
use crate::naming::{CodeFiles, Detail};
use crate::profile::Frames;
use crate::views::View;
use crate::views::annotation::{Annotation, AnnotationFormat};

const ENDINGS: &[(&str, AnnotationFormat)] = &[(".json", AnnotationFormat::Json), (".txt", AnnotationFormat::Table)];

/// Show which lines and instructions of a function have its samples
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  profiler annotate dictFind                            in the profile that `record` just saved
  profiler annotate Cart.total --source-dir ~/shop      with the source from a checkout
  profiler annotate parse /var/lib/profiler --since 1h  in the last hour from `serve`")]
pub struct Args {
    /// Its name in `report`. Its class and file are needed only to tell it from others
    #[arg(value_parser = values::name)]
    function: String,

    #[command(flatten)]
    input: InputArgs,

    /// Look for source files in DIR first, by the ends of their paths. Repeat for several
    #[arg(long, value_name = "DIR", visible_alias = "source-path")]
    source_dir: Vec<PathBuf>,

    /// Which frames of an interpreter's or VM's stacks count as functions
    #[arg(long, value_enum, value_name = "WHICH", ignore_case = true, default_value = "app")]
    frames: Frames,

    /// The most lines or instructions with samples in each table
    #[arg(short = 'n', long, value_name = "ROWS")]
    limit: Option<usize>,

    /// Write to FILE, in the format of its ending: .json or .txt. Repeat for several; `-` is stdout
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: Vec<PathBuf>,

    /// The format, whatever the ending
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<AnnotationFormat>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let outputs = Outputs::open(&args.output, args.format, ENDINGS, |_| AnnotationFormat::Table)?;
    let mut whole = args.input.read(Detail::Line, None)?;
    let (function, frames) = whole.find_function(&args.function, args.frames)?;
    let profile = whole.showing(frames);
    let view =
        View { value: args.input.value.clone(), limit: args.limit, width: saved::table_width(), ..View::default() };
    let measure = view.measure(&profile)?;
    let positions = profile.positions(&function, measure);
    ensure!(positions.function.total > 0, "`{function}` has no {}; choose another --value", measure.key(&profile));
    let files = CodeFiles::new(&profile, &positions.processes, &args.source_dir, &args.input.debug_dir)?;
    let annotation = Annotation::new(&profile, &function, measure, &positions, &files);
    outputs.write_with(|format, out| annotation.write(format, &view, out))?;
    Ok(ExitCode::SUCCESS)
}
