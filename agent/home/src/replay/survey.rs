//! What a run did on one version, in terms that hold for another.

use std::collections::VecDeque;
use std::sync::Arc;

use levada_engine::Progress;
use levada_proto::Scope;
use rustc_hash::{FxHashMap, FxHashSet};

use super::digest::Digest;
use super::stored::Content;

/// A step's name (see `layout::names`), and its item or iteration in each `foreach` and `loop`
/// around it.
pub(super) type Address = (Arc<str>, Scope);

#[derive(Default)]
pub(super) struct Survey {
    pub steps: FxHashMap<Address, Seen<Step>>,
    pub tries: FxHashMap<Address, Seen<Try>>,
    /// The digests of the items of each `foreach`.
    pub lists: FxHashMap<Address, Arc<Vec<Option<Digest>>>>,
    /// The items and iterations that have records inside, each under its block's name.
    pub recorded: FxHashSet<Address>,
}

/// What a survey has found of a step or a `try`.
pub(super) struct Seen<T> {
    pub what: T,
    /// The innermost enclosing `try` whose handler has begun. The work is good only inside that
    /// block.
    pub handled_by: Option<Arc<str>>,
}

pub(super) struct Step {
    /// The digest of the step's function and arguments.
    pub digest: Digest,
    pub past: Past,
}

/// What is on record of a call, a wait, a sleep or a child run that was reached.
#[derive(Clone, Default)]
pub(super) struct Past {
    /// The key of its value, or of a sleep's deadline.
    pub value: Option<String>,
    /// The key of the record which says that its value was left out.
    pub omitted: Option<String>,
    /// The id under which it may have begun.
    pub id: Option<Content>,
}

pub(super) struct Try {
    pub progress: Progress,
    /// The signature of all steps that were met in the parts that are over.
    pub signature: u64,
}

/// What an item of a list was in an earlier list, by its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Match {
    Same(u32),
    /// The item's value is new, and the earlier item at its index has gone from the list.
    Replaces(u32),
    New,
}

impl Match {
    pub fn index(self) -> Option<u32> {
        if let Self::Same(index) | Self::Replaces(index) = self { Some(index) } else { None }
    }
}

pub(super) fn match_items(items: &[Option<Digest>], earlier: &[Option<Digest>]) -> Vec<Match> {
    let mut free: FxHashMap<Digest, VecDeque<u32>> = FxHashMap::default();
    for (digest, index) in earlier.iter().zip(0..) {
        digest.inspect(|digest| free.entry(*digest).or_default().push_back(index));
    }
    let by_value: Vec<Option<u32>> =
        items.iter().map(|digest| free.get_mut(digest.as_ref()?)?.pop_front()).collect();
    let left: FxHashSet<u32> = free.into_values().flatten().collect();
    let or_by_index = |(found, index)| match found {
        Some(earlier) => Match::Same(earlier),
        None if left.contains(&index) => Match::Replaces(index),
        None => Match::New,
    };
    by_value.into_iter().zip(0..).map(or_by_index).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matched(items: &str, earlier: &str) -> Vec<Match> {
        let digests = |text: &str| Vec::from_iter(text.bytes().map(|byte| Some([byte; 32])));
        match_items(&digests(items), &digests(earlier))
    }

    #[test]
    fn each_earlier_item_is_found_once_by_its_value_or_else_by_its_place() {
        assert_eq!(matched("cab", "abc"), [2, 0, 1].map(Match::Same));
        assert_eq!(matched("aaa", "aba"), [Match::Same(0), Match::Same(2), Match::New]);
        assert_eq!(matched("xaz", "abc"), [Match::New, Match::Same(0), Match::Replaces(2)]);
    }
}
