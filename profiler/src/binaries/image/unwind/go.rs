//! Entries from Go's own tables, which give the size of a function's frame at each instruction.
//!
//! They say nothing of the few functions that move to another stack. Those are read as machine code, and where that loses the
//! stack pointer, the goroutine's is taken from where the runtime has saved it.

use std::ops::Range;

use anyhow::Result;
use profiler_common::unwind::program::{CFA, RETURN, TEMPORARY, ZERO, opcode};
use profiler_common::unwind::{Arch, Register, Rule, origin};

use super::Rows;
use super::machine_code::{self, Code, Decoded, Effect, Finding, Flow};
use super::recipe::Recipe;
use crate::binaries::image::go::{Function, Tables};

/// Members of the runtime's `g`, which have been there since Go 1.5: `stack.hi`, `m`, `sched.sp` and `sched.pc`.
const STACK_END: i64 = 8;
const THREAD: i64 = 48;
const SAVED_SP: i64 = 56;
const SAVED_PC: i64 = 64;

/// The functions that a signal handler makes a goroutine call.
const INJECTED: [&[u8]; 3] = [b"runtime.asyncPreempt", b"runtime.sigpanic", b"runtime.debugCallV2"];

/// Of a function that is read as machine code.
const MOST_BYTES: u64 = 64 << 10;

/// The register that holds the address of the running `g`: `r14` or `x28`.
fn goroutine_register(arch: Arch) -> Register {
    if arch == Arch::X86_64 { 1 } else { 28 }
}

pub fn add(rows: &mut Rows) -> Result<()> {
    let binary = rows.binary;
    let Some(tables) = Tables::find(binary) else { return Ok(()) };
    let arch = rows.recipe.arch;
    let code_of = |Range { start, end }: &Range<u64>| binary.at(*start)?.get(..(end - start).min(MOST_BYTES) as usize);
    let systemstack = tables.functions(binary).find(|it| it.name == b"runtime.systemstack" && it.writes_sp);
    let current =
        systemstack.and_then(|it| offset_of_current(&machine_code::instructions(arch, code_of(&it.addresses)?, 0)));
    let mut signal_returns = Vec::new();
    for function in tables.functions(binary) {
        let start = function.addresses.start;
        if !rows.add_function(function.addresses.clone())? {
            continue;
        }
        let code = || code_of(&function.addresses).unwrap_or_default();
        match function.name {
            b"runtime.goexit" | b"runtime.mstart" | b"runtime.rt0_go" => rows.add(start, |it| it.only(Rule::ROOT))?,
            b"runtime.sigreturn" | b"runtime.sigreturn__sigaction" => signal_returns.push(start),
            _ if needs_its_code_read(rows, &tables, &function) => {
                add_assembly(rows, &tables, &function, code(), current)?
            }
            name => {
                rows.add(start, |recipe| recipe.only(Rule::LOST))?;
                for (address, size) in tables.frame_sizes(binary, &function) {
                    let write = if INJECTED.contains(&name) { leave_injected } else { leave };
                    rows.add(address, |recipe| recipe.entry(|recipe| write(recipe, arch.sp(), size)))?;
                }
            }
        }
    }
    signal_returns.into_iter().try_for_each(|start| rows.add(start.wrapping_sub(1), Recipe::signal))
}

/// Whether the size of a function's frame does not tell where its caller is. On arm64 the return address is at the bottom of
/// the frame, unless assembly has pushed more, or is `crosscall2`, which lays its frame out for C.
fn needs_its_code_read(rows: &Rows, tables: &Tables, function: &Function) -> bool {
    let pushes_more = || {
        let mut sizes = tables.frame_sizes(rows.binary, function).map(|(_, size)| size).filter(|&size| size != 0);
        sizes.next().is_some_and(|first| sizes.any(|size| size != first))
    };
    let is_unusual =
        function.is_assembly && rows.recipe.arch == Arch::Arm64 && !INJECTED.contains(&function.name) && pushes_more();
    function.writes_sp || function.name == b"crosscall2" || is_unusual
}

/// Leaves a frame of `size` bytes, whose stack pointer is in `sp`.
fn leave(recipe: &mut Recipe, sp: Register, size: i64) -> Option<u64> {
    let arch = recipe.arch;
    let (cfa, ra, fp) = if arch == Arch::X86_64 { (size + 8, -8, -16) } else { (size, -size, -size - 8) };
    recipe.add(CFA, sp, cfa)?;
    if ra == 0 { recipe.add(RETURN, arch.lr(), 0) } else { recipe.load(RETURN, CFA, ra) }?;
    if size > 0 {
        recipe.load(arch.fp(), CFA, fp)?;
    }
    Some(origin::TABLE)
}

/// Leaves a call that a signal handler has made up, for the very instruction that was interrupted. On arm64 that has first pushed the link register.
fn leave_injected(recipe: &mut Recipe, sp: Register, size: i64) -> Option<u64> {
    leave(recipe, sp, size)?;
    if recipe.arch == Arch::Arm64 {
        recipe.load(recipe.arch.lr(), CFA, 0)?;
        recipe.add(CFA, CFA, 16)?;
    }
    Some(origin::INTERRUPT)
}

fn loads(instructions: &[Decoded]) -> impl Iterator<Item = (Register, i64)> {
    instructions.iter().flat_map(|it| &it.effects).filter_map(|effect| match *effect {
        Effect::Load { base, offset, .. } => Some((base, offset)),
        _ => None,
    })
}

/// The offset of `m.curg`, the goroutine that a thread runs. It changes between releases. `systemstack` reads it on its way
/// back, right after `g.m`.
fn offset_of_current(systemstack: &[Decoded]) -> Option<i64> {
    let call = systemstack.iter().rposition(|it| it.effects.iter().any(|effect| reads_at(effect, THREAD)))?;
    loads(&systemstack[call..]).nth(1).map(|(_, offset)| offset)
}

fn reads_at(effect: &Effect, wanted: i64) -> bool {
    matches!(*effect, Effect::Load { offset, .. } if offset == wanted)
}

/// Puts the address of the thread's goroutine in [`TEMPORARY`]. Once the thread has given that up, it has no caller.
fn find_goroutine(recipe: &mut Recipe, current: Option<i64>) -> Option<()> {
    recipe.load(TEMPORARY, goroutine_register(recipe.arch), THREAD)?;
    recipe.load(TEMPORARY, TEMPORARY, current?)?;
    recipe.push(opcode::ROOT_IF_ZERO, ZERO, TEMPORARY, (ZERO, 0))
}

/// Leaves `morestack` for the function whose stack is being grown. That has no frame yet.
fn leave_morestack(recipe: &mut Recipe, instructions: &[Decoded], current: Option<i64>) -> Option<u64> {
    find_goroutine(recipe, current)?;
    recipe.load(CFA, TEMPORARY, SAVED_SP)?;
    recipe.load(RETURN, TEMPORARY, SAVED_PC)?;
    if recipe.arch == Arch::X86_64 {
        return Some(origin::TABLE);
    }
    // That function has passed its own return address in x3.
    let saved_link = instructions.iter().flat_map(|it| &it.effects).find_map(|effect| match *effect {
        Effect::Store { from: 3, base: 28, offset } => Some(offset),
        _ => None,
    });
    recipe.load(Arch::Arm64.lr(), TEMPORARY, saved_link?).map(|()| origin::INTERRUPT)
}

/// Leaves `asmcgocall` while C code runs. That may call back into Go, and the goroutine's stack may move meanwhile. So the
/// function keeps the goroutine and the depth of its stack, which it reads back in the instructions `after` the call.
fn leave_cgo_call(recipe: &mut Recipe, after: &[Decoded], size: i64) -> Option<u64> {
    let sp = recipe.arch.sp();
    let (_, goroutine) = loads(after).find(|&(base, _)| base == sp)?;
    recipe.load(TEMPORARY, sp, goroutine)?;
    recipe.load(TEMPORARY, TEMPORARY, STACK_END)?;
    recipe.load(TEMPORARY + 1, sp, if recipe.arch == Arch::X86_64 { goroutine - 8 } else { goroutine + 8 })?;
    recipe.push(opcode::SUBTRACT, TEMPORARY, TEMPORARY, (TEMPORARY + 1, 0))?;
    leave(recipe, TEMPORARY, size)
}

/// What holds at `address`, by a list of where each value begins to.
fn at<T: Copy>(changes: &[(u64, T)], address: u64) -> Option<T> {
    changes[..changes.partition_point(|&(from, _)| from <= address)].last().map(|&(_, value)| value)
}

fn add_assembly(
    rows: &mut Rows,
    tables: &Tables,
    function: &Function,
    code: &[u8],
    current: Option<i64>,
) -> Result<()> {
    let (arch, start) = (rows.recipe.arch, function.addresses.start);
    let findings = Code { arch, ranges: &[(start, code)], entries: &[start], root: 0 }.findings();
    let sizes: Vec<_> = tables.frame_sizes(rows.binary, function).collect();
    let instructions = machine_code::instructions(arch, code, start);
    let mut has_called = false;
    for (index, &Decoded { address, flow, .. }) in instructions.iter().enumerate() {
        let finding = at(&findings, address).unwrap_or(Finding::Unsure);
        let size = at(&sizes, address).unwrap_or(0);
        let (has_switched, is_usable) = match finding {
            // On arm64 they first make a call that overwrites their return address, which they have saved in the goroutine.
            Finding::Frame(state) => {
                let loses_link = !state.is_usable() || matches!(flow, Flow::Call(_)) && state.link_slot.is_none();
                (!state.knows_stack_pointer() || loses_link, state.is_usable())
            }
            _ => (false, false),
        };
        let is_first_call = has_switched && matches!(flow, Flow::Call(_)) && !std::mem::replace(&mut has_called, true);
        let resume = |recipe: &mut Recipe| {
            find_goroutine(recipe, current)?;
            recipe.load(TEMPORARY, TEMPORARY, SAVED_SP)?;
            leave(recipe, TEMPORARY, size)
        };
        match function.name {
            _ if !has_switched => rows.add_finding(address, finding),
            b"runtime.asmcgocall" if is_first_call => {
                rows.add(address, |recipe| recipe.entry(|it| leave_cgo_call(it, &instructions[index..], size)))
            }
            b"runtime.asmcgocall" | b"runtime.systemstack" if !is_usable => {
                rows.add(address, |recipe| recipe.entry(resume))
            }
            b"runtime.morestack" => {
                rows.add(address, |recipe| recipe.entry(|it| leave_morestack(it, &instructions, current)))
            }
            // The scheduler has left one goroutine for good, or is on its way into the next. A new thread has no caller either.
            b"runtime.mcall" | b"runtime.gogo" | b"gogo" | b"runtime.clone" => {
                rows.add(address, |it| it.only(Rule::ROOT))
            }
            _ => rows.add_finding(address, finding),
        }?;
    }
    Ok(())
}
