//! What tools that run without end cost over a stretch of time.

use std::time::{Duration, Instant};

use crate::measure::{Objects, Rounds, Tool};
use crate::servers::Agent;

const SCRAPE_EVERY: Duration = Duration::from_secs(15);

/// What a tool has used. The times are in seconds.
#[derive(Default)]
pub struct Used {
    pub userspace: f64,
    pub programs: f64,
    pub wake_ups: f64,
    /// In bytes, twice a second.
    pub rss: Rounds,
}

impl Used {
    fn so_far(tool: &Tool) -> Self {
        let programs = Objects::of(tool.process.id()).program_ns / 1e9;
        Self { userspace: tool.cpu_seconds(), programs, wake_ups: tool.wake_ups(), rss: Rounds::default() }
    }

    pub fn cpu(&self) -> f64 {
        self.userspace + self.programs
    }
}

/// Watches the `agents`, which are scraped meanwhile, and then the `peer`. The caller must have programs timed.
pub fn watch(agents: &mut [Agent], mut peer: Option<&mut Tool>, seconds: u64) -> Vec<Used> {
    let mut each = |agents: &mut [Agent], visit: &mut dyn FnMut(usize, &mut Tool)| {
        let tools = agents.iter_mut().map(|agent| &mut agent.tool).chain(peer.as_deref_mut());
        tools.enumerate().for_each(|(index, tool)| visit(index, tool));
    };
    let (mut used, began) = (Vec::new(), Instant::now());
    each(agents, &mut |_, tool| used.push(Used::so_far(tool)));
    let mut next_scrape = began + SCRAPE_EVERY / 2;
    while let Some(left) = Duration::from_secs(seconds).checked_sub(began.elapsed()) {
        std::thread::sleep(left.min(Duration::from_millis(500)));
        if Instant::now() > next_scrape {
            next_scrape += SCRAPE_EVERY;
            agents.iter().for_each(|agent| _ = agent.scrape());
        }
        each(agents, &mut |index, tool| {
            used[index].rss.push(tool.memory("VmRSS:"));
            assert!(tool.observe_memory(), "a tool has ended");
        });
    }
    each(agents, &mut |index, tool| {
        let (now, used) = (Used::so_far(tool), &mut used[index]);
        (used.userspace, used.programs) = (now.userspace - used.userspace, now.programs - used.programs);
        used.wake_ups = now.wake_ups - used.wake_ups;
    });
    used
}
