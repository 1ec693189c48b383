//! A private network for the calling thread, and all that it starts. Agents change the firewall of
//! the network that they run in, and no test may change the host's.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context, ensure};
use rustix::thread::{UnshareFlags, gettid, move_into_link_name_space, unshare_unsafe};
use tempfile::NamedTempFile;

use crate::program;

const RESOLVER_SETTINGS: &str = "/etc/resolv.conf";

/// Dropping it, on the same thread, takes that back to the network that it came from.
pub(crate) struct PrivateNetwork {
    former: File,
    uplink: Option<Child>,
    resolver_settings: Option<NamedTempFile>,
}

impl PrivateNetwork {
    pub fn enter() -> anyhow::Result<Self> {
        let former = File::open("/proc/thread-self/ns/net")?;
        unshare(UnshareFlags::NEWNET)?;
        program::run(Command::new("ip").args(["link", "set", "lo", "up"]))?;
        Ok(Self { former, uplink: None, resolver_settings: None })
    }

    /// Connects it to the world through slirp4netns, which changes nothing on the host.
    pub fn go_online(&mut self) -> anyhow::Result<()> {
        let mut slirp = Command::new("sh");
        // It says on the pipe when it is ready, and ends when its stdin closes.
        slirp.args(["-c", r#"exec slirp4netns "$@" 3>&1 >/dev/null 2>&1"#, "sh"]);
        slirp.args([
            "--configure",
            "--mtu=65520",
            "--disable-host-loopback",
            "--ready-fd=3",
            "--exit-fd=0",
        ]);
        slirp.args([
            "--netns-type=path",
            &format!("/proc/{}/ns/net", gettid().as_raw_pid()),
            "tap0",
        ]);
        slirp.stdin(Stdio::piped()).stdout(Stdio::piped());
        let start = || {
            move_into_link_name_space(self.former.as_fd(), None)?;
            slirp.spawn()
        };
        let slirp = thread::scope(|scope| scope.spawn(start).join().expect("it does not panic"))?;
        let mut said = [0];
        self.uplink
            .insert(slirp)
            .stdout
            .as_mut()
            .context("it has stdout")?
            .read_exact(&mut said)?;
        ensure!(said == *b"1", "slirp4netns did not start");

        // The host's own name server may be on its loopback.
        let settings = self.resolver_settings.insert(NamedTempFile::new()?).path();
        fs::write(settings, "nameserver 10.0.2.3\n")?;
        unshare(UnshareFlags::NEWNS)?;
        let script = r#"chmod 644 "$0"; mount --make-rslave /; mount --bind "$0" "$1""#;
        program::run(
            Command::new("sh").args(["-ec", script]).arg(settings).arg(RESOLVER_SETTINGS),
        )?;
        Ok(())
    }
}

impl Drop for PrivateNetwork {
    fn drop(&mut self) {
        if let Some(mut slirp) = self.uplink.take() {
            _ = slirp.kill().and_then(|()| slirp.wait());
        }
        if self.resolver_settings.is_some() {
            _ = Command::new("umount").arg(RESOLVER_SETTINGS).output();
        }
        _ = move_into_link_name_space(self.former.as_fd(), None);
    }
}

#[allow(unsafe_code)]
fn unshare(namespaces: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only a table of descriptors that is unshared can harm other threads.
    unsafe { unshare_unsafe(namespaces) }
}
