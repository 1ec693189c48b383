//! Checks what this host lets an agent do, and says how to enable the rest.

use std::net::SocketAddr;
use std::path::Path;

use levada_net::link;
use levada_runtime::{Kind, Options, Runtime};

/// The oldest kernel that the tests run on.
const OLDEST_KERNEL: [u32; 2] = [6, 1];
const OLDEST_PYTHON: [u32; 2] = [3, 9];
const BTF: &str = "/sys/kernel/btf/vmlinux";

pub const SET_THE_CLOCK: &str =
    "run an NTP client on each node, such as systemd-timesyncd or chrony";

pub struct Finding {
    /// What works, or why it does not and what happens then.
    pub detail: String,
    /// How to mend the problem. None if all is well.
    pub remedy: Option<String>,
}

impl Finding {
    pub fn good(detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), remedy: None }
    }

    pub fn bad(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { detail: detail.into(), remedy: Some(remedy.into()) }
    }
}

pub async fn examine() -> Vec<(&'static str, Finding)> {
    let (containerd, cgroups) = (containerd().await, cgroups());
    let probes = probes(containerd.remedy.is_none() || cgroups.remedy.is_none());
    vec![
        ("kernel", kernel()),
        ("python", python().await),
        ("containerd", containerd),
        ("container_network", container_network()),
        ("cgroups", cgroups),
        ("btf", btf()),
        ("probes", probes),
        ("io_uring", io_uring()),
        ("udp_buffers", udp_buffers()),
    ]
}

fn is_at_least(version: &str, oldest: [u32; 2]) -> bool {
    let numbers = version
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|number| number.parse::<u32>().ok());
    numbers.take(2).ge(oldest)
}

fn kernel() -> Finding {
    let release = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    match is_at_least(&release, OLDEST_KERNEL) {
        true => Finding::good(release),
        false => Finding::bad(
            format!("{release} is older than any that Levada is tested on"),
            "install Linux 6.1 or later",
        ),
    }
}

async fn python() -> Finding {
    let said = tokio::process::Command::new("python3").arg("--version").output().await;
    let remedy =
        "for Python functions in the process runtime, put Python 3.9 or later on PATH as python3";
    match said.map(|said| String::from_utf8_lossy(&said.stdout).trim().to_owned()) {
        Ok(version) if is_at_least(&version, OLDEST_PYTHON) => Finding::good(version),
        Ok(version) => Finding::bad(format!("python3 is `{version}`"), remedy),
        Err(why) => Finding::bad(format!("cannot run python3: {why}"), remedy),
    }
}

async fn containerd() -> Finding {
    let options = Options::from_env(Kind::Containerd, "doctor".to_owned());
    let address = options.containerd_address.display().to_string();
    match Runtime::connect(options).await {
        Ok(_) | Err(levada_runtime::Error::Network(_)) => Finding::good(format!("at {address}")),
        Err(levada_runtime::Error::Connect { cause, advice, .. }) => {
            Finding::bad(format!("cannot connect at {address}: {cause}"), advice)
        }
        Err(why) => {
            Finding::bad(why.to_string(), "install and start containerd, or use --runtime process")
        }
    }
}

fn container_network() -> Finding {
    let remedy = "for the containerd runtime, install iproute2 and nftables";
    let missing = |why: std::io::Error| Finding::bad(why.to_string(), remedy);
    levada_runtime::check_network_tools().map_or_else(missing, Finding::good)
}

fn cgroups() -> Finding {
    let remedy = "for limits in the process runtime, start levada as root from its systemd unit, or under `systemd-run --scope -p Delegate=yes`";
    levada_runtime::process_cgroups().map_or_else(|why| Finding::bad(why, remedy), Finding::good)
}

fn btf() -> Finding {
    match Path::new(BTF).exists() {
        true => Finding::good(format!("at {BTF}")),
        false => Finding::bad(
            format!("there is no {BTF}, which the probes need"),
            "boot a kernel built with CONFIG_DEBUG_INFO_BTF, as Debian's and Ubuntu's are",
        ),
    }
}

fn probes(has_cgroups: bool) -> Finding {
    let remedy = "run as root, on a kernel with BTF";
    match (levada_probes::Probes::load(), has_cgroups) {
        (Ok(_), true) => Finding::good("memory is measured with eBPF"),
        (Err(why), true) => {
            Finding::bad(format!("{why}; memory is read from cgroup files"), remedy)
        }
        (Ok(_), false) => Finding::bad(
            "instances have no cgroups; memory is read from procfs",
            "mend containerd or cgroups",
        ),
        (Err(why), false) => Finding::bad(
            format!("{why}; memory is read from procfs, and none is reclaimed"),
            remedy,
        ),
    }
}

fn io_uring() -> Finding {
    match tokio_uring::uring_builder().build(1) {
        Ok(_) => Finding::good("in use"),
        Err(why) => Finding::bad(
            format!("{why}; threads do its work"),
            "run `sysctl kernel.io_uring_disabled=0`, and allow io_uring in any seccomp profile around the agent",
        ),
    }
}

fn udp_buffers() -> Finding {
    const WANTED: usize = link::SOCKET_BUFFER_BYTES;
    let read = |name| {
        std::fs::read_to_string(format!("/proc/sys/net/core/{name}"))
            .ok()?
            .trim()
            .parse::<usize>()
            .ok()
    };
    let remedy = format!("run `sysctl net.core.rmem_max={WANTED} net.core.wmem_max={WANTED}`");
    match read("rmem_max").min(read("wmem_max")) {
        Some(most @ WANTED..) => Finding::good(format!("up to {} MiB", most >> 20)),
        Some(most) => Finding::bad(
            format!("at most {} KiB, which slows large values between nodes", most >> 10),
            remedy,
        ),
        None => Finding::bad(
            "their limits cannot be read in this network namespace",
            format!("on the host, {remedy}"),
        ),
    }
}

pub fn ports(listen: SocketAddr) -> Finding {
    match link::bind(listen) {
        Ok(_) => Finding::good(format!("{listen} is free for TCP and UDP")),
        Err(why) => Finding::bad(
            why.to_string().split(';').next().unwrap_or_default(),
            format!(
                "unless that is its own agent, stop what `ss -ltunp sport = {}` shows, or choose another --listen",
                listen.port()
            ),
        ),
    }
}

#[allow(unsafe_code)]
pub fn clock() -> Finding {
    // SAFETY: the structure is plain numbers, and with `modes` zero the call only fills it in.
    match unsafe { libc::adjtimex(&mut std::mem::zeroed()) } {
        -1 | libc::TIME_ERROR => Finding::bad(
            "this host's is not known to be synchronised; schedules and timelines go by it",
            SET_THE_CLOCK,
        ),
        _ => Finding::good("this host's is synchronised"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_their_numbers() {
        let cases =
            ["Linux 6.12.9+bpo-amd64", "Linux 7.0", "Linux 6.1.0-28", "Linux 5.15.0-91", ""];
        assert_eq!(
            cases.map(|text| is_at_least(text, OLDEST_KERNEL)),
            [true, true, true, false, false]
        );
    }
}
