//! `syscall`: all system calls together, or some by name.

use profiler_common::config::SYSCALLS;
use regex::Regex;
use syscalls::Sysno;

use super::description::need_threads;
use super::{Argument, Description, Request};
use crate::bpf::Needs;

pub const SYSCALL: Description = Description {
    name: "syscall",
    argument: Some(Argument { syntax: "NAME", is_optional: true, clean }),
    help: "system calls: all, one, or several as read+write or '*sync'",
    meaning: "time in the system call",
    needs,
    ..Description::DEFAULT
};

/// The calls that have this name, in which `*` stands for any letters.
fn matching(name: &str) -> impl Iterator<Item = Sysno> {
    let pattern = Regex::new(&format!("^{}$", regex::escape(name).replace(r"\*", ".*"))).ok();
    Sysno::iter().filter(move |call| pattern.as_ref().is_some_and(|pattern| pattern.is_match(call.name())))
}

fn clean(typed: &str) -> Result<String, String> {
    let names: Vec<_> =
        typed.split('+').map(|name| name.trim().to_ascii_lowercase()).filter(|name| !name.is_empty()).collect();
    if names.is_empty() {
        return Err("name a system call after `syscall:`, as in syscall:read".into());
    }
    if let Some(name) = names.iter().find(|name| matching(name).next().is_none()) {
        let hint = crate::event::suggestion(name, Sysno::iter().map(|known| known.name()));
        return Err(format!("this machine has no system call `{name}`{hint}"));
    }
    Ok(names.join("+"))
}

fn needs(request: &Request, needs: &mut Needs) {
    let (mut all, mut named) = (0u64, [0u64; SYSCALLS]);
    for span in request.spans {
        match span.source.argument() {
            Some(names) => names
                .split('+')
                .flat_map(matching)
                .for_each(|call| named[call.id() as usize % SYSCALLS] |= 1 << span.number),
            None => all = 1 << span.number,
        }
    }
    need_threads(needs).tracepoint("sys_exit", "syscall_left").tracepoint("sys_enter", "syscall_entered");
    needs.setting("SYSCALL", &request.spans[0].number).setting("ALL_SYSCALLS", &all).setting("NAMED_SYSCALLS", &named);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_calls_are_chosen_by_a_list_or_a_pattern() {
        assert_eq!(clean(" Read + *SYNC+").unwrap(), "read+*sync");
        let mut syncs: Vec<_> = matching("*sync").map(|call| call.name()).collect();
        syncs.sort_unstable();
        assert_eq!(syncs, ["fdatasync", "fsync", "msync", "sync"]);
        for (typed, named) in
            [("read+wirte", "`write`"), ("+", "syscall:read"), ("*nothing", "`*nothing`"), ("re.d", "`re.d`")]
        {
            assert!(clean(typed).unwrap_err().contains(named), "{typed}");
        }
    }
}
