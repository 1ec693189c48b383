//! A set of runs that stays small, because runs with neighbouring serials share one entry.

use levada_proto::{NodeId, RunId};
use serde::{Deserialize, Serialize};

/// Names 64 consecutive runs of one home. The blocks of one home sort oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Block {
    pub home: NodeId,
    boot: u64,
    index: u64,
}

impl Block {
    pub fn of(RunId { home, boot, serial, .. }: RunId) -> Self {
        Self { home, boot, index: serial / 64 }
    }
}

/// Sorted blocks, each with one bit for each of its runs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RunSet(Vec<(Block, u64)>);

impl RunSet {
    pub fn blocks(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, run: RunId) -> bool {
        self.position(Block::of(run)).is_ok_and(|index| self.0[index].1 & bit(run) != 0)
    }

    pub fn insert(&mut self, run: RunId) {
        self.insert_bits(Block::of(run), bit(run));
    }

    pub fn insert_all(&mut self, other: &Self) {
        other.0.iter().for_each(|(block, bits)| self.insert_bits(*block, *bits));
    }

    /// Removes the older half of the blocks of the home that has most, and returns the last of
    /// those.
    pub fn remove_oldest(&mut self) -> Option<Block> {
        let largest = self.0.chunk_by(|a, b| a.0.home == b.0.home).max_by_key(|all| all.len())?;
        let (start, count) = (self.position(largest[0].0).ok()?, largest.len().div_ceil(2));
        self.0.drain(start..start + count).next_back().map(|(block, _)| block)
    }

    fn insert_bits(&mut self, block: Block, bits: u64) {
        match self.position(block) {
            Ok(index) => self.0[index].1 |= bits,
            Err(index) => self.0.insert(index, (block, bits)),
        }
    }

    fn position(&self, block: Block) -> Result<usize, usize> {
        self.0.binary_search_by_key(&block, |(block, _)| *block)
    }
}

impl FromIterator<RunId> for RunSet {
    fn from_iter<I: IntoIterator<Item = RunId>>(runs: I) -> Self {
        let mut set = Self::default();
        runs.into_iter().for_each(|run| set.insert(run));
        set
    }
}

fn bit(run: RunId) -> u64 {
    1 << (run.serial % 64)
}
