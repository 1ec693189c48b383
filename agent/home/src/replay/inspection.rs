//! Finds one step's result in a run's records, and works out its arguments from them. It changes
//! nothing, so the run may be under way.

use bytes::Bytes;
use levada_engine::step_key;
use levada_journal::{Change, Slot};
use levada_proto::{Blob, Durability, Failure, FailureKind, OpId, Value};
use levada_system::blocking_if_large;
use levada_workflow::{BodyId, Graph, OpKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::focus::{Focus, OnRecord};
use super::layout;
use super::stored::Stored;
use super::subject::{Read, Subject, unreadable};
use super::walk::{Position, Purpose, Walk};
use crate::home::Home;
use crate::host::Host;
use crate::payload;
use crate::reading::unread;
use crate::run::Run;

/// The most bytes of bundled records that an inspection holds in memory.
const MAX_BUNDLED_BYTES: usize = 128 << 20;
/// How the key of each bundle begins.
const BUNDLE: &str = "!bundle";

impl<H: Host> Home<H> {
    /// Loads a run's version. An error says why it will never load.
    pub async fn version_of(&self, run: &Run) -> Result<H::Version, String> {
        self.host.load(&run.head.version).await
    }

    /// Returns what is on record of the step with that label, in that item of each `foreach` and
    /// that iteration of each `loop` around it. `version` and `input` are the run's.
    pub async fn inspect(
        &self,
        run: &Run,
        (version, input): (&H::Version, &Value),
        (label, items, iterations): (&str, &[u32], &[u32]),
    ) -> Result<OnRecord, String> {
        let graph = &H::workflow(version).graph;
        let is_step = |kind: &OpKind| kind.waits_at_home() || matches!(kind, OpKind::Call(_));
        let op = graph.ops().find(|(_, op)| op.label == label && is_step(&op.kind));
        let Some((op, _)) = op.filter(|_| run.head.durability != Durability::None) else {
            return Ok(OnRecord::default());
        };
        let slots = &self.slots(run.id, None);
        let subject = Subject { home: self, id: run.id, slots, head: &run.head, version, input };
        let focus = Focus { op, items, iterations, bundled: FxHashMap::default(), found: None };
        Box::pin(subject.inspect(focus)).await.map_err(|failure| failure.message)
    }
}

impl<H: Host> Subject<'_, H> {
    async fn inspect(&self, mut focus: Focus<'_>) -> Read<OnRecord> {
        let listed =
            self.slots.list(Slot::Input, |_| true).await.map_err(|error| unread(&error))?;
        let (mut slots, mut held_bytes) = (Vec::new(), 0);
        let needed = needed_labels(self.graph(), focus.op);
        for slot in listed {
            tokio::task::coop::consume_budget().await;
            if !matches!(&slot, Slot::Step(key) if key.starts_with(BUNDLE)) {
                slots.push(slot);
                continue;
            }
            for (key, bytes) in self.read_bundle(slot).await? {
                slots.push(Slot::Step(key.as_str().into()));
                if key.split('.').next().is_some_and(|label| needed.contains(label)) {
                    held_bytes += bytes.len();
                    focus.bundled.insert(key, bytes);
                }
            }
            if held_bytes > MAX_BUNDLED_BYTES {
                let message = "the run has too many records to look through";
                return Err(Failure::new(FailureKind::Failed, message));
            }
        }
        let stored = Stored::new(self.graph(), slots).await;
        let mut walk = Walk::new(self, &stored, Purpose::Recovery).focused_on(focus);
        walk.walk().await?;
        Ok(walk.focus.and_then(|focus| focus.found).unwrap_or_default())
    }

    /// Returns the key of each record in a bundle, with the bytes that its own slot would have.
    async fn read_bundle(&self, slot: Slot) -> Read<Vec<(String, Bytes)>> {
        let bytes = self.slots.read(slot).await.map_err(|error| unread(&error))?;
        let Some(bytes) = bytes else { return Ok(Vec::new()) };
        let record = |change| {
            let Change::Put(Slot::Step(key), pieces) = change else { return None };
            let pieces = Vec::from_iter(pieces.iter().filter_map(|piece| piece.contents().ok()));
            Some((String::from(key), pieces.concat().into()))
        };
        // Splitting a bundle costs several times what copying it would.
        let records = blocking_if_large(bytes.len() as u64 * 8, move || {
            payload::unbundle(bytes).map(|puts| puts.into_iter().filter_map(record).collect())
        });
        records.await.map_err(|error| unread(&error))
    }
}

/// Returns the labels of the steps whose values a walk to `op` may read.
fn needed_labels(graph: &Graph, op: OpId) -> FxHashSet<&str> {
    let decides = layout::control_flow_ops(graph, Some(op));
    let needed = graph.ops().filter(|(id, _)| *id == op || decides[id.index()]);
    needed.map(|(_, op)| op.label.as_str()).collect()
}

impl<H: Host> Walk<'_, H> {
    /// Reads the value under a key, which in an inspection may still be in a bundle.
    pub async fn read_record(&self, key: &str) -> Read<Value> {
        let Some(bytes) = self.focus.as_ref().and_then(|focus| focus.bundled.get(key)) else {
            return self.subject.read(key).await;
        };
        let value =
            payload::read_value(bytes.clone(), |piece| std::future::ready(Blob::Heap(piece)));
        value.await.map_err(|_| unreadable(key))
    }

    /// Takes the step's arguments and result, if it is the one that is looked for.
    pub async fn inspect_step(&mut self, op: OpId, position: &Position) -> Read<()> {
        let is_wanted = self.focus.as_ref().is_some_and(|focus| {
            focus.op == op && {
                let (items, iterations) = self.graph.items_and_iterations(op, &position.scope);
                *items == *focus.items && *iterations == *focus.iterations
            }
        });
        if !is_wanted {
            return Ok(());
        }
        let arguments = match &self.graph.op(op).kind {
            _ if self.reads_omitted(op) => None,
            OpKind::Call(levada_workflow::Call { arguments: formula, .. })
            | OpKind::Child { input: formula, .. } => {
                self.evaluate(formula, position, &Value::Null, false).await
            }
            _ => None,
        };
        let key = step_key(self.graph, op, &position.scope);
        let result = match self.stored.has(&key) {
            true => Some(self.read_record(&key).await?),
            false => None,
        };
        if let Some(focus) = &mut self.focus {
            focus.found = Some(OnRecord { arguments, result });
        }
        Ok(())
    }

    /// Returns the item of this `foreach` in which the step that is looked for lies, if it lies in
    /// one.
    pub fn item_in_focus(&self, foreach: OpId, position: &Position) -> Option<u32> {
        let focus = self.focus.as_ref()?;
        self.graph.blocks_around(focus.op).find(|block| *block == foreach)?;
        let (items, iterations) = self.graph.items_and_iterations(foreach, &position.scope);
        let is_on_the_way =
            focus.items.starts_with(&items) && focus.iterations.starts_with(&iterations);
        focus.items.get(items.len()).copied().filter(|_| is_on_the_way)
    }

    pub fn has_focus_in(&self, body: BodyId) -> bool {
        self.focus.as_ref().is_some_and(|it| layout::ops_in(self.graph, body).contains(&it.op))
    }

    pub fn has_found(&self) -> bool {
        self.focus.as_ref().is_some_and(|focus| focus.found.is_some())
    }
}
