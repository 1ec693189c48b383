//! What holds when containerd fails, or when a function or a client means harm.

mod confinement;
mod connections;
mod disk;
mod frames;
mod limits;
mod network;
mod outages;
mod uploads;

use crate::harness::{User, status_kib};

/// The one process of this user's whose command line has that in it.
#[track_caller]
fn pid_of(user: &User, part_of_command: &str) -> i32 {
    let [pid] = user.pids_of(part_of_command)[..] else { panic!("not one `{part_of_command}`") };
    pid
}

/// Fails if the process's memory has risen by more than that at any moment since it was made.
struct MemoryCap {
    pid: i32,
    most_kib: usize,
}

impl MemoryCap {
    fn above_peak(pid: i32, mib: usize) -> Self {
        Self { pid, most_kib: status_kib(pid, "VmHWM") + (mib << 10) }
    }

    #[track_caller]
    fn assert_held(&self, after: &str) {
        let (peak, most) = (status_kib(self.pid, "VmHWM"), self.most_kib);
        assert!(peak <= most, "after {after}, the peak is {peak} KiB, not {most} at most");
    }
}

/// A tar with its names as given, which a builder would refuse or tidy.
struct Tar(tar::Builder<Vec<u8>>);

impl Tar {
    /// Of the workflow `app`.
    fn with(yaml: &str) -> Self {
        let empty = Self(tar::Builder::new(Vec::new()));
        empty.file("levada.yaml", &format!("name: app\n{yaml}"))
    }

    fn file(self, name: &str, contents: &str) -> Self {
        self.entry(tar::EntryType::Regular, name, "", contents)
    }

    fn entry(mut self, kind: tar::EntryType, name: &str, target: &str, contents: &str) -> Self {
        let mut header = tar::Header::new_gnu();
        for (text, long) in
            [(name, tar::EntryType::GNULongName), (target, tar::EntryType::GNULongLink)]
        {
            if text.len() > 99 || text.contains('\0') {
                self = self.entry(long, "././@LongLink", "", text);
            }
        }
        let fields = header.as_old_mut();
        for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, target)] {
            field.iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
        }
        header.set_entry_type(kind);
        header.set_size(contents.len() as u64);
        header.set_mode(0o6777);
        header.set_cksum();
        self.0.append(&header, contents.as_bytes()).unwrap();
        self
    }

    fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}
