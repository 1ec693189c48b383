//! The audit log. Without a database it is lines of JSON in two files, of which the older is dropped
//! when the newer is full.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use levada_proto::audit::Entry;
use levada_system::{blocking, stored};
use parking_lot::Mutex;

use crate::tables::AuditTable;

const OLDER: &str = "older.jsonl";
const NEWER: &str = "newer.jsonl";
const FILE_BYTES: u64 = 32 << 20;

#[derive(Clone)]
pub(crate) enum AuditLog {
    /// The lock is taken only on blocking threads.
    Files(Arc<Mutex<PathBuf>>),
    Database(AuditTable),
}

impl AuditLog {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&dir).map_err(stored::at("create", &dir))?;
        Ok(Self::Files(Arc::new(dir.into())))
    }

    /// Records a change that has been made. If that fails, the daemon's own log gets it.
    pub async fn record(&self, entry: Entry) {
        if let Err(error) = self.append(vec![entry.clone()]).await {
            tracing::error!("the audit log lacks {entry:?}: {error}");
        }
    }

    pub async fn append(&self, entries: Vec<Entry>) -> io::Result<()> {
        match self.clone() {
            Self::Files(dir) => blocking(move || append(&dir.lock(), &entries, FILE_BYTES)).await,
            Self::Database(table) => table.append(&entries).await,
        }
    }

    /// Returns the wanted entries from `since` on, newest first. Past `enough` it may stop.
    pub async fn read(
        &self,
        since: SystemTime,
        enough: usize,
        is_wanted: impl Fn(&Entry) -> bool + Send + 'static,
    ) -> io::Result<Vec<Entry>> {
        let dir = match self {
            Self::Files(dir) => dir.clone(),
            Self::Database(table) => return table.read(since, enough, is_wanted).await,
        };
        blocking(move || {
            // The files are read without the lock, so that no change waits for that.
            let files = open_all(&dir.lock())?;
            read(files, |entry| entry.at >= since && is_wanted(entry))
        })
        .await
    }
}

fn append(dir: &Path, entries: &[Entry], file_bytes: u64) -> io::Result<()> {
    let path = dir.join(NEWER);
    if path.metadata().is_ok_and(|file| file.len() >= file_bytes) {
        fs::rename(&path, dir.join(OLDER))?;
    }
    // Each line begins with its line end, so one that a crash has cut short spoils no other.
    let mut lines = Vec::new();
    for entry in entries {
        lines.push(b'\n');
        serde_json::to_writer(&mut lines, entry)?;
    }
    let mut file = File::options().append(true).create(true).mode(0o600).open(&path)?;
    file.write_all(&lines)?;
    file.sync_data()?;
    File::open(dir)?.sync_all()
}

fn open_all(dir: &Path) -> io::Result<Vec<File>> {
    [OLDER, NEWER]
        .map(|name| dir.join(name))
        .iter()
        .filter(|path| path.exists())
        .map(File::open)
        .collect()
}

fn read(files: Vec<File>, is_wanted: impl Fn(&Entry) -> bool) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for file in files {
        for line in BufReader::new(file).split(b'\n') {
            entries.extend(serde_json::from_slice(&line?).ok().filter(&is_wanted));
        }
    }
    // An agent sends an entry again if the answer to it was lost.
    entries.sort_by(|a: &Entry, b| (b.at, &b.target).cmp(&(a.at, &a.target)));
    entries.dedup_by(|a, b| (a.at, &a.target) == (b.at, &b.target));
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use levada_proto::{Role, Token};

    use super::*;

    fn targets(dir: &Path) -> Vec<u32> {
        read(open_all(dir).unwrap(), |_| true)
            .unwrap()
            .iter()
            .map(|entry| entry.target.parse().unwrap())
            .collect()
    }

    #[test]
    fn a_torn_line_or_a_repeat_changes_nothing_else_and_the_oldest_entries_make_room() {
        let dir = tempfile::tempdir().unwrap();
        let entry = |number| [Token::new("t", Role::Admin).entry("cancel", number, None)];
        let first = entry(0);
        append(dir.path(), &first, 1000).unwrap();
        let mut file = File::options().append(true).open(dir.path().join(NEWER)).unwrap();
        file.write_all(b"\n{\"at\":").unwrap();
        [entry(1), first].iter().for_each(|entry| append(dir.path(), entry, 1000).unwrap());
        assert_eq!(targets(dir.path()), [1, 0]);

        (2..100).for_each(|number| append(dir.path(), &entry(number), 1000).unwrap());
        let kept = targets(dir.path());
        assert!((6..20).contains(&kept.len()), "{kept:?}");
        assert_eq!(kept, Vec::from_iter((0..100).rev().take(kept.len())));
    }
}
