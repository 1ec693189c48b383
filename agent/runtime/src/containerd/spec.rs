//! What a container may see and do, as an OCI runtime specification.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use oci_spec::runtime::{get_default_maskedpaths, get_default_readonly_paths};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::images::Defaults;
use super::{cgroup, seccomp};
use crate::devices::DeviceNode;
use crate::launch::{UNBUFFERED, search_paths};
use crate::{DeviceEdits, Error, Launch, Program, Volume, network};

pub(crate) const NOBODY: u32 = 65534;
const MAX_PIDS: u32 = 1024;
const MAX_OPEN_FILES: u64 = 65536;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const FOLDER: &str = "/levada/workflow";
const SDK: &str = "/levada/sdk";
const SOCKET: &str = "/levada/socket";
const PACKAGES: &str = "/levada/packages";
const TMP: &str = "/tmp";
pub(crate) const FOLDER_AND_TMP: [&str; 2] = [FOLDER, TMP];

/// Builds a container's specification. Blocks, to see what the host has.
pub(super) fn build(id: &str, launch: &Launch, image: &Defaults) -> Result<Value, Error> {
    let open_files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES);
    let memory_bytes = i64::try_from(launch.memory_bytes).unwrap_or(i64::MAX);
    let mut memory = json!({ "limit": memory_bytes });
    if can_limit_swap() {
        // This is memory and swap together.
        memory["swap"] = memory_bytes.into();
    }
    let cpu_shares = ((launch.cpu * 1024.0) as u64).clamp(2, 262_144);
    let mut namespaces =
        Vec::from(["pid", "ipc", "uts", "mount"].map(|kind| json!({ "type": kind })));
    // On v1, runc mounts the container's own cgroups. On v2, only a namespace hides the others.
    if Path::new(cgroup::ROOT).join("cgroup.controllers").exists() {
        namespaces.push(json!({ "type": "cgroup" }));
    }
    // The host's name may stand for an address that a network of the container's own lacks.
    let mut host_name = String::new();
    if let Some(namespace) = &launch.namespace {
        namespaces.push(json!({ "type": "network", "path": namespace.path() }));
        host_name = format!("levada-{}", id.rsplit('-').next().unwrap_or_default());
    }
    let (args, cwd) = command_line(launch, image);
    let edits = &launch.devices;
    let (devices, device_rules): (Vec<_>, Vec<_>) = edits.device_nodes.iter().map(device).unzip();
    // runc adds null, zero, random and the like.
    let device_rules = Vec::from_iter(
        [json!({ "allow": false, "access": "rwm" })].into_iter().chain(device_rules),
    );

    Ok(json!({
        "ociVersion": "1.0.2",
        "root": { "path": "rootfs", "readonly": true },
        "process": {
            "args": args,
            "cwd": cwd,
            "env": environment(launch, image),
            "user": { "uid": NOBODY, "gid": NOBODY, "additionalGids": edits.additional_gids },
            // Empty, not absent: then the bounding set is cleared too.
            "capabilities": {},
            "noNewPrivileges": true,
            "rlimits": [{ "type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files }],
        },
        "hostname": host_name,
        "mounts": mounts(launch, &host_name)?,
        "hooks": hooks(edits),
        "linux": {
            "devices": devices,
            "namespaces": namespaces,
            // Relative, to nest under containerd's; one level, since runc leaves parents behind.
            "cgroupsPath": id,
            "resources": {
                "memory": memory,
                "cpu": { "shares": cpu_shares },
                "pids": { "limit": MAX_PIDS },
                "devices": device_rules,
            },
            "maskedPaths": get_default_maskedpaths(),
            "readonlyPaths": get_default_readonly_paths(),
            "seccomp": seccomp::profile(),
        },
    }))
}

/// Returns a device's file, which belongs to the container's user, and the rule that allows it.
fn device(DeviceNode { path, kind, major, minor, permissions, .. }: &DeviceNode) -> (Value, Value) {
    let access = permissions.as_deref().unwrap_or("rw");
    (
        json!({ "path": path, "type": kind, "major": major, "minor": minor, "fileMode": 0o600, "uid": NOBODY, "gid": NOBODY }),
        json!({ "allow": true, "type": kind, "major": major, "minor": minor, "access": access }),
    )
}

fn hooks(edits: &DeviceEdits) -> BTreeMap<&str, Vec<Value>> {
    let mut hooks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for hook in &edits.hooks {
        let entry = json!({ "path": hook.path, "args": hook.args, "env": hook.env, "timeout": hook.timeout });
        hooks.entry(&*hook.hook_name).or_default().push(entry);
    }
    hooks
}

/// Returns the command line and the working directory.
fn command_line(launch: &Launch, image: &Defaults) -> (Vec<String>, String) {
    match &launch.program {
        Program::Python(script) => {
            (vec!["python3".into(), UNBUFFERED.into(), format!("{SDK}/{script}")], FOLDER.into())
        }
        Program::Command(words) => (words.clone(), FOLDER.into()),
        Program::Image => {
            let dir = image.working_dir.clone().filter(|dir| !dir.is_empty());
            (
                image.entrypoint.iter().chain(&image.cmd).flatten().cloned().collect(),
                dir.unwrap_or("/".into()),
            )
        }
    }
}

fn environment(launch: &Launch, image: &Defaults) -> Vec<String> {
    fn borrowed((name, value): &(String, String)) -> (&str, &str) {
        (name, value)
    }
    let mut env = BTreeMap::from([("PATH", DEFAULT_PATH)]);
    env.extend(launch.default_env.iter().map(borrowed));
    env.extend(image.env.iter().flatten().filter_map(|entry| entry.split_once('=')));
    env.insert("HOME", TMP);
    env.extend(launch.env.iter().map(borrowed));
    env.extend([("LEVADA_SOCKET", SOCKET), ("TMPDIR", TMP)]);
    let paths = launch
        .packages
        .as_ref()
        .map(|_| search_paths(PACKAGES, |name| Some((*env.get(name)?).into())));
    env.extend(paths.iter().flatten().map(|(name, value)| (*name, value.as_str())));
    env.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

fn mounts(launch: &Launch, host_name: &str) -> Result<Vec<Value>, Error> {
    let fresh = |kind: &str, at: &str, options: &str| {
        let options: Vec<_> = options.split(',').collect();
        json!({ "type": kind, "source": kind, "destination": at, "options": options })
    };
    let bind = |from: &Path, at: &str, access: &str| {
        let from = from.to_str().ok_or_else(|| Error::prepare(from, "its name is not UTF-8"))?;
        let options = ["bind", "rprivate", "nosuid", "nodev", access];
        Ok(json!({ "type": "bind", "source": from, "destination": at, "options": options }))
    };
    // `/dev/shm` may be this large, since its pages count against the memory limit anyway.
    let shm_options = format!("nosuid,noexec,nodev,mode=1777,size={}", launch.memory_bytes);
    let mut mounts = vec![
        fresh("proc", "/proc", "nosuid,noexec,nodev"),
        fresh("sysfs", "/sys", "nosuid,noexec,nodev,ro"),
        fresh("cgroup", cgroup::ROOT, "nosuid,noexec,nodev,ro"),
        fresh("tmpfs", "/dev", "nosuid,mode=755,size=64k"),
        fresh("devpts", "/dev/pts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620"),
        fresh("tmpfs", "/dev/shm", &shm_options),
        bind(&launch.folder, FOLDER, "ro")?,
        bind(&launch.sdk_dir, SDK, "ro")?,
        bind(&launch.tmp_dir(), TMP, "rw")?,
    ];
    let dir = &launch.instance_dir;
    let host_files = match launch.namespace {
        Some(_) => {
            network::write_settings(dir, host_name).map_err(|error| Error::prepare(dir, error))?
        }
        None => ["/etc/resolv.conf", "/etc/hosts"].map(|file| (file.into(), file.into())).into(),
    };
    let others = [(launch.socket(), SOCKET.into())]
        .into_iter()
        .chain(host_files)
        .filter(|(from, _)| from.exists());
    let packages = launch.packages.clone().map(|dir| (dir, PACKAGES.into()));
    for (from, at) in others.chain(packages).chain(launch.mounts.clone()) {
        mounts.push(bind(&from, &at.to_string_lossy(), "ro")?);
    }
    for Volume { from, at, is_writable } in &launch.volumes {
        // `rro` makes what is mounted below read-only too.
        let access: &[_] = if *is_writable { &["rw"] } else { &["ro", "rro"] };
        let options = [&["rbind", "rprivate", "nosuid", "nodev"], access].concat();
        let mut mount = bind(from, &at.to_string_lossy(), "")?;
        mount["options"] = json!(options);
        mounts.push(mount);
    }
    mounts.extend(launch.devices.mounts.iter().map(|it| {
        json!({ "type": it.kind, "source": it.host_path, "destination": it.container_path, "options": it.options })
    }));
    Ok(mounts)
}

/// Returns true if the kernel counts swap. runc fails if it is asked to limit swap otherwise.
fn can_limit_swap() -> bool {
    // v1 has the file in `memory`. v2 has it in each cgroup but the host's root.
    let root = Path::new(cgroup::ROOT);
    let children = fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
    children.chain([root.to_owned()]).any(|dir| {
        ["memory.memsw.limit_in_bytes", "memory.swap.max"]
            .iter()
            .any(|file| dir.join(file).exists())
    })
}
