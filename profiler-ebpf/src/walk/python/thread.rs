//! Finding the state of the current thread, whether or not it holds the GIL.
//!
//! The interpreters' lists of threads are searched for the thread's `pthread_t`. In glibc and in musl that is the thread
//! pointer on x86-64, and lies just below it on arm64. So nothing depends on how a C library stores thread-local data.

use profiler_common::unwind::Arch;

use crate::kernel::arch::ARCH;
use crate::kernel::sys::Loop;
use crate::kernel::task::Task;
use crate::walk::workspace::Workspace;
use crate::walk::workspace::cache::Key;

/// Threads and interpreters that one search looks at.
const MOST_THREADS: u32 = 8192;
/// No C library's `struct pthread` is larger.
const PTHREAD_BYTES: u64 = 4096;

#[repr(C)]
pub struct Search {
    /// The address of the head of the list of interpreters.
    pub interpreters: u64,
    /// 1 if no two code objects of the process have had the same version.
    pub versions_differ: u64,
    thread_pointer: u64,
    /// The next interpreter and thread state to look at, or 0.
    interpreter: u64,
    thread: u64,
    /// The interpreter whose threads are being looked at.
    owner: u64,
    /// The thread state that was found, and its innermost frame.
    found: u64,
    pub innermost: u64,
    /// 1 until the first group has been collected.
    pub is_new: u64,
}

/// Sets the next frame to the thread's innermost one.
#[inline(always)]
pub fn find_first(workspace: &mut Workspace) -> Option<()> {
    let first = workspace.read(workspace.states.python.search.interpreters).filter(|&first| first != 0)?;
    let second = workspace.read(first.wrapping_add(workspace.states.python.layout.interpreter_next.into()))?;
    let versions_differ = second == 0 && is_never_restarted(workspace, first);
    workspace.states.python.search.versions_differ = versions_differ.into();
    if versions_differ {
        trust_recent(workspace, first);
    }
    let (state, thread_pointer) = (&mut workspace.states.python, Task::current().thread_pointer());
    (state.frame, state.search.thread_pointer, state.search.is_new) = (0, thread_pointer, 1);
    // With several interpreters a thread can have a state in each, so the one of last time may not be the innermost.
    let key = Key::new(workspace.process, thread_pointer).guarded_by(first);
    if second == 0
        && let Some(thread) = key.get()
    {
        (state.search.interpreter, state.search.owner, state.search.thread) = (0, first, thread);
        search_python_threads(workspace, 1);
    }
    if workspace.states.python.frame == 0 {
        (workspace.states.python.search.interpreter, workspace.states.python.search.thread) = (first, 0);
        find_next(workspace)?;
        key.set(workspace.states.python.search.found);
    }
    workspace.states.python.search.innermost = workspace.states.python.frame;
    Some(())
}

/// From 3.13 each interpreter counts its code objects from the start. A program that embeds Python may end it and start it
/// again, and the new interpreter then gets both the addresses and the versions of the old one. `python` itself never does.
#[inline(always)]
fn is_never_restarted(workspace: &mut Workspace, interpreter: u64) -> bool {
    let main = workspace.states.python.layout.interpreter_main;
    main == 0 || workspace.read(interpreter.wrapping_add(main.into())).is_some_and(|thread| thread != 0)
}

/// Lets the walk use what earlier ones found, if the interpreter has a counter of code objects and that has not moved.
#[inline(always)]
fn trust_recent(workspace: &mut Workspace, interpreter: u64) -> Option<()> {
    let super::State { layout, search, .. } = &workspace.states.python;
    let counter = match (layout.interpreter_counter, layout.code_counter) {
        (0, 0) => return None,
        (0, position) => search.interpreters.wrapping_sub(layout.interpreters).wrapping_add(position),
        (offset, _) => interpreter.wrapping_add(offset.into()),
    };
    // A counter that has run out of numbers stays at 0.
    let count = workspace.read(counter).map(|word| word as u32).filter(|&count| count != 0)?;
    workspace.states.python.recent.trust_while(workspace.process ^ interpreter, count.into());
    Some(())
}

/// Sets the next frame to the thread's innermost one in the next interpreter in which it has any.
#[inline(always)]
pub fn find_next(workspace: &mut Workspace) -> Option<()> {
    (workspace.states.python.search.interpreter != 0).then(|| search_python_threads(workspace, MOST_THREADS));
    (workspace.states.python.frame != 0).then_some(())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_python_threads(workspace: *mut Workspace, most: u32) -> u64 {
    // SAFETY: it is a map value or null.
    if let Some(workspace) = unsafe { workspace.as_mut() } {
        Threads(workspace).repeat(most);
        workspace.states.python.search.thread = 0;
    }
    0
}

struct Threads<'a>(&'a mut Workspace);

impl Loop for Threads<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        look_at_next(self.0).is_some() && self.0.states.python.frame == 0
    }
}

#[inline(always)]
fn look_at_next(workspace: &mut Workspace) -> Option<()> {
    workspace.spend(1)?;
    let Workspace { buffer, states, .. } = workspace;
    let super::State { layout, search, frame, cframe, .. } = &mut states.python;
    if search.thread == 0 {
        let interpreter = Some(core::mem::take(&mut search.interpreter)).filter(|&address| address != 0)?;
        buffer.fill(interpreter.wrapping_add(layout.interpreter_threads.into()), 8)?;
        (search.owner, search.thread) = (interpreter, buffer.u64(0));
        buffer.fill(interpreter.wrapping_add(layout.interpreter_next.into()), 8)?;
        search.interpreter = buffer.u64(0);
        return Some(());
    }
    buffer.fill(search.thread, u64::from(layout.thread_id) + 8)?;
    search.found = core::mem::replace(&mut search.thread, buffer.u64(layout.thread_next));
    let distance = search.thread_pointer.wrapping_sub(buffer.u64(layout.thread_id));
    let is_ours = match ARCH {
        Arch::X86_64 => distance == 0,
        // The kernel learns a first thread's pointer only when that thread first leaves its CPU. Its state is the last.
        Arch::Arm64 => distance < PTHREAD_BYTES || (search.thread_pointer, search.thread) == (0, 0),
    };
    // A state that has been freed may still have the thread's id. Its interpreter, which follows `next`, is overwritten sooner.
    if is_ours && buffer.u64(layout.thread_next + 8) == search.owner {
        *cframe = buffer.u64(layout.thread_cframe);
        *frame = match layout.thread_frame {
            0 => buffer.fill(cframe.wrapping_add(layout.cframe_frame.into()), 8).map_or(0, |()| buffer.u64(0)),
            offset => buffer.u64(offset),
        };
    }
    Some(())
}
