//! One container's network namespace. It lasts while a descriptor, a socket or a process holds it,
//! and the kernel then removes its devices.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::{io, thread};

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tokio::task::JoinSet;

use super::firewall::{DEVICE_PREFIX, GATEWAY, OUT_OF_REACH};
use super::resolver::Relay;
use super::tools::run;

/// How many random addresses are tried. Each fails only if another container has it.
const ATTEMPTS: usize = 20;

/// A network namespace that one container may use.
#[derive(Debug)]
pub struct Namespace {
    file: File,
    _relay: JoinSet<()>,
}

/// A namespace that is ready for a container. None is used twice, so none holds another's sockets.
pub(super) struct Unused {
    file: File,
    relay: Option<Relay>,
}

impl Namespace {
    /// Returns a path by which runc can open it.
    pub(crate) fn path(&self) -> String {
        path_of(&self.file)
    }

    /// Opens a port on its loopback. Blocks.
    pub(crate) fn listen(&self) -> io::Result<TcpListener> {
        inside(&self.file, || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
    }
}

impl Unused {
    /// Makes a namespace that has only a loopback. Blocks.
    pub fn closed() -> io::Result<Self> {
        let file = create()?;
        inside(&file, || run("ip link set lo up", ""))?;
        Ok(Self { file, relay: None })
    }

    /// Makes a namespace with a link of its own to the host, which routes for it. Blocks.
    pub fn connected() -> io::Result<Self> {
        let file = create()?;
        let address = link(&file)?;
        let mut script = format!(
            "link set lo up\nlink set eth0 up\naddress add {address}/32 dev eth0\n\
             route add {GATEWAY}/32 dev eth0\nroute add default via {GATEWAY}\n"
        );
        // The firewall refuses these too. The routes hold while its rules are being put back.
        script.extend(OUT_OF_REACH.map(|range| format!("route add prohibit {range}\n")));
        let relay = inside(&file, || run("ip -batch -", &script).and_then(|_| Relay::bind()))?;
        Ok(Self { file, relay: Some(relay) })
    }

    pub fn take(self) -> io::Result<Namespace> {
        let relay = self.relay.map(Relay::start).transpose()?;
        Ok(Namespace { file: self.file, _relay: relay.unwrap_or_default() })
    }
}

fn create() -> io::Result<File> {
    on_own_thread(|| {
        // SAFETY: only a table of descriptors that is unshared can harm other threads.
        #[allow(unsafe_code)]
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        disable_ipv6("default");
        File::open("/proc/thread-self/ns/net")
    })
}

/// Links a namespace to the host's by a veth pair, and returns the address of its end. The name of
/// the host's end holds that address, so the kernel keeps any two agents from choosing the same.
fn link(namespace: &File) -> io::Result<Ipv4Addr> {
    let settings = Path::new("/proc/sys/net/ipv4/conf");
    for _ in 0..ATTEMPTS {
        let number = fastrand::u16(256..u16::MAX);
        let address = Ipv4Addr::from(GATEWAY.to_bits() & !0xffff | u32::from(number));
        let (device, path) = (format!("{DEVICE_PREFIX}{number:04x}"), path_of(namespace));
        let script = format!(
            "link add {device} up type veth peer name eth0 netns {path}\n\
             address add {GATEWAY} peer {address} dev {device} scope link\n"
        );
        match run("ip -batch -", &script) {
            Ok(_) => {
                disable_ipv6(&device);
                return fs::write(settings.join(device).join("forwarding"), "1").map(|()| address);
            }
            Err(_) if settings.join(device).exists() => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("no address is free"))
}

fn disable_ipv6(device: &str) {
    // A kernel without IPv6 has no such file.
    _ = fs::write(format!("/proc/sys/net/ipv6/conf/{device}/disable_ipv6"), "1");
}

fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    on_own_thread(|| {
        move_into_link_name_space(namespace.as_fd(), None)?;
        work()
    })
}

/// Runs `work` on a new thread, so that no thread in use changes its namespace.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
