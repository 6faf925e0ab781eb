//! The runtime of `tests/workloads/toy_vm.c`, which shows how one is added.

use profiler_common::runtimes::FrameKind;
use profiler_common::runtimes::example::Layout;

use super::{Build, Description, Runtime, symbols};
use crate::binaries::image::Part;
use crate::binaries::text;
use crate::profile::{Frame, Place, Symbol};

pub struct ToyVm;

impl Runtime for ToyVm {
    fn name(&self) -> &'static str {
        "example"
    }

    fn kind(&self) -> FrameKind {
        FrameKind::EXAMPLE
    }

    fn recognise(&self, file: &Part) -> Option<Build> {
        let [interpreter, innermost] = symbols::defined(file, ["toy_interpret", "toy_innermost"], |_| true);
        let (interpreter, innermost) = (interpreter?, innermost?);
        let layout = Layout {
            interpreter_start: symbols::position(file, interpreter.address),
            interpreter_end: symbols::position(file, interpreter.address.wrapping_add(interpreter.size)),
            innermost_call: symbols::position(file, innermost.address),
        };
        Some(Build::new("the toy VM".into(), Ok(layout)))
    }

    fn name_frames(&self, mut description: Description, lines: &[u64]) -> Option<Vec<Frame>> {
        let name = text(description.bytes()?.split(|&byte| byte == 0).next()?);
        let symbol = |&line: &u64| Symbol::new(name.as_str().into(), None, line.try_into().ok());
        Some(lines.iter().map(|line| Frame::new(Place::Generated, vec![symbol(line)])).collect())
    }
}
