//! A model of the runs' tables in the database. `tests/database.rs` holds it and the real ones to the
//! same behaviour.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use levada_home::database::{
    Claim, Commit, Condition, Content, Fence, Found, Lookup, Loss, Renewal, SlotChange, Standing,
    TERM_LEASE, imported_place,
};
use levada_home::queues::Turns;
use levada_home::{Filter, Head, Queue, WhenFull};
use levada_journal::Slot;
use levada_proto::{NodeId, RunId, TermId};
use tokio::time::Instant;

#[derive(Default)]
pub struct Tables {
    /// A planted fault: a term that has ended can still commit.
    pub has_broken_fence: bool,
    terms: BTreeMap<TermId, Term>,
    runs: BTreeMap<RunId, Row>,
    chunks: BTreeMap<i64, BTreeMap<u32, Vec<u8>>>,
    moved_in: BTreeSet<NodeId>,
    last_place: i64,
}

struct Term {
    node: NodeId,
    /// None once it has ended.
    expires_at: Option<Instant>,
    takes_over: bool,
    batch: u64,
    /// The answer to that batch.
    refused: Vec<usize>,
    claimed: Vec<(RunId, Head)>,
}

struct Row {
    holder: Holder,
    head: Head,
    /// Its place in its queue.
    place: i64,
    slots: BTreeMap<Slot, Bytes>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    /// It has ended.
    Nobody,
    Released,
    Term(TermId),
    Importer(NodeId),
}

impl Tables {
    pub fn begin_term(&mut self, id: TermId, node: NodeId) {
        let (expires_at, refused, claimed) =
            (Some(Instant::now() + TERM_LEASE), Vec::new(), Vec::new());
        self.terms.entry(id).or_insert(Term {
            node,
            expires_at,
            takes_over: false,
            batch: 0,
            refused,
            claimed,
        });
    }

    /// Sets when a term's lease runs out, unless it has ended.
    pub fn set_expiry(&mut self, id: TermId, at: Instant) {
        self.terms
            .get_mut(&id)
            .and_then(|term| term.expires_at.as_mut())
            .into_iter()
            .for_each(|expiry| *expiry = at);
    }

    pub fn is_live(&self, id: TermId) -> bool {
        self.terms.get(&id).is_some_and(|term| term.expires_at.is_some())
    }

    pub fn renew(&mut self, id: TermId, Renewal { takes_over, ends_others }: Renewal) -> Standing {
        let (now, is_live) = (Instant::now(), self.is_live(id));
        for (its, term) in self.terms.iter_mut().filter(|_| is_live) {
            if *its == id {
                term.expires_at = term.expires_at.max(Some(now + TERM_LEASE));
                term.takes_over = takes_over;
            }
            term.expires_at.take_if(|at| ends_others && *at < now);
        }
        let has_orphans = self.runs.values().any(|row| self.is_vacant(row.holder));
        Standing { is_live, last_batch: self.terms.get(&id).map(|term| term.batch), has_orphans }
    }

    /// Returns true if the batch is the term's next, and false if it has been applied.
    fn advance(&mut self, Fence { term, batch }: Fence) -> Result<bool, Loss> {
        let term = self
            .terms
            .get_mut(&term)
            .filter(|term| term.batch + 1 >= batch)
            .ok_or(Loss::Rewound)?;
        if term.expires_at.is_none() && !self.has_broken_fence {
            return Err(Loss::Replaced);
        }
        let is_next = term.batch + 1 == batch;
        term.batch = term.batch.max(batch);
        Ok(is_next)
    }

    pub fn commit(&mut self, fence: Fence, commits: &[Commit]) -> Result<Vec<usize>, Loss> {
        if self.advance(fence)? {
            let refused =
                (0..commits.len()).filter(|at| !self.apply(fence.term, &commits[*at])).collect();
            self.terms.get_mut(&fence.term).unwrap().refused = refused;
        }
        Ok(self.terms[&fence.term].refused.clone())
    }

    fn apply(&mut self, term: TermId, Commit { run, condition, head, changes }: &Commit) -> bool {
        let importer = Holder::Importer(self.terms[&term].node);
        let is_unfinished =
            head.as_ref().is_some_and(|head| head.ended.is_none() && !head.is_key_only);
        let next = match condition {
            Condition::Release => Some(Holder::Released),
            Condition::Import { is_whole } if is_unfinished || !is_whole => Some(importer),
            _ if is_unfinished => Some(Holder::Term(term)),
            _ => head.as_ref().map(|_| Holder::Nobody),
        };
        let is_key_taken = head
            .as_ref()
            .and_then(|head| Some((head, head.key.as_ref()?)))
            .is_some_and(|(head, key)| {
                self.find(Lookup::Key { workflow: &head.workflow, key: &key.text }).is_some()
            });
        let entry = head.as_ref().filter(|_| is_unfinished).and_then(|head| head.entry.as_ref());
        if let Some(Queue { name, limit, when_full: WhenFull::Skip }) = entry.map(|it| &it.queue)
            && condition.begins_run()
            && self.queue(name).iter().filter(|(id, _)| id != run).count() >= *limit as usize
        {
            return false;
        }
        let was_in_queue =
            entry.is_some_and(|entry| self.queue(&entry.queue.name).contains(&(*run, entry.id)));
        let holds = match (self.runs.get(run), condition, head) {
            (None, Condition::New | Condition::Import { .. }, Some(head)) if !is_key_taken => {
                self.runs.insert(
                    *run,
                    Row {
                        holder: Holder::Nobody,
                        head: head.clone(),
                        place: 0,
                        slots: BTreeMap::new(),
                    },
                );
                true
            }
            (None, ..) => false,
            (Some(row), Condition::Import { .. }, _) => row.holder == importer,
            (Some(row), Condition::Ended(redrives), _) => {
                row.holder == Holder::Nobody && row.head.redrives == *redrives
            }
            (Some(row), ..) => row.holder == Holder::Term(term) || !self.is_live(term),
        };
        let Some(row) = self.runs.get_mut(run).filter(|_| holds) else { return false };
        row.holder = next.unwrap_or(row.holder);
        if let Some(head) = head.as_ref().filter(|_| entry.is_some() && !was_in_queue) {
            self.last_place += 1;
            let is_import = matches!(condition, Condition::Import { .. });
            row.place = if is_import { imported_place(head) } else { self.last_place };
        }
        head.iter().for_each(|head| row.head = head.clone());
        for change in changes.iter().cloned() {
            match change {
                SlotChange::Put(slot, Content::Inline(bytes)) => _ = row.slots.insert(slot, bytes),
                SlotChange::Put(slot, Content::Uploaded { value, length }) => {
                    let bytes = Bytes::from_iter(self.chunks[&value].values().flatten().copied());
                    assert_eq!(bytes.len() as u64, length);
                    row.slots.insert(slot, bytes);
                }
                SlotChange::Move { from, to } => {
                    let moved = row.slots.remove(&from);
                    row.slots.extend(moved.map(|bytes| (to, bytes)));
                }
                SlotChange::Clear(slot) => _ = row.slots.remove(&slot),
                SlotChange::ClearFrom(slot) => _ = row.slots.split_off(&slot),
            }
        }
        true
    }

    pub fn claim(&mut self, fence: Fence, claim: Claim) -> Result<Vec<(RunId, Head)>, Loss> {
        if self.advance(fence)? {
            let node = self.terms[&fence.term].node;
            let ids = match claim {
                Claim::Share(most) => self.orphans(most, self.share_of(fence.term)),
                Claim::Any(most) => self.orphans(most, (0, 1)),
                Claim::Journal => {
                    self.moved_in.insert(node);
                    self.runs
                        .iter()
                        .filter(|(_, row)| row.holder == Holder::Importer(node))
                        .map(|(id, _)| *id)
                        .collect()
                }
            };
            let take = |id| {
                let row = self.runs.get_mut(&id).unwrap();
                row.holder = Holder::Term(fence.term);
                (id, row.head.clone())
            };
            self.terms.get_mut(&fence.term).unwrap().claimed = ids.into_iter().map(take).collect();
        }
        Ok(self.terms[&fence.term].claimed.clone())
    }

    /// Returns the term's rank among those that take over, and their number.
    fn share_of(&self, own: TermId) -> (u64, u64) {
        let is_willing = |term: &Term| term.takes_over && term.expires_at > Some(Instant::now());
        let others = self.terms.iter().filter(|(id, term)| **id != own && is_willing(term));
        (others.clone().filter(|(id, _)| **id < own).count() as u64, others.count() as u64 + 1)
    }

    /// Lists up to `most` runs without a home, and their descendants.
    fn orphans(&self, most: u32, (rank, homes): (u64, u64)) -> Vec<RunId> {
        let parent_beside = |row: &Row| {
            let parent = row.head.parent.as_ref()?.run;
            self.runs.get(&parent).filter(|its| its.holder == row.holder).map(|_| parent)
        };
        let vacant = self.runs.iter().filter(|(_, row)| self.is_vacant(row.holder));
        let roots = vacant
            .clone()
            .filter(|(id, row)| parent_beside(row).is_none() && id.nonce % homes == rank);
        let (mut ids, mut next) = (Vec::from_iter(roots.map(|(id, _)| *id).take(most as usize)), 0);
        while let Some(&parent) = ids.get(next) {
            ids.extend(
                vacant
                    .clone()
                    .filter(|(_, row)| parent_beside(row) == Some(parent))
                    .map(|(id, _)| *id),
            );
            next += 1;
        }
        ids
    }

    fn is_vacant(&self, holder: Holder) -> bool {
        holder == Holder::Released || matches!(holder, Holder::Term(term) if !self.is_live(term))
    }

    pub fn upload(&mut self, value: i64, number: u32, chunk: &[u8]) {
        self.chunks.entry(value).or_default().insert(number, chunk.to_vec());
    }

    pub fn read(&self, run: RunId, slot: &Slot) -> Option<Bytes> {
        self.runs.get(&run)?.slots.get(slot).cloned()
    }

    pub fn slots(&self, run: RunId, first: &Slot, limit: usize) -> Vec<Slot> {
        let slots = self.runs.get(&run).into_iter().flat_map(|row| row.slots.range(first..));
        slots.map(|(slot, _)| slot.clone()).take(limit).collect()
    }

    pub fn find(&self, lookup: Lookup<'_>) -> Option<Found> {
        let filter = match lookup {
            Lookup::Id(id) => return self.runs.get(&id).map(|row| self.found(id, row)),
            Lookup::Key { workflow, key } => Filter {
                workflow: Some(workflow.into()),
                key: Some(key.into()),
                ..Filter::default()
            },
            Lookup::Child { parent, .. } => Filter { parent: Some(parent), ..Filter::default() },
        };
        self.list(&filter, usize::MAX).into_iter().find(|found| match lookup {
            Lookup::Child { name, .. } => {
                found.head.parent.as_ref().is_some_and(|it| *it.key.text == *name)
            }
            _ => true,
        })
    }

    pub fn list(&self, filter: &Filter, limit: usize) -> Vec<Found> {
        let rows =
            self.runs.iter().filter(|(id, row)| filter.passes(**id, &row.head, row.head.status()));
        let mut found = Vec::from_iter(rows.map(|(id, row)| self.found(*id, row)));
        found.sort_by_key(|found| std::cmp::Reverse((found.head.created_at, found.id)));
        found.truncate(limit);
        found
    }

    /// Lists a queue's runs in their order, each with its entry.
    fn queue(&self, name: &str) -> Vec<(RunId, u64)> {
        let unfinished =
            self.runs.iter().filter(|(_, row)| row.head.ended.is_none() && !row.head.is_key_only);
        let mut entries = Vec::from_iter(unfinished.filter_map(|(id, row)| {
            let entry = row.head.entry.as_ref().filter(|entry| *entry.queue.name == *name)?;
            Some((row.place, *id, entry.id))
        }));
        entries.sort_unstable();
        entries.into_iter().map(|(_, id, entry)| (id, entry)).collect()
    }

    pub fn turns(&self, Queue { name, limit, when_full }: &Queue) -> Turns {
        let entries = self.queue(name).into_iter().map(|(_, entry)| entry);
        let replaced = entries.clone().rev().skip(*limit as usize);
        Turns {
            due: entries.take(*limit as usize).collect(),
            replaced: replaced.filter(|_| *when_full == WhenFull::Replace).collect(),
        }
    }

    fn found(&self, id: RunId, row: &Row) -> Found {
        let home = match row.holder {
            Holder::Term(term) if self.is_live(term) => Some(self.terms[&term].node),
            _ => None,
        };
        Found { id, head: row.head.clone(), home }
    }

    pub fn has_moved_in(&self, node: NodeId) -> bool {
        self.moved_in.contains(&node)
    }

    pub fn have_all_ended(&self) -> bool {
        self.runs.values().all(|row| row.holder == Holder::Nobody)
    }
}
