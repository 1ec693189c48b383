//! Keeps instances' temporary folders within their `disk`, and off the room that the agent needs.
//!
//! A thread reads the file system's free space, which costs a microsecond. It measures a folder
//! only when so much space has gone that the folder could be over its limit.

mod usage;

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{fs, thread};

use usage::{Disk, Usage};

use crate::{Exit, Launch, Signaller};

/// The speed at which instances are taken to write at most, in bytes a second.
const FASTEST_WRITING: f64 = 8e9;
/// Making a file takes at least as long as writing this much.
const BYTES_A_FILE: u64 = 16 << 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The shortest pause near an instance's own `disk`, and near a full disk.
const PAUSE_NEAR_LIMIT: Duration = Duration::from_millis(10);
const PAUSE_NEAR_FULL: Duration = Duration::from_millis(2);
/// How long the space of a killed instance's folder may take to come back.
const TIME_TO_FREE: Duration = Duration::from_secs(1);
/// How often all folders are measured on a disk in use. Space that one frees can hide what another
/// takes.
const MEASURE_ALL_EVERY: Duration = Duration::from_secs(5);
/// A folder that holds no more than this is never blamed for a full disk.
const HARMLESS: Usage = Usage { bytes: 1 << 20, files: 1000 };

/// Watches the temporary folders of a runtime's instances. Its thread starts with the first.
#[derive(Default)]
pub(crate) struct DiskGuard(OnceLock<mpsc::Sender<Weak<TmpFolder>>>);

/// One instance's temporary folder. It is watched until this is dropped.
pub(crate) struct TmpFolder {
    path: PathBuf,
    limit_bytes: Option<u64>,
    instance: Arc<Signaller>,
    /// Why the guard killed the instance, if it did.
    pub verdict: OnceLock<Exit>,
}

impl DiskGuard {
    pub fn watch(&self, launch: &Launch, instance: Arc<Signaller>) -> Arc<TmpFolder> {
        let (path, limit_bytes) = (launch.tmp_dir(), launch.disk_bytes);
        let folder = Arc::new(TmpFolder { path, limit_bytes, instance, verdict: OnceLock::new() });
        let arrivals = self.0.get_or_init(|| {
            let (sender, arrivals) = mpsc::channel();
            thread::spawn(move || guard(&arrivals));
            sender
        });
        _ = arrivals.send(Arc::downgrade(&folder));
        folder
    }
}

impl TmpFolder {
    /// Says why a folder of this size is too large, if it is. Without a `disk`, it may hold as much
    /// as is still spare, which is half of what was spare without it.
    fn judge(&self, used: Usage, spare: Usage) -> Option<Exit> {
        let share =
            if self.limit_bytes.is_some() && spare.bytes > 0 { u64::MAX } else { spare.bytes };
        if let Some(limit_bytes) = self.limit_bytes.filter(|limit| used.bytes > *limit) {
            Some(Exit::OverDisk { limit_bytes })
        } else if used.bytes > share.max(HARMLESS.bytes)
            || used.files > spare.files.max(HARMLESS.files)
        {
            Some(Exit::FilledDisk { bytes: used.bytes, files: used.files })
        } else {
            None
        }
    }

    /// Kills the instance, and frees its folder before any other is judged by the space left.
    fn end(&self, verdict: Exit) {
        _ = self.verdict.set(verdict);
        self.instance.kill();
        self.instance.has_ended(LONGEST_PAUSE);
        _ = fs::remove_dir_all(&self.path);
    }
}

/// Runs the guard's thread, until its runtime is dropped.
fn guard(arrivals: &mpsc::Receiver<Weak<TmpFolder>>) {
    let (mut watch, mut pause) = (Watch::default(), Duration::MAX);
    loop {
        match arrivals.recv_timeout(pause) {
            Ok(folder) => watch.folders.push((folder, None)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        pause = watch.look();
    }
}

#[derive(Default)]
struct Watch {
    /// Each folder with the most that it can hold by now: what it was measured to hold, and all the
    /// space that has gone since.
    folders: Vec<(Weak<TmpFolder>, Option<Usage>)>,
    /// The free space at the last look.
    free: Usage,
    /// When all folders were last measured, and the free bytes then.
    measured: Option<(Instant, u64)>,
    /// When an instance was last killed, and what its folder held.
    killed: Option<(Instant, Usage)>,
}

impl Watch {
    /// Ends the largest folder's instance among those that are too large. Returns the time until
    /// the next look.
    fn look(&mut self) -> Duration {
        let is_live = |folder: &Arc<TmpFolder>| folder.verdict.get().is_none();
        self.folders.retain(|(folder, _)| folder.upgrade().is_some_and(|it| is_live(&it)));
        let read = |(folder, _): &(Weak<TmpFolder>, _)| Disk::of(&folder.upgrade()?.path);
        let Some(Disk { free, mut spare }) = self.folders.iter().find_map(read) else {
            return if self.folders.is_empty() { Duration::MAX } else { LONGEST_PAUSE };
        };
        // The others are not blamed for space that is on its way back.
        let is_owed = |held: Usage| spare.bytes < held.bytes / 2 || spare.files < held.files / 2;
        self.killed.take_if(|(at, held)| at.elapsed() > TIME_TO_FREE || !is_owed(*held));
        let half = |(_, held): (_, Usage)| Usage { bytes: held.bytes / 2, files: held.files / 2 };
        let owed = self.killed.map(half).unwrap_or_default();
        (spare.bytes, spare.files) = (spare.bytes.max(owed.bytes), spare.files.max(owed.files));
        let gone = std::mem::replace(&mut self.free, free).less(free);
        let is_due =
            |(at, bytes): (Instant, u64)| at.elapsed() > MEASURE_ALL_EVERY && bytes != free.bytes;
        if self.measured.is_none_or(is_due) {
            self.measured = Some((Instant::now(), free.bytes));
            self.folders.iter_mut().for_each(|(_, most)| *most = None);
        }
        let room = free.bytes.min(free.files.saturating_mul(BYTES_A_FILE));
        let mut pause = time_to_write(room).max(PAUSE_NEAR_FULL);
        let mut too_large = Vec::new();
        for (folder, most) in &mut self.folders {
            let Some(folder) = folder.upgrade() else { continue };
            let bound = most.map(|most| most.plus(gone));
            let bound = bound.filter(|usage| folder.judge(*usage, spare).is_none());
            let most_files = || {
                let now = Disk::of(&folder.path).map_or(u64::MAX, |disk| disk.spare.files);
                spare.files = spare.files.min(now.max(owed.files));
                spare.files
            };
            let measure = || Usage::of(&folder.path, folder.instance.pid(), most_files);
            let used = *most.insert(bound.unwrap_or_else(measure));
            if let Some(limit) = folder.limit_bytes {
                pause = pause
                    .min(time_to_write(limit.saturating_sub(used.bytes)).max(PAUSE_NEAR_LIMIT));
            }
            if folder.judge(used, spare).is_some() {
                too_large.push((used, folder));
            }
        }
        let size = |used: Usage| used.bytes.max(used.files.saturating_mul(BYTES_A_FILE));
        let Some((used, folder)) = too_large.into_iter().max_by_key(|(used, _)| size(*used)) else {
            return pause;
        };
        // Another folder may have been emptied while these were measured.
        let now = Disk::of(&folder.path).map_or(spare, |disk| disk.spare);
        let spare = Usage { bytes: spare.bytes.max(now.bytes), files: spare.files.max(now.files) };
        if let Some(verdict) = folder.judge(used, spare) {
            folder.end(verdict);
            self.killed = Some((Instant::now(), used));
        }
        // A measurement that stopped early is no upper bound.
        self.folders.iter_mut().for_each(|(_, most)| *most = None);
        PAUSE_NEAR_FULL
    }
}

fn time_to_write(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / FASTEST_WRITING).min(LONGEST_PAUSE)
}
