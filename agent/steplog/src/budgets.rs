//! How much each run has recorded. A node is not told when another's run ends, so runs that have
//! been quiet for long are forgotten.

use levada_proto::RunId;
use rustc_hash::FxHashMap;

/// A run is remembered until at least this many others have recorded something.
const GENERATION: usize = 3500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Budget {
    Left,
    /// This entry is the first that does not fit.
    JustSpent,
    Spent,
}

#[derive(Default)]
pub(crate) struct RunBudgets {
    young: FxHashMap<RunId, u64>,
    old: FxHashMap<RunId, u64>,
}

impl RunBudgets {
    pub fn spend(&mut self, run: RunId, amount: u64, limit: u64) -> Budget {
        if self.young.len() == GENERATION {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        let spent = self.young.entry(run).or_insert_with(|| *self.old.get(&run).unwrap_or(&0));
        let before = std::mem::replace(spent, *spent + amount);
        match (before <= limit, *spent <= limit) {
            (_, true) => Budget::Left,
            (true, _) => Budget::JustSpent,
            _ => Budget::Spent,
        }
    }
}
