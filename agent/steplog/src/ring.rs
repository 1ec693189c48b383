//! Entries in the order that they came, in segments, of which the oldest is dropped first.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use levada_proto::RunId;
use levada_system::stored;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::losses::{Loss, Losses};
use crate::run_set::RunSet;
use crate::segment::{self, HEADER, runs_after};

const SEGMENT_BYTES: u64 = 512 << 10;
/// A quiet node's segment is closed after this part of the age limit, so that it can expire.
const SEGMENTS_AN_AGE: u32 = 8;
/// While the disk is this many segments behind, new entries are dropped.
const MAX_UNWRITTEN: usize = 64;

/// An entry's place in a ring. It rises with each entry, also across restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub segment: u64,
    pub offset: u64,
}

pub(crate) struct Ring {
    dir: Option<PathBuf>,
    max_bytes: u64,
    max_age: Duration,
    state: Mutex<State>,
    /// True if the last write failed. The lock is held throughout `maintain`.
    is_failing: Mutex<bool>,
}

#[derive(Default)]
struct State {
    /// The segments, oldest first. Only the last can be open.
    segments: VecDeque<Segment>,
    bytes: u64,
    last_number: u64,
    /// The number of segments that are closed, and not yet on disk.
    unwritten: usize,
    /// The dropped segments whose files are yet to be deleted.
    dropped: Vec<u64>,
    /// The segments in `dropped` that were never read, so that their runs are not yet in `losses`.
    unread: Vec<u64>,
    losses: Losses,
}

struct Segment {
    /// When the segment was opened, in microseconds since 1970. It names the file.
    number: u64,
    length: u64,
    /// The segment's bytes. None once it is closed and on disk.
    held: Option<Arc<Vec<u8>>>,
    written: usize,
    closed_at: Option<SystemTime>,
    /// The runs with entries in the segment. None for a segment of an earlier start, until it is
    /// first read.
    runs: Option<RunSet>,
}

impl Ring {
    pub fn in_memory(max_bytes: u64, max_age: Duration) -> Self {
        Self { dir: None, max_bytes, max_age, state: Mutex::default(), is_failing: false.into() }
    }

    pub fn on_disk(dir: PathBuf, max_bytes: u64, max_age: Duration) -> io::Result<Self> {
        let segments = match list(&dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            listed => listed.map_err(stored::at("read", &dir))?,
        };
        let mut state = State {
            bytes: segments.iter().map(|segment| segment.length).sum(),
            last_number: segments.last().map_or(0, |segment| segment.number),
            segments: segments.into(),
            losses: Losses::load(&dir).map_err(stored::at("read", &dir))?,
            ..State::default()
        };
        state.drop_while(|state, _| state.bytes > max_bytes);
        Ok(Self { dir: Some(dir), state: state.into(), ..Self::in_memory(max_bytes, max_age) })
    }

    pub fn is_on(&self) -> bool {
        self.max_bytes > 0
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    pub fn append(&self, run: RunId, entry: &impl Serialize) {
        let state = &mut *self.state.lock();
        if state.segments.back().is_none_or(|last| last.closed_at.is_some()) {
            if !self.is_on() {
                return;
            } else if state.unwritten >= MAX_UNWRITTEN {
                return state.losses.note(run, Loss::Disk);
            }
            state.open();
        }
        let Some(Segment { length, held: Some(held), runs: Some(runs), .. }) =
            state.segments.back_mut()
        else {
            unreachable!("an open segment is in memory")
        };
        let bytes = Arc::make_mut(held);
        segment::append(bytes, run, entry);
        runs.insert(run);
        state.bytes += bytes.len() as u64 - std::mem::replace(length, bytes.len() as u64);
        if *length >= SEGMENT_BYTES.min(self.max_bytes / 8) {
            self.close_last(state);
        }
        self.make_room(state);
    }

    /// Appends a large entry as a segment of its own, which is built before the lock is taken. Such
    /// entries must not share a ring with those of `append`.
    pub fn append_alone(&self, run: RunId, entry: &impl Serialize) -> Position {
        let mut bytes = HEADER.to_vec();
        segment::append(&mut bytes, run, entry);
        bytes.shrink_to_fit();
        let (length, state) = (bytes.len() as u64, &mut *self.state.lock());
        state.open();
        let last = state.segments.back_mut().expect("it was just opened");
        (last.length, last.held) = (length, Some(bytes.into()));
        last.runs = Some(RunSet::from_iter([run]));
        state.bytes += length;
        self.close_last(state);
        self.make_room(state);
        Position { segment: state.last_number, offset: length }
    }

    fn make_room(&self, state: &mut State) {
        state.drop_while(|state, _| state.bytes > self.max_bytes);
        if self.dir.is_none() {
            state.dropped.clear();
        }
    }

    /// Returns true if the segment with that position has not been dropped.
    pub fn has(&self, position: Position) -> bool {
        self.state.lock().find(position.segment).is_some()
    }

    /// Returns the entry at a position, if it is still there and is of that run. Blocks.
    pub fn get<T: DeserializeOwned>(&self, run: RunId, position: Position) -> Option<T> {
        let held = self.state.lock().find(position.segment)?.held.clone();
        let bytes = held.or_else(|| self.load(position.segment))?;
        let (.., entry) = segment::entries(&bytes)
            .find(|(offset, of, _)| *offset as u64 == position.offset && *of == run)?;
        segment::decode(&bytes, entry)
    }

    fn close_last(&self, state: &mut State) {
        if let Some(last) = state.segments.back_mut() {
            last.closed_at = Some(SystemTime::now());
            last.held.iter_mut().filter_map(Arc::get_mut).for_each(Vec::shrink_to_fit);
            state.unwritten += usize::from(self.dir.is_some());
        }
    }

    /// Passes the run's entries after `after` to `take`, in order. Blocks.
    pub fn read<T: DeserializeOwned>(
        &self,
        run: RunId,
        after: Position,
        take: &mut impl FnMut(Position, T) -> ControlFlow<()>,
    ) {
        let may_hold = |segment: &&Segment| {
            after < Position { segment: segment.number, offset: segment.length }
                && segment.runs.as_ref().is_none_or(|runs| runs.contains(run))
        };
        let wanted = |segment: &Segment| (segment.number, segment.held.clone());
        let segments: Vec<_> =
            self.state.lock().segments.iter().filter(may_hold).map(wanted).collect();
        for (number, held) in segments {
            let Some(bytes) = held.or_else(|| self.load(number)) else { continue };
            for (offset, _, entry) in segment::entries(&bytes).filter(|entry| entry.1 == run) {
                let position = Position { segment: number, offset: offset as u64 };
                let entry = (position > after).then(|| segment::decode(&bytes, entry)).flatten();
                if entry.is_some_and(|entry| take(position, entry).is_break()) {
                    return;
                }
            }
        }
    }

    /// Reads a segment's file. Returns None if the segment has been dropped meanwhile, or could not
    /// be written.
    fn load(&self, number: u64) -> Option<Arc<Vec<u8>>> {
        let bytes = fs::read(file(self.dir.as_ref()?, number)).ok()?;
        if self.state.lock().find(number)?.runs.is_none() {
            let runs = runs_after(&bytes, 0);
            self.state.lock().find(number)?.runs = Some(runs);
        }
        Some(Arc::new(bytes))
    }

    pub fn note_loss(&self, run: RunId, loss: Loss) {
        self.state.lock().losses.note(run, loss);
    }

    /// Returns why entries of the run are missing. Blocks.
    pub fn losses(&self, run: RunId) -> Vec<Loss> {
        self.note_unread();
        self.state.lock().losses.of(run)
    }

    /// Reads the dropped segments of an earlier start, to learn which runs have lost entries.
    /// Blocks.
    fn note_unread(&self) {
        let Some(dir) = &self.dir else { return };
        let unread = self.state.lock().unread.clone();
        for number in unread {
            let runs = runs_after(&fs::read(file(dir, number)).unwrap_or_default(), 0);
            let state = &mut *self.state.lock();
            state.losses.note_all(&runs, Loss::Retention);
            state.unread.retain(|other| *other != number);
        }
    }

    pub fn needs_maintenance(&self) -> bool {
        let state = self.state.lock();
        let has_unwritten =
            |last: &Segment| last.held.is_some() && (last.written as u64) < last.length;
        state.unwritten > 0
            || !state.dropped.is_empty()
            || self.dir.is_some() && state.losses.is_unsaved
            || state.segments.front().is_some_and(|first| self.has_expired(first))
            || (state.segments.back()).is_some_and(|last| {
                self.is_stale(last) || self.dir.is_some() && has_unwritten(last)
            })
    }

    fn has_expired(&self, segment: &Segment) -> bool {
        segment.closed_at.is_some_and(|at| at.elapsed().is_ok_and(|age| age > self.max_age))
    }

    fn is_stale(&self, segment: &Segment) -> bool {
        let opened_at = UNIX_EPOCH + Duration::from_micros(segment.number);
        segment.closed_at.is_none()
            && opened_at.elapsed().is_ok_and(|age| age > self.max_age / SEGMENTS_AN_AGE)
    }

    /// Writes what is new, and deletes what is old. Blocks.
    pub fn maintain(&self) {
        let mut is_failing = self.is_failing.lock();
        let (dropped, held): (_, Vec<u64>) = {
            let state = &mut *self.state.lock();
            if state.segments.back().is_some_and(|last| self.is_stale(last)) {
                self.close_last(state);
            }
            state.drop_while(|_, first| self.has_expired(first));
            let held = state.segments.iter().filter(|segment| segment.held.is_some());
            let held = held.map(|segment| segment.number).collect();
            (std::mem::take(&mut state.dropped), held)
        };
        let Some(dir) = &self.dir else { return };
        // A loss is saved before its segment is deleted. On a full disk that fails, and is tried
        // again.
        self.note_unread();
        self.save_losses(dir);
        dropped.into_iter().for_each(|number| _ = fs::remove_file(file(dir, number)));
        for number in held {
            let failure = self.write(dir, number).err();
            if let Some(error) = failure.as_ref().filter(|_| !*is_failing) {
                tracing::warn!("records of runs are being lost: {error}");
            }
            *is_failing = failure.is_some();
        }
    }

    fn save_losses(&self, dir: &Path) {
        let unsaved = {
            let losses = &mut self.state.lock().losses;
            std::mem::take(&mut losses.is_unsaved).then(|| losses.clone())
        };
        if unsaved.is_some_and(|losses| losses.save(dir).is_err()) {
            self.state.lock().losses.is_unsaved = true;
        }
    }

    /// Writes a segment's new bytes to its file. An open segment is tried again after a failure,
    /// but a closed one is not held for ever.
    fn write(&self, dir: &Path, number: u64) -> io::Result<()> {
        let unwritten = |segment: &mut Segment| {
            let (held, is_closed) = (segment.held.as_ref()?, segment.closed_at.is_some());
            // An open segment is not shared, or its next entry would have to copy it.
            let tail = match is_closed && segment.written == 0 {
                true => held.clone(),
                false => held[segment.written..].to_vec().into(),
            };
            Some((segment.written, tail, is_closed))
        };
        let Some((offset, tail, is_closed)) = self.state.lock().find(number).and_then(unwritten)
        else {
            return Ok(());
        };
        let path = file(dir, number);
        let write = || {
            fs::create_dir_all(dir)?;
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            file.write_all_at(&tail, offset as u64)
        };
        let outcome = write().map_err(stored::at("write", &path));
        let state = &mut *self.state.lock();
        if let Some(segment) = state.find(number) {
            segment.written += if outcome.is_ok() { tail.len() } else { 0 };
            if is_closed {
                let lost = segment.held.take().filter(|_| outcome.is_err());
                lost.inspect(|bytes| state.losses.note_all(&runs_after(bytes, offset), Loss::Disk));
                state.unwritten -= 1;
            }
        }
        outcome
    }
}

impl State {
    fn open(&mut self) {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        self.last_number = now.max(self.last_number + 1);
        self.segments.push_back(Segment {
            number: self.last_number,
            length: 0,
            held: Some(Arc::new(HEADER.to_vec())),
            written: 0,
            closed_at: None,
            runs: Some(RunSet::default()),
        });
    }

    fn find(&mut self, number: u64) -> Option<&mut Segment> {
        let index = self.segments.binary_search_by_key(&number, |segment| segment.number).ok()?;
        self.segments.get_mut(index)
    }

    fn drop_while(&mut self, is_due: impl Fn(&Self, &Segment) -> bool) {
        while self.segments.front().is_some_and(|first| is_due(self, first))
            && let Some(Segment { number, length, held, closed_at, runs, .. }) =
                self.segments.pop_front()
        {
            self.bytes -= length;
            self.unwritten = self.unwritten.saturating_sub(held.and(closed_at).is_some().into());
            self.dropped.push(number);
            match runs {
                Some(runs) => self.losses.note_all(&runs, Loss::Retention),
                None => self.unread.push(number),
            }
        }
    }
}

fn file(dir: &Path, number: u64) -> PathBuf {
    dir.join(number.to_string())
}

fn list(dir: &Path) -> io::Result<Vec<Segment>> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if let Some(number) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
            let about = entry.metadata()?;
            let (length, closed_at) = (about.len(), Some(about.modified()?));
            segments.push(Segment {
                number,
                length,
                held: None,
                written: 0,
                closed_at,
                runs: None,
            });
        }
    }
    segments.sort_by_key(|segment| segment.number);
    Ok(segments)
}
