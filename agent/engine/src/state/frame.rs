//! What a node remembers of a run: a frame for each open body, with its counts and values.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_proto::offload::Enlistment;
use levada_proto::peer::{FailureToken, RunContext};
use levada_proto::{Durability, Failure, Mark, NodeId, OpId, Scope, Value};
use levada_workflow::{BodyId, OpKind};
use rustc_hash::FxHashMap;

use super::blocks::Block;
use super::ready::Ready;
use crate::routes::Routes;
use crate::types::{CallId, OpEnd, Place};

/// This node's state for one epoch of a run.
pub(crate) struct Run {
    pub context: RunContext,
    pub routes: Arc<Routes>,
    frames: FxHashMap<(BodyId, Scope), Frame>,
    pub ready: Ready,
    /// The open calls, sorted by scope so that a cancellation finds those in its scope at once.
    pub calls: BTreeSet<(Scope, CallId)>,
    /// The number of open calls that are sleeps, waits or child runs, which the home carries out.
    pub waits: u32,
    /// The failure with which the run is to end. Set only at the home.
    pub unwind: Option<Arc<Failure>>,
    /// The number of items of this node's `foreach` blocks that have begun and not ended.
    pub open_items: u32,
    /// True once the home has asked the nodes for their records. Set only at the home.
    pub is_collected: bool,
    /// The number of records that each node has sent. Kept only at the home.
    pub records_heard: BTreeMap<NodeId, u64>,
    /// The helpers that this node has asked for, each with the answer if it has come.
    pub helpers: BTreeMap<NodeId, Option<Enlistment>>,
    /// The helpers that any node may have used. Kept only at the home.
    pub enlisted: BTreeSet<NodeId>,
    /// This node's ids of the guest calls, by their owners and serials.
    pub guests: BTreeMap<(NodeId, u64), CallId>,
}

/// The state of one open body in one scope.
struct Frame {
    /// One slot for each op of the body.
    slots: Box<[Slot]>,
    /// The number of ops' ends that this node has yet to see. The frame is dropped when this is
    /// zero and no cancellation is on its way.
    ends_to_see: u32,
    /// Why the body's steps must stop. Set only for a part of a `try`.
    cancellation: Option<Arc<Failure>>,
    is_cancellation_sent: bool,
}

/// The state of one op in a frame.
#[derive(Default)]
pub(crate) struct Slot {
    waits: u32,
    readers: u32,
    ended: bool,
    value: Value,
    /// Why the op has no value or, until it has ended, why it will not run.
    pub failure_token: Option<FailureToken>,
    /// Ops of inner bodies that would be ready, had this value arrived.
    parked: Vec<Place>,
    pub block: Option<Box<Block>>,
}

impl Run {
    pub fn new(context: RunContext, routes: Arc<Routes>) -> Self {
        Self {
            context,
            routes,
            frames: FxHashMap::default(),
            ready: Ready::default(),
            calls: BTreeSet::new(),
            waits: 0,
            unwind: None,
            open_items: 0,
            is_collected: false,
            records_heard: BTreeMap::new(),
            helpers: BTreeMap::new(),
            enlisted: BTreeSet::new(),
            guests: BTreeMap::new(),
        }
    }

    pub fn writes_behind(&self) -> bool {
        self.context.durability == Durability::Run
    }

    pub fn drop_frames(&mut self) {
        self.frames.clear();
        self.ready = Ready::default();
    }

    pub fn frame_count(&self) -> usize {
        self.frames.len()
    }

    /// Returns an op's slot, and creates its frame if needed. `scope` may be that of an op further
    /// in.
    pub fn slot(&mut self, op: OpId, scope: &[u32]) -> &mut Slot {
        let position = self.routes.graph().op(op).position;
        &mut self.frame(op, scope).slots[position]
    }

    /// Returns a block's state, or None unless the block is under way here.
    pub fn block(&mut self, Place { op, scope, .. }: &Place) -> Option<&mut Block> {
        let (key, position) = (self.key(*op, scope), self.routes.graph().op(*op).position);
        self.frames.get_mut(&key)?.slots[position].block.as_deref_mut()
    }

    /// Returns why the op must stop, if a cancellation has reached it. A cancellation from outside
    /// a `finally` does not reach the ops inside.
    pub fn cancellation(&self, Place { op, scope, .. }: &Place) -> Option<Arc<Failure>> {
        let graph = self.routes.graph();
        for guard in graph.guards(*op).map(|guard| graph.body(guard)) {
            let frame = self.frames.get(&self.key(guard.start(), scope));
            let cancellation = frame.and_then(|frame| frame.cancellation.clone());
            if cancellation.is_some() || guard.is_finally {
                return cancellation;
            }
        }
        None
    }

    pub fn set_cancellation(&mut self, finish: &Place, reason: Arc<Failure>) {
        let frame = self.frame(finish.op, &finish.scope);
        frame.cancellation = Some(reason);
        if frame.ends_to_see == 0 {
            self.frames.remove(&self.key(finish.op, &finish.scope));
        }
    }

    /// True in a replay of a workflow with a `finally` or an `on_failure`. The replay must get to
    /// the `finally` blocks that are due, so a cancellation stops only what is not on record.
    pub fn is_catching_up(&self) -> bool {
        self.context.replays && self.routes.graph().outer_try().is_some()
    }

    /// Returns the value of an op that has ended and still has readers here.
    pub fn value(&self, op: OpId, scope: &[u32]) -> Value {
        let frame = &self.frames[&self.key(op, scope)];
        frame.slots[self.routes.graph().op(op).position].value.clone()
    }

    /// True if all values that the op reads from outer bodies have arrived. If one is still on its
    /// way, `place` becomes ready again when it comes.
    pub fn has_captures(&mut self, routes: &Routes, place: &Place) -> bool {
        routes.of(place.op, &place.scope).captures.iter().all(|captured| {
            let slot = self.slot(*captured, &place.scope);
            if !slot.ended {
                slot.parked.push(place.clone());
            }
            slot.ended
        })
    }

    /// Lets go of the values that `place` has now read.
    pub fn finish_reading(&mut self, routes: &Routes, place: &Place) {
        for read in &routes.of(place.op, &place.scope).reads {
            self.slot(*read, &place.scope).release();
        }
    }

    /// Counts an op's end, and adds the ops that it makes ready.
    pub fn record_end(&mut self, routes: &Routes, place: &Place, end: OpEnd, cause: Mark) {
        let position = |op: OpId| routes.graph().op(op).position;
        let route = routes.of(place.op, &place.scope);
        let key = self.key(place.op, &place.scope);
        let frame = self.frames.entry(key).or_insert_with_key(|key| Frame::new(routes, key));
        let slot = &mut frame.slots[position(place.op)];
        if std::mem::replace(&mut slot.ended, true) {
            return;
        }
        (slot.block, slot.failure_token) = (None, end.as_ref().err().cloned());
        let failure_token = slot.failure_token.clone();
        if slot.readers > 0 {
            slot.value = end.unwrap_or_default();
        }
        slot.parked.drain(..).for_each(|parked| self.ready.push(parked, cause));
        for kept in &route.keeps {
            frame.slots[position(*kept)].release();
        }
        for &op in &route.successors {
            let slot = &mut frame.slots[position(op)];
            if failure_token.is_some()
                && !matches!(slot.failure_token, Some(FailureToken::Failed(_)))
            {
                slot.failure_token.clone_from(&failure_token);
            }
            slot.waits -= 1;
            if slot.waits == 0 {
                self.ready.push(Place { op, ..place.clone() }, cause);
            }
        }
        frame.is_cancellation_sent |= failure_token.is_some()
            && matches!(routes.graph().op(place.op).kind, OpKind::Finish(_));
        frame.ends_to_see -= 1;
        if frame.ends_to_see == 0 && (!frame.is_cancellation_sent || frame.cancellation.is_some()) {
            self.frames.remove(&self.key(place.op, &place.scope));
        }
    }

    fn key(&self, op: OpId, scope: &[u32]) -> (BodyId, Scope) {
        let graph = self.routes.graph();
        let body = graph.op(op).body;
        (body, Scope::from_slice(&scope[..graph.body(body).depth]))
    }

    fn frame(&mut self, op: OpId, scope: &[u32]) -> &mut Frame {
        let key = self.key(op, scope);
        self.frames.entry(key).or_insert_with_key(|key| Frame::new(&self.routes, key))
    }
}

impl Frame {
    fn new(routes: &Routes, (body, scope): &(BodyId, Scope)) -> Self {
        let slots = routes.graph().body(*body).ops.iter().map(|op| {
            let route = routes.of(*op, scope);
            Slot { waits: route.waits, readers: route.readers, ..Slot::default() }
        });
        let ends_to_see = routes.ends_seen(*body, scope);
        Self {
            slots: slots.collect(),
            ends_to_see,
            cancellation: None,
            is_cancellation_sent: false,
        }
    }
}

impl Slot {
    fn release(&mut self) {
        self.readers -= 1;
        if self.readers == 0 {
            self.value = Value::Null;
        }
    }
}
