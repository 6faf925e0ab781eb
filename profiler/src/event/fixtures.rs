//! Made-up sysfs trees, shaped like those of machines that the tests cannot run on.

use std::fs;

use tempfile::TempDir;

use super::{Group, Machine, resolve};

pub const CORE: u32 = 4;
pub const ATOM: u32 = 10;
pub const IBS: u32 = 11;
pub const POWER: u32 = 12;
pub const LOADS: u64 = 0x1cd;
pub const LOADS_AUX: u64 = 0x8203;

pub struct Fixture {
    pub machine: Machine,
    _tree: TempDir,
}

type Files<'a> = &'a [(&'a str, &'a str)];

const X86_FORMATS: Files = &[
    ("format/event", "config:0-7,32-35"),
    ("format/umask", "config:8-15"),
    ("format/edge", "config:18"),
    ("format/any", "config:21"),
    ("format/inv", "config:23"),
    ("format/cmask", "config:24-31"),
    ("format/offcore_rsp", "config1:0-63"),
    ("format/frontend", "config1:0-23"),
    ("format/ldlat", "config1:0-15"),
    ("events/cpu-cycles", "event=0x3c"),
];
const INTEL_CORE: Files = &[
    ("events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
    ("events/mem-loads-aux", "event=0x03,umask=0x82"),
    ("events/slots", "event=0x00,umask=0x4"),
    ("events/topdown-retiring", "event=0x00,umask=0x80"),
];
const MEMORY_CONTROLLER: Files = &[
    ("cpumask", "0,2"),
    ("format/event", "config:0-7"),
    ("format/channel", "config2:4-7"),
    ("events/reads", "event=4"),
    ("events/by_channel", "event=5,channel=?"),
];
const ENERGY: Files = &[
    ("cpumask", "0"),
    ("format/event", "config:0-7"),
    ("events/energy-pkg", "event=0x02"),
    ("events/energy-pkg.scale", "2.5e-10"),
    ("events/energy-pkg.unit", "Joules"),
];
const FIELDS: &str = "\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;
\tfield:char tag[8];\toffset:8;\tsize:8;\tsigned:0;
\tfield:__data_loc char[] path;\toffset:16;\tsize:4;\tsigned:0;
\tfield:short delta;\toffset:20;\tsize:2;\tsigned:1;
\tfield:const char * buf;\toffset:24;\tsize:8;\tsigned:0;
\tfield:unsigned long count;\toffset:32;\tsize:8;\tsigned:0;";

impl Fixture {
    fn new(pmus: &[(&str, u32, &[Files])]) -> Self {
        let tree = TempDir::new().unwrap();
        let write = |path: String, text: &str| {
            let path = tree.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        for (name, kind, files) in [pmus, &[("software", 1, &[]), ("tracepoint", 2, &[])]].concat() {
            write(format!("bus/event_source/devices/{name}/type"), &kind.to_string());
            files
                .concat()
                .iter()
                .for_each(|(file, text)| write(format!("bus/event_source/devices/{name}/{file}"), text));
        }
        for (id, name) in (100..).zip(["sched/sched_switch", "sched/sched_waking", "syscalls/sys_enter_write"]) {
            write(format!("kernel/tracing/events/{name}/format"), &format!("ID: {id}\nformat:\n{FIELDS}"));
        }
        write("kernel/tracing/events/sched/enable".into(), "0");
        Self { machine: Machine::at(tree.path()), _tree: tree }
    }

    /// A virtual machine with no PMU.
    pub fn cloud() -> Self {
        Self::new(&[])
    }

    /// A two-socket server whose load event needs `mem-loads-aux`.
    pub fn intel() -> Self {
        Self::new(&[
            ("cpu", CORE, &[X86_FORMATS, INTEL_CORE]),
            ("power", POWER, &[ENERGY]),
            ("uncore_imc_0", 20, &[MEMORY_CONTROLLER]),
            ("uncore_imc_1", 21, &[MEMORY_CONTROLLER]),
        ])
    }

    /// Two large cores and two small ones.
    pub fn hybrid() -> Self {
        let small: Files = &[("cpus", "2-3"), ("events/mem-loads", "event=0xd0,umask=0x5,ldlat=3")];
        Self::new(&[
            ("cpu_core", CORE, &[X86_FORMATS, INTEL_CORE, &[("cpus", "0-1")]]),
            ("cpu_atom", ATOM, &[X86_FORMATS, small]),
        ])
    }

    pub fn amd() -> Self {
        Self::new(&[("cpu", CORE, &[X86_FORMATS]), ("ibs_op", IBS, &[&[("format/cnt_ctl", "config:19")]])])
    }

    pub fn resolve(&self, list: &str) -> anyhow::Result<Vec<Group>> {
        resolve(&[list.into()], &self.machine)
    }
}
