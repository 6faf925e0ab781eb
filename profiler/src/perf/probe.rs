//! Questions about what this machine can count. None of them watches another process.

use std::os::fd::AsFd;

use anyhow::Result;

use super::kernel::{self, Control, Kernel, Linux};
use super::{Counters, Request, attributes, explain};
use crate::event::{Event, Group};
use crate::profile::Status;

/// Whether any of `groups` opens. It is closed again without having been enabled.
pub fn is_supported(groups: Vec<Group>) -> Result<bool> {
    let groups = groups.into_iter().map(|group| (group, None)).collect();
    let opened = Counters::open(Request { groups, sampling: None, cpus: vec![rustix::thread::sched_getcpu() as u32] })?;
    Ok(opened.counters.iter().any(|counter| counter.info.status != Status::NotSupported))
}

/// What `events` together count on the calling thread during `work`, or `None` if the machine has none of them.
pub fn count_here<'a>(events: impl IntoIterator<Item = &'a Event>, work: impl FnOnce()) -> Result<Option<u64>> {
    let mut open = Vec::new();
    for event in events {
        let attempts =
            attributes::candidates(event, None, 0).into_iter().map(|attr| kernel::open_on_this_thread(&attr));
        match attempts.reduce(Result::or) {
            Some(Ok(fd)) => open.push(fd),
            Some(Err(errno)) if !explain::is_unsupported(errno) => return Err(explain::refusal(event, errno)),
            _ => {}
        }
    }
    work();
    let mut total = None;
    for fd in &open {
        Linux.control(fd.as_fd(), Control::Disable)?;
        *total.get_or_insert(0) += Linux.read(fd.as_fd())?.unwrap_or_default().value;
    }
    Ok(total)
}

/// The highest frequency that the kernel allows now.
pub fn rate_limit() -> u64 {
    Linux.rate_limit()
}
