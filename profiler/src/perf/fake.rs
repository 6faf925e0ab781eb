//! A stand-in for the kernel, which refuses events by the rules of the x86 PMU drivers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use perf_event_open_sys::bindings::{self as abi, perf_event_attr};
use rustix::io::Errno;

use super::Reading;
use super::kernel::{Control, Kernel, Place};
use super::ring::Ring;
use crate::event::fixtures::{ATOM, CORE, IBS, LOADS, LOADS_AUX, POWER};
use crate::event::is_software;

#[derive(Clone)]
pub struct Fake {
    /// On each core PMU. With none, there is no PMU.
    pub counters: usize,
    /// Counters that someone else has pinned on CPU 1.
    pub pinned: usize,
    pub highest_precision: u64,
    /// Precise events go to IBS.
    pub amd: bool,
    /// CPUs 2 and 3 have a PMU of their own.
    pub hybrid: bool,
    pub one_context: bool,
    /// The answer to every open on a cgroup.
    pub cgroup_refusal: Option<Errno>,
    /// The answer to every open.
    pub refusal: Option<Errno>,
    pub state: Arc<Mutex<State>>,
}

pub struct State {
    pub rate_limit: u64,
    /// A closed descriptor's entry stays until its number is used again.
    pub events: BTreeMap<RawFd, Opened>,
}

#[derive(Clone)]
pub struct Opened {
    pub attr: perf_event_attr,
    pub cpu: u32,
    pub on_cgroup: bool,
    pub controls: Vec<Control>,
    /// For a leader, the PMU and `config` of each hardware event in its group.
    pub hardware: Vec<(u32, u64)>,
}

impl Default for Fake {
    fn default() -> Self {
        Self {
            counters: 4,
            pinned: 0,
            highest_precision: 3,
            amd: false,
            hybrid: false,
            one_context: true,
            cgroup_refusal: None,
            refusal: None,
            state: Arc::new(Mutex::new(State { rate_limit: 50_000, events: BTreeMap::new() })),
        }
    }
}

impl Fake {
    pub fn opened(&self, fd: BorrowedFd) -> Opened {
        self.state.lock().unwrap().events[&fd.as_raw_fd()].clone()
    }

    /// The PMU that takes a hardware event, which would join `group`.
    fn admit(&self, attr: &perf_event_attr, place: Place, group: &[(u32, u64)]) -> Result<u32, Errno> {
        let here = if self.hybrid && place.cpu >= 2 { ATOM } else { CORE };
        let generic = [abi::PERF_TYPE_HARDWARE, abi::PERF_TYPE_HW_CACHE].contains(&attr.type_);
        let named = if generic { (attr.config >> 32) as u32 } else { attr.type_ };
        let precise = attr.precise_ip();
        let pmu = match named {
            _ if self.counters == 0 => return Err(Errno::NOENT),
            _ if precise > self.highest_precision => return Err(Errno::OPNOTSUPP),
            _ if self.amd && precise > 0 => IBS,
            IBS | POWER => named,
            _ if named == 0 || named == here => here,
            _ => return Err(Errno::NOENT),
        };
        let excludes = attr.exclude_guest() | attr.exclude_kernel() | attr.exclude_user() != 0;
        let has_source = attr.sample_type & u64::from(abi::PERF_SAMPLE_DATA_SRC) != 0;
        if attr.config == LOADS && has_source && !group.contains(&(CORE, LOADS_AUX)) {
            return Err(Errno::NODATA);
        }
        let invalid = pmu != here && (excludes || place.cgroup.is_some())
            || precise > 0 && attr.sample_period == 0
            || group.len() >= self.counters
            || group.iter().any(|&(other, _)| other != pmu);
        if invalid { Err(Errno::INVAL) } else { Ok(pmu) }
    }
}

impl Kernel for Fake {
    fn open(&self, attr: &perf_event_attr, place: Place) -> Result<OwnedFd, Errno> {
        if let Some(errno) = self.refusal.or(place.cgroup.and(self.cgroup_refusal)) {
            return Err(errno);
        }
        let mut state = self.state.lock().unwrap();
        if attr.freq() == 1 && attr.sample_period > state.rate_limit {
            return Err(Errno::INVAL);
        }
        let (cpu, on_cgroup) = (place.cpu, place.cgroup.is_some());
        let mut opened = Opened { attr: *attr, cpu, on_cgroup, controls: Vec::new(), hardware: Vec::new() };
        let leader = place.leader.map_or(&mut opened, |leader| state.events.get_mut(&leader.as_raw_fd()).unwrap());
        assert_eq!((leader.cpu, leader.on_cgroup), (cpu, on_cgroup));
        if !is_software(attr) {
            let pmu = self.admit(attr, place, &leader.hardware)?;
            leader.hardware.push((pmu, attr.config));
        }
        let fd = OwnedFd::from(File::open("/dev/null").unwrap());
        state.events.insert(fd.as_raw_fd(), opened);
        Ok(fd)
    }

    fn read(&self, event: BorrowedFd) -> io::Result<Option<Reading>> {
        let opened = self.opened(event);
        let enabled_ns = u64::from(opened.controls.contains(&Control::Enable));
        let fits = opened.hardware.len() + if opened.cpu == 1 { self.pinned } else { 0 } <= self.counters;
        let running_ns = if fits { enabled_ns } else { 0 };
        Ok(Some(Reading { value: running_ns, enabled_ns, running_ns }))
    }

    fn control(&self, event: BorrowedFd, control: Control) -> io::Result<()> {
        self.state.lock().unwrap().events.get_mut(&event.as_raw_fd()).unwrap().controls.push(control);
        Ok(())
    }

    fn ring(&self, _: BorrowedFd) -> io::Result<Ring> {
        let pages = tempfile::tempfile()?;
        pages.set_len(2 * rustix::param::page_size() as u64)?;
        Ring::map(std::os::fd::AsFd::as_fd(&pages))
    }

    fn rate_limit(&self) -> u64 {
        self.state.lock().unwrap().rate_limit
    }

    fn has_one_context(&self) -> bool {
        self.one_context
    }
}
