//! Why the kernel denies a call to a process that holds the capabilities for it.

use std::fs;

use rustix::thread::{CapabilitySet, capabilities};

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Bpf,
    PerfEventOpen,
}

/// What may stand in the way of a call.
#[derive(Default)]
struct Confinement {
    is_filtered: bool,
    is_in_user_namespace: bool,
    has_capability: bool,
    has_admin: bool,
    paranoid: i32,
    /// The context that SELinux has given this process.
    selinux: Option<String>,
}

/// The cause, a semicolon and the cure, if something other than a missing capability denies `call`.
pub fn obstacle(call: Call) -> Option<String> {
    Confinement::of(call).obstacle(call)
}

/// The kernel looks at these arguments before it looks at any right, so only a seccomp filter can give another error.
fn is_filtered(call: Call) -> bool {
    // SAFETY: the kernel refuses the flags of the one call and the size of the other before it follows a pointer.
    unsafe {
        match call {
            Call::PerfEventOpen => libc::syscall(libc::SYS_perf_event_open, 0usize, 0usize, 0usize, 0usize, usize::MAX),
            Call::Bpf => libc::syscall(libc::SYS_bpf, 0usize, 0usize, usize::MAX),
        }
    };
    !matches!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EINVAL | libc::E2BIG))
}

impl Confinement {
    fn of(call: Call) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default().trim_end_matches(['\0', '\n']).to_owned();
        let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        let needed = if call == Call::Bpf { CapabilitySet::BPF } else { CapabilitySet::PERFMON };
        Self {
            is_filtered: read("/proc/self/status").contains("Seccomp:\t2") && is_filtered(call),
            is_in_user_namespace: read("/proc/self/uid_map")
                .split_whitespace()
                .nth(2)
                .is_some_and(|it| it != "4294967295"),
            has_capability: held.intersects(needed | CapabilitySet::SYS_ADMIN),
            has_admin: held.contains(CapabilitySet::SYS_ADMIN),
            paranoid: read("/proc/sys/kernel/perf_event_paranoid").parse().unwrap_or(0),
            // AppArmor has its profile's name in the same file.
            selinux: Some(read("/proc/self/attr/current")).filter(|context| context.contains("_r:")),
        }
    }

    fn obstacle(&self, call: Call) -> Option<String> {
        let name = if call == Call::Bpf { "bpf" } else { "perf_event_open" };
        Some(if !self.has_capability {
            return None;
        } else if self.is_in_user_namespace {
            "capabilities do not count in a user namespace, such as a rootless container's; run outside it".into()
        } else if self.is_filtered {
            format!(
                "a seccomp filter refuses {name}; allow bpf and perf_event_open in it, or start the container with \
                 `--security-opt seccomp=unconfined`, or the pod with the seccompProfile Unconfined"
            )
        } else if call == Call::PerfEventOpen && self.paranoid > 2 && !self.has_admin {
            format!(
                "kernel.perf_event_paranoid is {}, at which Debian's and Ubuntu's kernels demand CAP_SYS_ADMIN; \
                 run `sysctl kernel.perf_event_paranoid=2` on the host",
                self.paranoid
            )
        } else {
            format!(
                "SELinux may deny {name} to {}; if `ausearch -m avc` shows that, start the container with \
                 `--security-opt label=disable`, or the pod with the SELinux type spc_t",
                self.selinux.as_ref()?
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_obstacle_is_named_and_no_capability_that_is_held() {
        let able = || Confinement { has_capability: true, paranoid: 2, ..Confinement::default() };
        let container = || Some("system_u:system_r:container_t:s0:c1,c2".to_owned());
        for (confinement, expected) in [
            (Confinement { paranoid: 4, ..able() }, "kernel.perf_event_paranoid is 4"),
            (
                Confinement { paranoid: 4, is_filtered: true, selinux: container(), ..able() },
                "a seccomp filter refuses",
            ),
            (Confinement { paranoid: 4, has_admin: true, selinux: container(), ..able() }, "SELinux may deny"),
            (Confinement { is_in_user_namespace: true, ..able() }, "capabilities do not count"),
        ] {
            assert!(confinement.obstacle(Call::PerfEventOpen).unwrap().starts_with(expected));
        }
        assert_eq!(Confinement { paranoid: 4, ..able() }.obstacle(Call::Bpf), None);
        assert_eq!(Confinement { paranoid: 4, ..Confinement::default() }.obstacle(Call::PerfEventOpen), None);
    }
}
