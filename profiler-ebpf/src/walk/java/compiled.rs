//! The frames of compiled methods and of stubs.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::java::shape::{self, Shape};
use profiler_common::unwind::{Arch, origin};

use super::blob::{find_java_blob, identify_java_stub};
use super::scopes::{self, Site, find_java_scope};
use super::{INVALID, JAVA, continuation, expected, guess, leave};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;
use crate::walk::workspace::cache::Key;
use crate::walk::{GO_ON, publish};

/// How far before and after its call the call stub may reach, and how far it is sure to have its frame.
const MAYBE_CALL_STUB: [u64; 2] = [256, 128];
const SURELY_CALL_STUB: [u64; 2] = [64, 32];

/// The frame pointer's register may hold anything. Further than this above the stack pointer, it does not point at a stub's frame.
const LARGEST_STUB_FRAME: u64 = 1 << 16;

/// What [`take_java_method`] gives if the blob is no method.
const STUB: u64 = u64::MAX;

#[inline(always)]
pub fn take_compiled_frame(scratch: &mut Scratch, window: &mut Window, workspace: &mut Workspace) -> u64 {
    match take_java_method(scratch, window, workspace) {
        STUB => take_java_stub(scratch, window, workspace),
        outcome => outcome,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_java_method(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return INVALID;
    };
    take_method(scratch, window, workspace).unwrap_or(INVALID)
}

#[inline(always)]
fn take_method(scratch: &mut Scratch, window: &mut Window, workspace: &mut Workspace) -> Option<u64> {
    let is_interrupted = scratch.registers.origin == origin::INTERRUPT;
    // The address is changed so that it cannot be taken for a method that was met.
    if let Some(met) = workspace.states.java.recent.get(!scratch.registers.pc).filter(|_| !is_interrupted) {
        scratch.push(Frame::part(met.id));
        return leave_whole(scratch, window, workspace, met.detail);
    }
    (find_java_blob(workspace, scratch.registers.pc) != 0).then_some(())?;
    let super::State { layout, blob, .. } = &workspace.states.java;
    if !blob.is_method(layout) {
        return Some(STUB);
    }
    if is_interrupted && blob.has_trampoline_at(layout, scratch.registers.pc) {
        return Some(guess::begin(scratch, workspace, Shape::ENTERED, 0, expected::ANYTHING));
    }
    let frame_bytes = blob.frame_bytes(layout);
    // A method that has been deoptimised returns to a handler, and its frame has the address that it would have returned to.
    let mut pc = scratch.registers.pc;
    let is_deoptimised = layout.nmethod_deopt_handlers.iter().any(|&handler| blob.place(layout, handler) == pc);
    if is_deoptimised {
        pc = window.read(scratch.registers.sp.wrapping_add(blob.header.u32(layout.nmethod_original_pc)))?;
    }
    let is_call = is_deoptimised || !is_interrupted;
    let site = if is_call { site_of_call(workspace, pc)? } else { site_of_sample(workspace, pc)? };
    if is_call && site.is_exact() && frame_bytes != 0 {
        if !is_deoptimised {
            workspace.states.java.recent.set(!pc, site.id(), frame_bytes);
        }
        scratch.push(Frame::part(site.id()));
        return leave_whole(scratch, window, workspace, frame_bytes);
    }
    guess::check_address(workspace, pc)?;
    scratch.push(Frame::part(site.id()));
    let shape = shape_of_method(workspace, pc);
    Some(guess::begin(scratch, workspace, shape, frame_bytes, expected::JAVA_CALL))
}

#[inline(always)]
fn leave_whole(scratch: &mut Scratch, window: &mut Window, workspace: &mut Workspace, frame_bytes: u64) -> Option<u64> {
    let (sp, state) = (scratch.registers.sp.wrapping_add(frame_bytes), &mut workspace.states.java);
    if state.chunk.end != 0 && sp + 16 >= state.chunk.end {
        return Some(continuation::take_next_chunk(scratch, workspace));
    }
    leave(scratch, window, state, sp.wrapping_sub(16), sp)
}

/// No two compilations in a process have the same number, which is the guard.
#[inline(always)]
fn site_of_call(workspace: &mut Workspace, pc: u64) -> Option<Site> {
    let super::State { layout, blob, .. } = &workspace.states.java;
    let key = Key::new(workspace.process, pc).guarded_by(blob.header.u32(layout.nmethod_id) << 32 ^ blob.address);
    if let Some(site) = key.get().map(Site).filter(|site| publish::is_known(site.id())) {
        return Some(site);
    }
    let is_exact = find_java_scope(workspace, pc) != 0;
    // Only a true return address has an entry. So whatever fails from here on is no reason to guess again.
    let site = scopes::site(workspace, is_exact);
    if site.is_none() && is_exact {
        workspace.states.java.guess.confirm(true);
    }
    if let Some(site) = site.filter(|_| workspace.inlined.is_named()) {
        key.set(site.0);
    }
    site
}

/// A sample can be at any instruction, so its site would only push others out of the cache.
#[inline(always)]
fn site_of_sample(workspace: &mut Workspace, pc: u64) -> Option<Site> {
    // An entry has the address after its instruction.
    find_java_scope(workspace, pc + 1);
    if shape_of_method(workspace, pc) != Shape::WHOLE {
        workspace.states.java.scopes.clear();
    }
    scopes::site(workspace, false)
}

#[inline(always)]
fn shape_of_method(workspace: &mut Workspace, pc: u64) -> Shape {
    let super::State { layout, blob, .. } = &workspace.states.java;
    let complete = blob.header.u16(layout.blob_frame_complete) as i16;
    let is_early = pc < blob.place(layout, layout.blob_code).wrapping_add_signed(complete.into());
    if is_early && pc <= blob.verified_entry(layout) {
        Shape::ENTERED
    } else {
        guess::shape_at(workspace, pc, is_early)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_java_stub(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return INVALID;
    };
    take_stub(scratch, window, workspace).unwrap_or(INVALID)
}

#[inline(always)]
fn take_stub(scratch: &mut Scratch, window: &mut Window, workspace: &mut Workspace) -> Option<u64> {
    let (at, is_interrupted) = (scratch.registers, scratch.registers.origin == origin::INTERRUPT);
    let from_call_stub = at.pc.wrapping_sub(workspace.states.java.layout.call_stub_return);
    if !is_interrupted && from_call_stub != 0 && continuation::is_barrier(workspace, at.pc) {
        workspace.states.java.guess.confirm(true);
        return Some(continuation::cross_barrier(scratch, window, workspace));
    }
    let frame = Frame::new(JAVA, ObjectId(identify_java_stub(workspace)), 0);
    let is_named = |start: &[u8; 4]| workspace.buffer.u32(0) | 0x20 == u32::from_le_bytes(*start).into();
    // The VM calls `flush_icache_stub`, which has no frame. Native code calls Java through the call stub, or through a
    // stub of the foreign function interface.
    let (is_frameless, is_upcall) = (is_named(b"flus"), is_named(b"upca"));
    let is_near = |[before, after]: [u64; 2]| is_interrupted && from_call_stub.wrapping_add(before) < before + after;
    if is_frameless || is_upcall || from_call_stub == 0 || is_near(MAYBE_CALL_STUB) {
        scratch.push(frame);
        workspace.states.java.guess.confirm(true);
        workspace.states.java.expected = expected::ANYTHING;
        let shape = match guess::shape_of_stub(workspace, &at) {
            _ if is_frameless => Shape::ENTERED,
            Shape::WHOLE if is_upcall || from_call_stub == 0 || is_near(SURELY_CALL_STUB) => Shape::LINKED,
            shape if is_upcall => shape,
            _ => return None,
        };
        let caller = shape::caller(ARCH, shape, &at, 0, &workspace.states.java.guess.spare, |word| window.read(word))?;
        sys::assign(&mut scratch.registers, &caller);
        return Some(GO_ON);
    }
    guess::check_address(workspace, at.pc)?;
    scratch.push(frame);
    let frame_bytes = workspace.states.java.blob.frame_bytes(&workspace.states.java.layout);
    let shape = guess::shape_of_stub(workspace, &at);
    // A stub that gives no size has either linked a frame, or has none.
    let above_fp = if at.fp.wrapping_sub(at.sp) < LARGEST_STUB_FRAME { window.read(at.fp + 8) } else { None };
    let has_saved_return = ARCH == Arch::Arm64 && above_fp == Some(at.lr);
    let has_cookie = ARCH == Arch::X86_64 && above_fp == Some(shape::COOKIE);
    let (shape, expected) = match shape {
        Shape::WHOLE if frame_bytes == 0 && has_cookie => (Shape::LINKED_BELOW_COOKIE, expected::CALL),
        Shape::WHOLE if frame_bytes != 0 && !is_interrupted => (shape, expected::ANYTHING),
        Shape::WHOLE if frame_bytes == 0 && (has_saved_return || !is_interrupted) => (Shape::LINKED, expected::CALL),
        shape => (shape, expected::CALL),
    };
    Some(guess::begin(scratch, workspace, shape, frame_bytes, expected))
}
