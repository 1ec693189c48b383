//! Starts a process that cannot write to a folder. It gets a mount namespace of its own, in which
//! the folder is read-only. Without root, that takes a user namespace too.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::{io, process, thread};

use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount_bind_recursive, mount_change, mount_remount,
};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::process::{Child, Command};
use tokio::runtime::Handle;

/// Starts a command, with `folder` read-only if there is one and the host allows that. Blocks.
pub(crate) fn spawn(command: &mut Command, folder: Option<&Path>) -> io::Result<Child> {
    let Some(folder) = folder else { return command.spawn() };
    let folder = CString::new(folder.as_os_str().as_bytes())?;
    if !geteuid().is_root() {
        if may_make_user_namespaces(&folder) {
            protect_after_fork(command.as_std_mut(), folder);
        }
        return command.spawn();
    }
    // A thread makes the namespace, since a fork of the whole agent would pause it.
    let runtime = Handle::current();
    let spawn = || {
        if let Err(error) = unshare(UnshareFlags::NEWNS).and_then(|()| protect(&folder)) {
            tracing::debug!("the workflow's folder stays writable: {error}");
        }
        let _entered = runtime.enter();
        command.spawn()
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, spawn)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Tries it out once, since some hosts allow a user namespace and then refuse its mounts.
fn may_make_user_namespaces(folder: &CStr) -> bool {
    static MAY: OnceLock<bool> = OnceLock::new();
    *MAY.get_or_init(|| {
        let mut trial = process::Command::new("/bin/sh");
        protect_after_fork(trial.args(["-c", ":"]), folder.into());
        let explain = |error: &_| tracing::debug!("workflows' folders stay writable: {error}");
        trial.status().inspect_err(explain).is_ok()
    })
}

#[allow(unsafe_code)]
fn protect_after_fork(command: &mut process::Command, folder: CString) {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let settings = [
        (c"/proc/self/setgroups", "deny".to_owned()),
        (c"/proc/self/uid_map", format!("{user} {user} 1")),
        (c"/proc/self/gid_map", format!("{group} {group} 1")),
    ];
    let enter = move || {
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
        for (path, text) in &settings {
            let file = rustix::fs::open(*path, OFlags::WRONLY, Mode::empty())?;
            rustix::io::write(file, text.as_bytes())?;
        }
        protect(&folder)?;
        // The working directory is still the one under the new mount.
        Ok(rustix::process::chdir(&*folder)?)
    };
    // SAFETY: `enter` only makes system calls. It allocates nothing and takes no lock.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, enter) };
}

#[allow(unsafe_code)]
fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only a table of descriptors that is unshared can harm other threads.
    Ok(unsafe { unshare_unsafe(namespaces) }?)
}

/// Mounts a folder over itself, read-only. The calling thread must be in a new mount namespace.
fn protect(folder: &CStr) -> io::Result<()> {
    // The host's later mounts still show here, and this one does not show there.
    mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount_bind_recursive(folder, folder)?;
    // A user namespace may not drop the flags that the mount has.
    let had = rustix::fs::statvfs(folder)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::RDONLY;
    flags.set(MountFlags::NOSUID, had.contains(StatVfsMountFlags::NOSUID));
    flags.set(MountFlags::NODEV, had.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, had.contains(StatVfsMountFlags::NOEXEC));
    Ok(mount_remount(folder, flags, c"")?)
}
