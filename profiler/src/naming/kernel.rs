//! Naming kernel addresses while modules and BPF programs come and go.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use super::bpf_code;
use crate::binaries::Notes;
use crate::bpf::{KernelSymbol, KernelSymbols};

/// Whether this process may know where the kernel's functions are. An administrator can forbid that.
pub fn shows_kernel_addresses() -> bool {
    let lines = File::open("/proc/kallsyms").into_iter().flat_map(|file| BufReader::new(file).lines());
    let function = lines.map_while(Result::ok).find(|line| line.contains(" T "));
    function.is_some_and(|line| !line.trim_start_matches('0').starts_with(' '))
}

#[derive(Clone)]
pub struct KernelName {
    pub name: Arc<str>,
    /// Such code never moves or goes away.
    pub is_built_in: bool,
}

#[derive(Default)]
pub struct Kernel {
    is_allowed: bool,
}

impl Kernel {
    /// With `addresses` in rising order, the kernel is asked once for each function.
    pub fn name(&mut self, symbols: &KernelSymbols, addresses: &[u64], notes: &mut Notes) -> Vec<Option<KernelName>> {
        self.is_allowed = self.is_allowed || shows_kernel_addresses();
        if !self.is_allowed {
            let remedy = "it takes CAP_SYSLOG and kernel.kptr_restrict below 2";
            notes.add(format!(
                "kernel frames have no names: /proc/kallsyms cannot be used (it hides the addresses); {remedy}"
            ));
            return vec![None; addresses.len()];
        }
        let (mut last, mut programs) = (None::<KernelSymbol>, None);
        let name = |address: &u64| {
            last = last.take().filter(|last| last.addresses.contains(address)).or_else(|| symbols.find(*address));
            let KernelSymbol { name, is_in_module, .. } = last.as_ref()?;
            // The kernel names each function of a program by itself.
            let program = name.starts_with("bpf_prog_").then(|| {
                programs.get_or_insert_with(bpf_code::loaded).iter().find(|(code, _)| code.contains(address)).cloned()
            });
            let is_built_in = !is_in_module && !name.starts_with("bpf_");
            Some(KernelName { name: program.flatten().map_or_else(|| name.clone(), |(_, name)| name), is_built_in })
        };
        addresses.iter().map(name).collect()
    }
}
