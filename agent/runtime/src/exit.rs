use std::fmt;

use rustix::process::Signal;

/// How an instance ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The kernel killed it at its memory limit.
    OutOfMemory,
    /// The agent killed it, as its temporary folder outgrew its `disk`.
    OverDisk {
        limit_bytes: u64,
    },
    /// The agent killed it, as its temporary folder held more than the node could spare.
    FilledDisk {
        bytes: u64,
        files: u64,
    },
    Unknown,
}

const SIGNAL_NAMES: [(Signal, &str); 14] = [
    (Signal::ABORT, "SIGABRT"),
    (Signal::ALARM, "SIGALRM"),
    (Signal::BUS, "SIGBUS"),
    (Signal::FPE, "SIGFPE"),
    (Signal::HUP, "SIGHUP"),
    (Signal::ILL, "SIGILL"),
    (Signal::INT, "SIGINT"),
    (Signal::KILL, "SIGKILL"),
    (Signal::PIPE, "SIGPIPE"),
    (Signal::QUIT, "SIGQUIT"),
    (Signal::SEGV, "SIGSEGV"),
    (Signal::SYS, "SIGSYS"),
    (Signal::TERM, "SIGTERM"),
    (Signal::TRAP, "SIGTRAP"),
];

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Exit::Code(code) => write!(f, "exited with status {code}"),
            Exit::Signal(number) => {
                write!(f, "was killed by signal {number}")?;
                match SIGNAL_NAMES.iter().find(|(signal, _)| signal.as_raw() == number) {
                    Some((_, name)) => write!(f, " ({name})"),
                    None => Ok(()),
                }
            }
            Exit::OutOfMemory => f.write_str("ran out of memory"),
            Exit::OverDisk { limit_bytes } => {
                let mib = limit_bytes.div_ceil(1 << 20);
                write!(f, "put more than its `disk` of {mib} MiB in its temporary folder")
            }
            Exit::FilledDisk { files: u64::MAX, .. } => {
                f.write_str("made a path of over 4 KiB in its temporary folder")
            }
            Exit::FilledDisk { bytes, files } => write!(
                f,
                "put {} MiB in {files} file(s) in its temporary folder, which is more than the \
                 node's disk can spare",
                bytes >> 20
            ),
            Exit::Unknown => f.write_str("ended for an unknown reason"),
        }
    }
}
