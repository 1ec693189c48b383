//! Remembers which runs have had entries dropped, and why, so that a reader can be told.
//!
//! Its file is a header, a CRC-32, and `Losses` in postcard.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use levada_proto::{NodeId, RunId};
use serde::{Deserialize, Serialize};

use crate::run_set::{Block, RunSet};

const FILE: &str = "dropped";
const HEADER: &[u8] = b"levada dropped 1\n";

/// The most blocks of runs that are remembered for each reason. That is at least this many runs,
/// and about a million if they are consecutive.
pub(crate) const MAX_BLOCKS: usize = 16_384;

/// Why a node lacks some of a run's steps or lines. It is stored by position, so add only at the
/// end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Loss {
    /// The run went past what a node keeps of one run.
    RunLimit,
    /// An instance printed too quickly.
    RateLimit,
    /// The entries were the oldest, and past the node's limit on size or age.
    Retention,
    /// The disk refused the entries, or was too far behind.
    Disk,
    /// The node is set to keep none.
    Disabled,
    /// The run is so old that the node no longer knows whether it dropped any.
    Unknown,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Losses {
    runs: BTreeMap<Loss, RunSet>,
    /// For each home, the newest block that was removed to stay within `MAX_BLOCKS`.
    forgotten: BTreeMap<NodeId, Block>,
    #[serde(skip)]
    pub is_unsaved: bool,
}

impl Losses {
    pub fn of(&self, run: RunId) -> Vec<Loss> {
        let known = self.runs.iter().filter(|(_, runs)| runs.contains(run));
        let mut losses: Vec<Loss> = known.map(|(loss, _)| *loss).collect();
        let is_forgotten = self.forgotten.get(&run.home).is_some_and(|up| Block::of(run) <= *up);
        if losses.is_empty() && is_forgotten {
            losses.push(Loss::Unknown);
        }
        losses
    }

    pub fn note(&mut self, run: RunId, loss: Loss) {
        if !self.runs.get(&loss).is_some_and(|runs| runs.contains(run)) {
            self.note_all(&RunSet::from_iter([run]), loss);
        }
    }

    pub fn note_all(&mut self, runs: &RunSet, loss: Loss) {
        let known = self.runs.entry(loss).or_default();
        known.insert_all(runs);
        while known.blocks() > MAX_BLOCKS
            && let Some(block) = known.remove_oldest()
        {
            let forgotten = self.forgotten.entry(block.home).or_insert(block);
            *forgotten = block.max(*forgotten);
        }
        self.is_unsaved = true;
    }

    /// Loads the losses from `dir`. A damaged file is passed over, since it must not keep the agent
    /// from starting.
    pub fn load(dir: &Path) -> io::Result<Self> {
        let path = dir.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            bytes => bytes?,
        };
        let decode = || {
            let (checksum, body) = bytes.strip_prefix(HEADER)?.split_first_chunk()?;
            let is_whole = crc32fast::hash(body) == u32::from_le_bytes(*checksum);
            postcard::from_bytes(body).ok().filter(|_| is_whole)
        };
        Ok(decode().unwrap_or_else(|| {
            let path = path.display();
            tracing::warn!("{path} is damaged, so older runs cannot say if records were dropped");
            Self::default()
        }))
    }

    /// Replaces the file whole. Like the segments, it is not synced.
    pub fn save(&self, dir: &Path) -> io::Result<()> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        let draft = dir.join(FILE).with_extension("new");
        fs::create_dir_all(dir)?;
        fs::write(&draft, [HEADER, &crc32fast::hash(&body).to_le_bytes(), &body].concat())?;
        fs::rename(draft, dir.join(FILE))
    }
}
