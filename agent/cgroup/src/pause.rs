//! Tells how far a pause by `SIGSTOP` has got, and what it has done to system calls.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::process::Pid;

use crate::contents::processes;

const READS: [libc::c_long; 5] =
    [libc::SYS_read, libc::SYS_readv, libc::SYS_pread64, libc::SYS_preadv, libc::SYS_preadv2];

/// What a pause has done to the system calls that were under way. A later one is worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Paused {
    /// They have ended or will go on, as far as a program can tell.
    Cleanly,
    /// A read from a device such as `/dev/zero` may have come back short. Few programs check for
    /// that, as they do with a pipe or a socket.
    InARead,
    /// A thread is still running.
    NotYet,
}

pub(crate) fn inspect(dir: &Path) -> Paused {
    let threads = |pid: Pid| fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid()));
    let threads = processes(dir).into_iter().flat_map(threads).flatten().flatten();
    threads.map(|thread| inspect_thread(&thread.path())).max().unwrap_or(Paused::Cleanly)
}

fn inspect_thread(thread: &Path) -> Paused {
    let Ok(call) = fs::read_to_string(thread.join("syscall")) else {
        return if thread.exists() { Paused::InARead } else { Paused::Cleanly };
    };
    let mut fields = call.split_whitespace();
    let Some(Ok(number)) = fields.next().map(str::parse) else { return Paused::NotYet };
    let fd = fields.next().and_then(|fd| u32::from_str_radix(fd.strip_prefix("0x")?, 16).ok());
    let file = fd.and_then(|fd| fs::metadata(thread.join(format!("fd/{fd}"))).ok());
    let is_device = file.is_some_and(|file| file.file_type().is_char_device());
    match number == libc::SYS_getrandom || READS.contains(&number) && is_device {
        true => Paused::InARead,
        false => Paused::Cleanly,
    }
}
