//! Plays the agent: makes the folders, listens on sockets and reads output.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use levada_rig::Containerd;
use levada_runtime::{
    Exit, Kind, Launch, Network, Options, Program, Runtime, Sandbox, process_cgroups,
};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixListener;
use tokio::net::unix::pipe;

const BOOT: &str = "import os, signal, socket, subprocess, sys, time\nexec(os.environ['SCRIPT'])\n";
pub const HANG: &str = "print('up', flush=True); time.sleep(600)";

pub struct Fixture {
    pub options: Options,
    pub runtime: Runtime,
    pub dir: TempDir,
}

impl Fixture {
    pub async fn for_processes() -> Fixture {
        // Tests share a cgroup, and one's sweep must not take another's instances.
        let owner = format!("test-{:x}", fastrand::u64(..));
        Fixture::new(Options::from_env(Kind::Process, owner)).await
    }

    /// For processes; `None`, after `skip`, where they get no cgroups.
    pub async fn with_cgroups() -> Option<Fixture> {
        process_cgroups().inspect_err(|why| levada_rig::skip(why)).ok()?;
        Some(Fixture::for_processes().await)
    }

    pub async fn for_containers(rig: &Containerd, owner: &str) -> Fixture {
        Fixture::new(Options {
            hidden_variables: Vec::new(),
            hosts_dir: rig.address().with_file_name("hosts"),
            kind: Kind::Containerd,
            owner: owner.into(),
            containerd_address: rig.address().into(),
            default_image: rig.image().into(),
        })
        .await
    }

    pub async fn new(options: Options) -> Fixture {
        let dir = TempDir::new().unwrap();
        let sdk = dir.path().join("sdk");
        write(&sdk.join("boot.py"), BOOT, 0o644);
        set_mode(&sdk, 0o755);
        Fixture { runtime: Runtime::connect(options.clone()).await.unwrap(), options, dir }
    }

    /// An instance that will run `script`.
    pub fn launch(&self, name: &str, script: &str) -> (Launch, UnixListener) {
        let instance_dir = self.dir.path().join("instances").join(name);
        let listener = listen(&instance_dir);
        let launch = Launch {
            name: name.into(),
            program: Program::Python("boot.py"),
            default_env: Vec::new(),
            mounts: Vec::new(),
            volumes: Vec::new(),
            devices: Default::default(),
            packages: None,
            has_pipes: false,
            folder: self.dir.path().join("sdk"),
            sdk_dir: self.dir.path().join("sdk"),
            instance_dir,
            image: None,
            env: vec![("SCRIPT".into(), script.into())],
            memory_bytes: 128 << 20,
            cpu: 1.0,
            is_folder_read_only: false,
            disk_bytes: None,
            network: Network::Outside,
            namespace: None,
        };
        (launch, listener)
    }

    pub async fn run(&self, name: &str, script: &str) -> (Exit, String) {
        self.finish(&self.launch(name, script).0).await
    }

    pub async fn finish(&self, launch: &Launch) -> (Exit, String) {
        let (mut sandbox, output) = self.runtime.start(launch).await.unwrap();
        let ended = tokio::join!(sandbox.exited(), read_to_end(output));
        assert_eq!(sandbox.exited().await, ended.0);
        sandbox.remove().await;
        ended
    }

    /// Returns once `script` has printed "up".
    pub async fn bring_up(&self, name: &str, script: &str) -> (Sandbox, pipe::Receiver) {
        let (sandbox, mut output) = self.runtime.start(&self.launch(name, script).0).await.unwrap();
        let mut line = String::new();
        BufReader::new(&mut output).read_line(&mut line).await.unwrap();
        assert_eq!(line, "up\n");
        (sandbox, output)
    }
}

pub fn listen(instance_dir: &Path) -> UnixListener {
    fs::create_dir_all(instance_dir).unwrap();
    let dir = File::open(instance_dir).unwrap();
    UnixListener::bind(format!("/proc/self/fd/{}/socket", dir.as_raw_fd())).unwrap()
}

/// Ends only when every process of the instance has.
pub async fn read_to_end(mut output: pipe::Receiver) -> String {
    let mut text = String::new();
    let read = tokio::time::timeout(Duration::from_secs(120), output.read_to_string(&mut text));
    read.await.expect("something still holds the output open").unwrap();
    text
}

pub fn is_v1() -> bool {
    fs::read_to_string("/proc/self/cgroup").unwrap().contains(":memory:")
}

/// The folder of the cgroup in which `controller` holds `pid`.
pub fn cgroup_of(pid: u32, controller: &str) -> PathBuf {
    let (mount, listed) = if is_v1() { (controller, controller) } else { ("", "") };
    let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let path = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == listed).then_some(path)
    });
    Path::new(&format!("/sys/fs/cgroup/{mount}{}", path.unwrap())).components().collect()
}

pub fn write(path: &Path, text: &str, mode: u32) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
    set_mode(path, mode);
}

pub fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[track_caller]
pub fn assert_says(error: impl ToString, parts: &[&str]) {
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}
