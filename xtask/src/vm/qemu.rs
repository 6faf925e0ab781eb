//! Starting QEMU, passing on the guest's output, and finding out whether KVM works.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{Machine, debian};
use crate::arch::Arch;
use crate::files;
use crate::process::Checked;
use crate::relay::Relay;

/// With a KVM that works, a kernel boots in about a second.
const KVM_PATIENCE: Duration = Duration::from_secs(10);

/// Boots the machine and waits until it powers off.
pub fn boot(machine: &Machine) -> Result<()> {
    let kvm = uses_kvm(machine)?;
    let mut options = format!("profiler.guest={}", machine.guest.name());
    if machine.cgroup_v1 {
        options += " profiler.cgroup=v1";
    }
    let mut qemu = command(machine, kvm, &options)?;
    qemu.args(["-initrd", "initramfs", "-device", "virtio-serial-pci"]);
    if let Some(disk) = &machine.disk {
        qemu.arg("-drive").arg(format!("file={},format=raw,if=virtio,snapshot=on", disk.display()));
    }
    for port in ["stdout", "stderr", "result"] {
        files::update(&machine.file(port), "")?;
        qemu.args(["-chardev", &format!("file,id={port},path={port}")]);
        qemu.args(["-device", &format!("virtserialport,chardev={port},name={port}")]);
    }
    let label = machine.label.as_deref();
    let mut stdout = Relay::new(&machine.file("stdout"), io::stdout(), label)?;
    let mut stderr = Relay::new(&machine.file("stderr"), io::stderr(), label)?;
    supervise(&mut qemu, machine.timeout, || {
        stdout.pass_on();
        stderr.pass_on();
    })
}

/// Finds out whether `machine` can use KVM, and fetches its emulator, so that `boot` need not.
pub fn prepare(machine: &Machine) -> Result<()> {
    emulator(machine, uses_kvm(machine)?).map(drop)
}

fn uses_kvm(machine: &Machine) -> Result<bool> {
    Ok(machine.guest.arch() == Arch::X86_64 && kvm_works(machine)?)
}

/// The emulator for `machine`. Before 8.1, one emulated CPU can go on running code that another has rewritten, and a kernel
/// rewrites itself at each attach. On x86 it then spins for ever on a stale breakpoint, and on arm64 a tracepoint stays off.
fn emulator(machine: &Machine, kvm: bool) -> Result<PathBuf> {
    let arch = machine.guest.arch();
    let program = PathBuf::from(format!("qemu-system-{}", arch.name()));
    // To count instructions, QEMU runs one CPU at a time.
    let is_serial = arch == Arch::Aarch64 && machine.count_instructions;
    if kvm || is_serial || !Command::new(&program).arg("--version").text()?.contains(" version 7.") {
        return Ok(program);
    }
    Ok(match debian::backported(if arch == Arch::X86_64 { "qemu-system-x86" } else { "qemu-system-arm" }) {
        Ok(root) => root.join("usr/bin").join(program),
        Err(error) => {
            eprintln!("warning: {error:#}; going on with QEMU 7, whose guests sometimes hang");
            program
        }
    })
}

fn command(machine: &Machine, kvm: bool, kernel_options: &str) -> Result<Command> {
    let arch = machine.guest.arch();
    let mut qemu = Command::new(emulator(machine, kvm)?);
    qemu.current_dir(&machine.folder).stdin(Stdio::null()).stdout(io::stderr());
    qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-nic", "none", "-serial", "file:console"]);
    qemu.args(["-m", &format!("{}G", machine.memory_gib), "-smp", &machine.cpus.to_string(), "-kernel"])
        .arg(&machine.kernel);
    let (hardware, console) = match (arch, kvm) {
        // The test PMU is the only one in x86 guests, with or without KVM.
        (Arch::X86_64, true) => ("-accel kvm -cpu host,pmu=off", "console=ttyS0"),
        // On a busy host the kernel would doubt the emulated timers, and give up the clock that the vDSO can read.
        (Arch::X86_64, false) => (
            "-accel tcg -cpu qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand",
            "console=ttyS0 tsc=reliable no_timer_check",
        ),
        (Arch::Aarch64, _) => ("-machine virt,gic-version=3 -cpu cortex-a72,pmu=on", "console=ttyAMA0"),
    };
    qemu.args(hardware.split(' '));
    if arch == Arch::Aarch64 && machine.count_instructions {
        qemu.args(["-icount", "shift=0"]);
    }
    let always = "panic=-1 loglevel=5 mitigations=off cryptomgr.notests init_on_alloc=0 nmi_watchdog=0";
    qemu.arg("-append").arg(format!("{console} {always} {kernel_options}"));
    // SAFETY: prctl is safe between fork and exec. It keeps QEMU from outliving this process.
    unsafe {
        qemu.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        })
    };
    Ok(qemu)
}

/// Runs QEMU to its end or the time-out, calling `poll` now and then, and once more at the end.
fn supervise(qemu: &mut Command, timeout: Duration, mut poll: impl FnMut()) -> Result<()> {
    let mut child: Child = qemu.spawn().context("cannot start QEMU")?;
    let start = Instant::now();
    loop {
        let ended = child.try_wait()?;
        poll();
        if let Some(status) = ended {
            ensure!(status.success(), "QEMU failed ({status})");
            return Ok(());
        }
        if start.elapsed() > timeout {
            child.kill().and_then(|()| child.wait()).context("cannot stop QEMU")?;
            bail!("it was still running after {} s", timeout.as_secs());
        }
        thread::sleep(Duration::from_millis(50));
    }
}

/// Whether a kernel boots under KVM: on some hosts the device opens, and guests then crash or crawl. The answer is
/// kept until the host restarts.
fn kvm_works(machine: &Machine) -> Result<bool> {
    if File::options().read(true).write(true).open("/dev/kvm").is_err() {
        return Ok(false);
    }
    let boot_id = String::from_utf8(files::read(Path::new("/proc/sys/kernel/random/boot_id"))?)?;
    let record = files::cache().join("kvm");
    if let Some(answer) = fs::read_to_string(&record).unwrap_or_default().strip_prefix(&boot_id) {
        return Ok(answer == "true");
    }
    // With no initramfs, a kernel that gets to the end of its start says that it has no root, and stops.
    let stopped = supervise(command(machine, true, "")?.stderr(Stdio::null()), KVM_PATIENCE, || {}).is_ok();
    let works = stopped && machine.console().contains("Unable to mount root fs");
    if !works {
        eprintln!("a kernel does not boot under KVM here; guests will be emulated");
    }
    files::update(&record, format!("{boot_id}{works}"))?;
    Ok(works)
}
