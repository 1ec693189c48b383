//! One boot of the guest, from start to verdict.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};

use super::Kernel;
use super::disk::Disk;
use super::guest::Guest;

const DEFAULT_LIMIT: Duration = Duration::from_secs(3600);
const CONSOLE_TAIL_LINES: usize = 40;

/// The kernel's command line. An oops panics, and a panic ends QEMU. The timer's check is off,
/// since a busy host can make it fail.
const KERNEL_OPTIONS: &str = "root=/dev/nvme0n1 rootwait rw init=/init console=ttyS0 \
    cgroup_no_v1=all oops=panic panic=-1 no_timer_check mitigations=off";

/// Returns how long one boot may take, with all its tests.
pub fn time_limit() -> Result<Duration> {
    let Ok(text) = env::var("LEVADA_VM_TIMEOUT") else { return Ok(DEFAULT_LIMIT) };
    Ok(Duration::from_secs(text.parse().context("LEVADA_VM_TIMEOUT is a number of seconds")?))
}

/// Boots the guest and runs its tests. Leaves the kernel's messages in `folder`.
pub fn boot(
    guest: &Guest,
    kernel: Kernel,
    disk: &Disk,
    folder: &Path,
    limit: Duration,
) -> Result<()> {
    let (console, verdict) = (folder.join(format!("console-{kernel}.log")), folder.join("verdict"));
    fs::write(&console, "")?;
    fs::write(&verdict, "")?;

    let mut qemu = machine(&guest.qemu_tree());
    qemu.arg("-kernel").arg(guest.kernel(kernel)).args(["-append", KERNEL_OPTIONS]);
    // NVMe is the one driver that these kernels have built in.
    qemu.args(["-drive", &drive("root", &guest.root_image())]);
    qemu.args(["-device", "nvme,drive=root,serial=root"]);
    qemu.args(["-drive", &drive("tests", &disk.image()), "-device", "virtio-blk,drive=tests"]);
    for port in [&console, Path::new("/dev/stdout"), &verdict] {
        qemu.arg("-serial").arg(format!("file:{}", port.display()));
    }
    // What the guest writes goes to unnamed files there.
    qemu.env("TMPDIR", folder);

    let ending = stream(&mut qemu, limit);
    let cause = match (ending, fs::read_to_string(&verdict)?.trim()) {
        (Ok(()), "0") => return Ok(()),
        (Ok(()), "") => "the kernel panicked, or the guest stopped early".to_owned(),
        (Ok(()), _) => bail!("a test failed; the kernel's messages are in {}", console.display()),
        (Err(error), _) => format!("{error:#}"),
    };
    let log = String::from_utf8_lossy(&fs::read(&console)?).into_owned();
    let lines: Vec<_> = log.lines().collect();
    let tail = lines[lines.len().saturating_sub(CONSOLE_TAIL_LINES)..].join("\n");
    bail!("{cause}; {} ends with:\n{tail}", console.display())
}

/// Returns the command for QEMU, on its own loader and libraries, with no devices yet.
fn machine(tree: &Path) -> Command {
    let (early, late) = (tree.join("lib/x86_64-linux-gnu"), tree.join("usr/lib/x86_64-linux-gnu"));
    // The kernel ends QEMU when xtask ends, however that happens.
    let mut qemu = Command::new("setpriv");
    qemu.args(["--pdeathsig", "KILL"]).arg(early.join("ld-linux-x86-64.so.2"));
    qemu.arg("--library-path").arg(format!("{}:{}", early.display(), late.display()));
    qemu.arg(tree.join("usr/bin/qemu-system-x86_64")).env("QEMU_MODULE_DIR", late.join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(tree.join(firmware));
    }
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]);
    qemu.args(["-machine", "q35", "-smp", "2", "-m", "4G"]);
    if has_kvm() {
        qemu.args(["-accel", "kvm", "-accel", "tcg", "-cpu", "max"]);
    } else {
        // Emulated AVX is slower than the plain code that programs fall back on.
        qemu.args(["-accel", "tcg", "-cpu", "Westmere,+rdrand"]);
    }
    qemu
}

/// Returns true if KVM can be used. Some virtual machines have the device, and no processor support
/// behind it.
fn has_kvm() -> bool {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processors.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// Returns the options of a drive. It is a snapshot, so that each boot finds the image as it was
/// built.
fn drive(id: &str, image: &Path) -> String {
    let file = image.to_string_lossy().replace(',', ",,");
    format!("id={id},file={file},format=raw,if=none,snapshot=on")
}

/// Runs QEMU to its end, or to `limit`, and passes on what it prints.
fn stream(qemu: &mut Command, limit: Duration) -> Result<()> {
    let child = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = child.context("could not start QEMU")?;
    let mut output = child.stdout.take().context("QEMU has no stdout")?;
    let (ended, end) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = output.read(&mut buffer) {
            // Flushed, so that a test's name shows while it runs.
            let _ = io::stdout().write_all(&buffer[..length]).and_then(|()| io::stdout().flush());
        }
        let _ = ended.send(());
    });
    if end.recv_timeout(limit).is_err() {
        child.kill()?;
        child.wait()?;
        bail!("the guest was still running after {} s (LEVADA_VM_TIMEOUT)", limit.as_secs());
    }
    let status = child.wait()?;
    ensure!(status.success(), "QEMU failed ({status})");
    Ok(())
}
