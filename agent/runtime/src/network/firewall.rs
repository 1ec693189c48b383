//! The host's side of the containers' network: forwarding, NAT, and what is out of reach.
//!
//! All agents on a host share the same rules, and the last to stop removes them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::tools::run;

/// The start of the name of the host's end of each container's link.
pub(super) const DEVICE_PREFIX: &str = "lvdveth";
/// The address of that end. Containers have others in its /16, a range that RFC 2544 keeps off the
/// internet.
pub(super) const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
pub(super) const OUT_OF_REACH: [&str; 5] = [
    // Other containers, and the gateway.
    "198.19.0.0/16",
    // Link-local addresses, where most clouds have their metadata services.
    "169.254.0.0/16",
    // The like services of Alibaba, Azure and Oracle.
    "100.100.100.200",
    "168.63.129.16",
    "192.0.0.192",
];

const STATE_DIR: &str = "/run/levada";
const DEVICE_SETTINGS: &str = "/proc/sys/net/ipv4/conf";
const DELETE_TABLE: &str = "table inet levada\ndelete table inet levada\n";

/// This agent's share in the rules.
pub(super) struct Firewall {
    /// A file on which each agent that needs the rules holds a shared lock.
    users: File,
}

/// The lock for changing the rules, and the devices on which Levada has turned forwarding on.
struct Changes {
    _lock: File,
    list: PathBuf,
    opened: BTreeSet<String>,
}

impl Firewall {
    /// Puts the rules in force. Blocks.
    pub fn install() -> io::Result<Self> {
        let mut changes = Changes::lock()?;
        let users = File::create(state_file("users")?)?;
        users.lock_shared()?;
        let (applied, firewall) = (changes.apply(true), Self { users });
        drop(changes);
        match applied {
            Ok(()) => Ok(firewall),
            Err(error) => {
                _ = firewall.release();
                Err(error)
            }
        }
    }

    /// Puts back rules that have gone, and takes in new devices. Blocks.
    pub fn repair(&self) -> io::Result<()> {
        let mut changes = Changes::lock()?;
        changes.apply(run("nft list chain inet levada incoming", "").is_err())
    }

    /// Gives up this agent's share. Blocks.
    pub fn release(self) -> io::Result<()> {
        self.users.unlock()?;
        remove_if_unused()
    }
}

pub(super) fn remove_if_unused() -> io::Result<()> {
    if !state_file("opened")?.exists() {
        return Ok(());
    }
    let (changes, users) = (Changes::lock()?, state_file("users")?);
    if File::create(&users)?.try_lock().is_err() {
        return Ok(());
    }
    // Forwarding stays on if something else has meanwhile asked for all of it.
    if !forwards("all") {
        changes.opened.iter().for_each(|device| _ = set_forwarding(device, "0"));
    }
    run("nft -f -", DELETE_TABLE)?;
    // These fail where the chain was never needed.
    for step in ["-D FORWARD -j", "-F", "-X"] {
        _ = run(&format!("iptables -w 5 {step} LEVADA"), "");
    }
    _ = fs::remove_file(changes.list);
    fs::remove_file(users)
}

impl Changes {
    fn lock() -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(STATE_DIR)?;
        let (lock, list) =
            (File::create(Path::new(STATE_DIR).join("lock"))?, state_file("opened")?);
        lock.lock()?;
        let opened = fs::read_to_string(&list).unwrap_or_default();
        Ok(Self { _lock: lock, list, opened: opened.lines().map(String::from).collect() })
    }

    /// Turns forwarding on for each device that lacks it, since answers may come in on any. The
    /// rules keep the host from becoming a router for what else comes in there.
    fn apply(&mut self, is_table_needed: bool) -> io::Result<()> {
        let mut opened = BTreeSet::new();
        if !forwards("all") {
            for entry in fs::read_dir(DEVICE_SETTINGS)? {
                let device = entry?.file_name().to_string_lossy().into_owned();
                let is_others = !["all", "default", "lo"].contains(&&*device)
                    && !device.starts_with(DEVICE_PREFIX)
                    && !device.contains(['"', '*', '\\']);
                if is_others && (self.opened.contains(&device) || !forwards(&device)) {
                    opened.insert(device);
                }
            }
        }
        // The list names every device that may be open, and none that the rules do not cover.
        if is_table_needed || opened != self.opened {
            File::options().create(true).append(true).open(&self.list)?;
            run("nft -f -", &table(&opened))?;
            fs::write(
                &self.list,
                String::from_iter(opened.iter().map(|name| format!("{name}\n"))),
            )?;
        }
        // A device may have gone meanwhile.
        let closed = opened.iter().filter(|device| !forwards(device));
        closed.for_each(|device| _ = set_forwarding(device, "1"));
        self.opened = opened;
        pass_iptables()
    }
}

fn table(opened: &BTreeSet<String>) -> String {
    let (ours, out_of_reach) = (format!("\"{DEVICE_PREFIX}*\""), OUT_OF_REACH.join(", "));
    let names = String::from_iter(opened.iter().map(|name| format!("\"{name}\", ")));
    let no_routing = match opened.is_empty() {
        true => String::new(),
        false => format!("iifname {{ {names} }} oifname != {ours} drop"),
    };
    format!(
        "{DELETE_TABLE}table inet levada {{
            chain incoming {{
                type filter hook prerouting priority raw
                iifname != {ours} return
                meta nfproto ipv6 drop
                ip daddr {{ 0.0.0.0/8, 127.0.0.0/8, 224.0.0.0/3 }} drop
                ip daddr {{ {out_of_reach} }} reject with icmpx type admin-prohibited
            }}
            chain forwarded {{
                type filter hook forward priority filter
                oifname {ours} ct state != {{ established, related }} drop
                iifname {ours} tcp flags syn tcp option maxseg size set rt mtu
                {no_routing}
            }}
            chain outgoing {{
                type nat hook postrouting priority srcnat
                iifname {ours} masquerade
            }}
        }}\n"
    )
}

/// Lets containers through where iptables drops forwarded packets by default, as Docker and ufw
/// have it do. The chain comes after the host's own rules, and opens no way to Docker's containers.
fn pass_iptables() -> io::Result<()> {
    // A host without iptables has no such policy.
    let rules = run("iptables -w 5 -S FORWARD", "").unwrap_or_default();
    if !rules.contains("-P FORWARD DROP") || rules.contains("-j LEVADA") {
        return Ok(());
    }
    let script = format!(
        "*filter\n:LEVADA - [0:0]\n\
         -A LEVADA -o docker+ -j RETURN\n\
         -A LEVADA -o br-+ -j RETURN\n\
         -A LEVADA -i {DEVICE_PREFIX}+ -j ACCEPT\n\
         -A LEVADA -o {DEVICE_PREFIX}+ -j ACCEPT\n\
         -A FORWARD -j LEVADA\nCOMMIT\n"
    );
    run("iptables-restore -w 5 --noflush", &script).map(drop)
}

/// Returns the path of a file that belongs to this thread's network namespace, as the rules do.
fn state_file(kind: &str) -> io::Result<PathBuf> {
    let namespace = fs::metadata("/proc/thread-self/ns/net")?.ino();
    Ok(Path::new(STATE_DIR).join(format!("{namespace}.{kind}")))
}

fn forwards(device: &str) -> bool {
    fs::read(format!("{DEVICE_SETTINGS}/{device}/forwarding")).is_ok_and(|value| value == b"1\n")
}

fn set_forwarding(device: &str, value: &str) -> io::Result<()> {
    fs::write(format!("{DEVICE_SETTINGS}/{device}/forwarding"), value)
}
