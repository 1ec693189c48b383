//! Moves a v1 memory limit, so that the OOM killer is never on while the limit is lowered.

use std::io;
use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::controller::NOT_LOWERED;
use crate::file::ControlFile;

/// One cgroup's hard limit and its OOM killer.
///
/// The limit on memory and swap together stays full. Lowered too, it would be hit first, and
/// `memory.failcnt` would miss that.
pub(super) struct Limit {
    pub full_bytes: u64,
    /// `full_bytes` as text, so that `restore` allocates nothing.
    full_text: String,
    bytes: ControlFile,
    oom: ControlFile,
    hits: ControlFile,
    /// `lower` holds this for writing. Whoever else turns the killer on only tries it for reading,
    /// and so never waits. It is `std`'s, whose unlocking takes no other lock.
    lowering: RwLock<()>,
    /// `memory.failcnt` when it was last read, or `NOT_LOWERED`.
    hits_seen: AtomicU64,
    /// True if the limit has been hit since it was lowered.
    was_hit: AtomicBool,
    /// True if a lowered limit has been hit since the last `take_refused`.
    refused: AtomicBool,
}

impl Limit {
    pub fn open(dir: &Path) -> io::Result<Limit> {
        let bytes = ControlFile::to_read_and_write(dir, "memory.limit_in_bytes")?;
        let full_bytes = bytes.number()?;
        let limit = Limit {
            full_bytes,
            full_text: full_bytes.to_string(),
            bytes,
            oom: ControlFile::to_read_and_write(dir, "memory.oom_control")?,
            hits: ControlFile::to_read(dir, "memory.failcnt")?,
            lowering: RwLock::new(()),
            hits_seen: NOT_LOWERED.into(),
            was_hit: false.into(),
            refused: false.into(),
        };
        // A cgroup inherits this from its parent.
        limit.set_killer(true)?;
        Ok(limit)
    }

    pub fn lower(&self, bytes: u64) -> io::Result<()> {
        let _lowering = self.lowering.write();
        let (was_full, hits) = (!self.is_lowered(), self.hits.number()?);
        self.set_killer(false)?;
        // Counting begins before the limit falls, so that no hit is missed.
        if was_full {
            self.was_hit.store(false, SeqCst);
            self.hits_seen.store(hits, SeqCst);
        }
        let lowered = self.bytes.set(bytes);
        if lowered.is_err() && was_full {
            self.hits_seen.store(NOT_LOWERED, SeqCst);
            self.set_killer(true)?;
        }
        lowered
    }

    /// Goes back to the full limit. Returns true if the lowered one had been hit.
    pub fn restore(&self) -> io::Result<bool> {
        let Ok(_not_lowering) = self.lowering.try_read() else {
            // `lower` may write its limit after this one, so the killer has to stay off.
            return self.bytes.write(&self.full_text).map(|()| false);
        };
        if self.is_lowered() {
            self.bytes.write(&self.full_text)?;
            self.note_hits();
        }
        self.set_killer(true)?;
        self.hits_seen.store(NOT_LOWERED, SeqCst);
        Ok(self.was_hit.swap(false, SeqCst))
    }

    /// Wakes the page faults that wait for memory, unless the limit has been lowered again. In that
    /// case they set off the new limit's warning.
    pub fn wake_faults(&self) {
        if let Ok(_not_lowering) = self.lowering.try_read()
            && !self.is_lowered()
        {
            _ = self.set_killer(true);
        }
    }

    /// Returns true if the limit is lowered, and has been hit since then.
    pub fn was_hit(&self) -> bool {
        self.note_hits();
        self.is_lowered() && self.was_hit.load(SeqCst)
    }

    pub fn take_refused(&self) -> bool {
        self.note_hits();
        self.refused.swap(false, SeqCst)
    }

    pub fn oom_kills(&self) -> io::Result<u64> {
        self.oom.field("oom_kill")
    }

    fn is_lowered(&self) -> bool {
        self.hits_seen.load(SeqCst) != NOT_LOWERED
    }

    /// Sets the flags if a lowered limit has been hit since the last look. In doubt it was: that
    /// costs a second run of a call, where the opposite could pass a wrong result.
    fn note_hits(&self) {
        let seen = self.hits_seen.load(SeqCst);
        if seen == NOT_LOWERED {
            return;
        }
        let hits = self.hits.number().ok();
        if hits != Some(seen) {
            // The flags come first, so that a thread that sees the new count sees them too.
            self.was_hit.store(true, SeqCst);
            self.refused.store(true, SeqCst);
            _ = self.hits_seen.compare_exchange(seen, hits.unwrap_or(seen), SeqCst, SeqCst);
        }
    }

    /// Turns the OOM killer on or off. Turning it on also wakes whatever waits, even if it was on.
    fn set_killer(&self, on: bool) -> io::Result<()> {
        self.oom.write(if on { "0" } else { "1" })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::Limit;

    /// Plain files stand in for the cgroup's. Both limits have three digits, as a write does not truncate.
    #[test]
    fn a_restore_in_the_middle_of_a_lowering_raises_the_limit_and_leaves_the_killer_off() {
        let dir = tempfile::tempdir().unwrap();
        let file = |name| dir.path().join(format!("memory.{name}"));
        for (name, text) in [("limit_in_bytes", "900"), ("oom_control", "1"), ("failcnt", "0")] {
            fs::write(file(name), text).unwrap();
        }
        let state = || {
            ["limit_in_bytes", "oom_control"].map(|name| fs::read_to_string(file(name)).unwrap())
        };
        let limit = Limit::open(dir.path()).unwrap();
        limit.lower(100).unwrap();
        assert_eq!(state(), ["100", "1"]);
        fs::write(file("failcnt"), "1").unwrap();

        let lowering = limit.lowering.write();
        limit.restore().unwrap();
        limit.wake_faults();
        assert_eq!(state(), ["900", "1"]);
        drop(lowering);

        assert!(limit.restore().unwrap(), "the hit was forgotten");
        assert_eq!(state(), ["900", "0"]);
        assert_eq!([limit.take_refused(), limit.take_refused()], [true, false]);
    }
}
