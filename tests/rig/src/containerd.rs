use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use tempfile::TempDir;

use crate::network::PrivateNetwork;
use crate::program::{self, Server};
use crate::registry::Registry;
use crate::{image, skip, traces};

const PROGRAMS: [&str; 10] = [
    "containerd",
    "containerd-shim-runc-v2",
    "ctr",
    "docker-registry",
    "ip",
    "mmdebstrap",
    "nft",
    "runc",
    "setpriv",
    "unshare",
];

const BOOTED: &str = "containerd successfully booted";

/// A containerd that shares nothing with the host's, or with another test's.
///
/// While it lives, the thread that started it is in a network of its own, with only a loopback.
/// Dropping it, or the death of the test process, stops it with all its containers.
pub struct Containerd {
    address: PathBuf,
    image: String,
    registry: Registry,
    server: Server,
    dir: TempDir,
    network: PrivateNetwork,
}

impl Containerd {
    /// Starts a containerd. Returns `None`, after [`skip`], if this host cannot run one. Panics if
    /// it should start and does not.
    pub fn start() -> Option<Containerd> {
        if !rustix::process::geteuid().is_root() {
            skip("containerd needs root");
            return None;
        }
        if let Some(name) = PROGRAMS.iter().find(|name| !program::is_installed(name)) {
            skip(&format!("`{name}` is not installed"));
            return None;
        }
        Some(Containerd::try_start().expect("cannot start the containerd rig"))
    }

    /// Like [`Containerd::start`], with a network that reaches the world, as an installer needs.
    pub fn start_online() -> Option<Containerd> {
        let mut rig = Containerd::start()?;
        if !program::is_installed("slirp4netns") {
            skip("`slirp4netns` is not installed");
            return None;
        }
        rig.network.go_online().expect("cannot connect the rig's network");
        Some(rig)
    }

    fn try_start() -> anyhow::Result<Containerd> {
        let storage = image::storage().context("building the image")?;
        let network = PrivateNetwork::enter().context("making a network")?;
        let registry = Registry::serve(&storage, false)?;
        let dir = TempDir::with_prefix("levada-containerd-")?;
        let [root, state, address] = ["root", "state", "socket"].map(|name| dir.path().join(name));
        let config = format!(
            "version = 2
            root = {root:?}
            state = {state:?}
            disabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.internal.v1.opt']
            grpc.address = {address:?}"
        );
        fs::write(dir.path().join("config.toml"), config)?;

        let mut shell = Command::new("unshare");
        shell.args(["--mount", "--propagation", "private", "sh"]);
        let mut server = Server::start(shell, include_str!("containerd.sh"), dir.path())?;
        server.tell("START", BOOTED, dir.path())?;
        let image = format!("{}/{}", registry.host, image::NAME);
        Ok(Containerd { address, image, registry, server, dir, network })
    }

    /// Sends containerd alone a signal, such as `STOP`. After `KILL` or `TERM` it has ended.
    pub fn signal(&mut self, name: &str) {
        let obeyed = format!("rig: obeyed {name}");
        self.server.tell(name, &obeyed, self.dir.path()).expect("cannot signal containerd");
    }

    /// Starts containerd again after it has ended. It finds its containers again.
    pub fn start_again(&mut self) {
        self.server.tell("START", BOOTED, self.dir.path()).expect("cannot start containerd again");
    }

    pub fn address(&self) -> &Path {
        &self.address
    }

    /// Returns the name of a Python image that is in the registry, and not yet in containerd.
    pub fn image(&self) -> &str {
        &self.image
    }

    /// Moves the image to a registry that wants the login `user:sesame`.
    pub fn make_image_private(&mut self) {
        let registry = image::storage().and_then(|storage| Registry::serve(&storage, true));
        self.registry = registry.expect("cannot start a private registry");
        self.image = format!("{}/{}", self.registry.host, image::NAME);
    }

    /// Moves the image to a registry of this test's own, to which it may push.
    pub fn make_image_writable(&mut self) {
        let copy = self.dir.path().join("registry");
        let copied = image::storage()
            .and_then(|storage| program::run(Command::new("cp").arg("-r").arg(storage).arg(&copy)));
        let registry = copied.and_then(|_| Registry::serve(&copy, false));
        self.registry = registry.expect("cannot start a registry");
        self.image = format!("{}/{}", self.registry.host, image::NAME);
    }

    /// Lists the tasks, containers, active snapshots and leases in the namespace `levada`.
    pub fn leftovers(&self) -> Vec<String> {
        let mut found = Vec::new();
        for kind in ["task", "container", "lease"] {
            let ids = self.ctr(&[&format!("{kind}s"), "list", "--quiet"]);
            found.extend(ids.lines().map(|id| format!("{kind} {id}")));
        }
        let snapshots = self.ctr(&["snapshots", "list"]);
        let active = snapshots.lines().filter(|line| line.trim_end().ends_with("Active"));
        found.extend(
            active.filter_map(|line| Some(format!("snapshot {}", line.split_once(' ')?.0))),
        );
        found
    }

    /// Lists the shims, mounts and cgroups of its containers, even those that containerd has
    /// forgotten.
    ///
    /// A shim ends a moment after its task is deleted; `sweep` waits for that.
    pub fn traces(&self) -> Vec<String> {
        let (shell, dir) = (self.server.pid(), self.dir.path());
        let log = fs::read_to_string(dir.join("log")).expect("cannot read containerd's log");
        let mounts = traces::mounts(shell, &dir.join("state"));
        [traces::processes(shell), mounts, traces::cgroups(&log)].concat()
    }

    /// Takes the name of the next snapshot's folder, as a kill in the middle of making one does.
    pub fn leave_half_a_snapshot(&self) {
        let all = self.dir.path().join("root/io.containerd.snapshotter.v1.overlayfs/snapshots");
        let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse::<u32>().ok();
        let last = fs::read_dir(&all).unwrap().flatten().filter_map(number).max();
        fs::create_dir_all(all.join(format!("{}/fs", last.unwrap_or(0) + 1))).unwrap();
    }

    /// Lists the paths that the registry has been asked for.
    pub fn registry_requests(&self) -> Vec<String> {
        self.registry.requests().expect("cannot read the registry's log")
    }

    /// Counts the registry's answers that gave a range of a blob.
    pub fn partial_answers(&self) -> usize {
        self.registry.log().expect("cannot read the registry's log").matches("\" 206 ").count()
    }

    /// Runs `ctr` in the namespace `levada`, and returns what it printed. Panics if it fails.
    pub fn ctr(&self, args: &[&str]) -> String {
        let mut ctr = Command::new("ctr");
        ctr.arg("--address").arg(&self.address).args(["--namespace", "levada"]).args(args);
        program::run(&mut ctr).expect("ctr failed")
    }
}
