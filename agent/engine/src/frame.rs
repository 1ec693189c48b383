//! What a node remembers of a run: a frame for each open body, with its counts and values.

use std::sync::Arc;

use levada_proto::peer::Ticket;
use levada_proto::{OpId, Scope, Value};
use levada_workflow::BodyId;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::routes::Routes;
use crate::{CallId, Place};

/// One epoch of it.
pub(crate) struct Run {
    pub ticket: Ticket,
    pub routes: Arc<Routes>,
    frames: FxHashMap<(BodyId, Scope), Frame>,
    pub calls: FxHashSet<CallId>,
    /// Items of this node's `foreach` blocks that have begun and not ended.
    pub open_items: u32,
}

struct Frame {
    /// One for each op of the body.
    slots: Box<[Slot]>,
    /// The frame is dropped when this reaches zero.
    ends_to_see: u32,
}

#[derive(Default)]
pub(crate) struct Slot {
    waits: u32,
    readers: u32,
    ended: bool,
    value: Value,
    /// Ops of inner bodies that would be ready, had this value arrived.
    parked: Vec<Place>,
    pub fan: Option<Box<Fan>>,
}

/// A `foreach` under way: a window over its list.
pub(crate) struct Fan {
    /// A list, unpacked.
    pub items: Value,
    /// One for each item that has begun.
    pub results: Vec<Value>,
    pub open: u32,
}

impl Run {
    pub fn new(ticket: Ticket, routes: Arc<Routes>) -> Self {
        Self {
            ticket,
            routes,
            frames: FxHashMap::default(),
            calls: FxHashSet::default(),
            open_items: 0,
        }
    }

    pub fn frame_count(&self) -> usize {
        self.frames.len()
    }

    /// `scope` may be that of an op further in.
    pub fn slot(&mut self, op: OpId, scope: &[u32]) -> &mut Slot {
        let position = self.routes.graph().op(op).position;
        &mut self.frame(op, scope).slots[position]
    }

    /// The value of an op that has ended and still has readers here.
    pub fn value(&self, op: OpId, scope: &[u32]) -> Value {
        let frame = &self.frames[&self.key(op, scope)];
        frame.slots[self.routes.graph().op(op).position].value.clone()
    }

    /// False if a value from an outer body is still on its way; `place` is then ready again when
    /// that has come.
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
    pub fn record_end(
        &mut self,
        routes: &Routes,
        place: &Place,
        value: Value,
        ready: &mut impl Extend<Place>,
    ) {
        let position = |op: OpId| routes.graph().op(op).position;
        let route = routes.of(place.op, &place.scope);
        let frame = self.frame(place.op, &place.scope);
        let slot = &mut frame.slots[position(place.op)];
        if std::mem::replace(&mut slot.ended, true) {
            return;
        }
        if slot.readers > 0 {
            slot.value = value;
        }
        ready.extend(std::mem::take(&mut slot.parked));
        for kept in &route.keeps {
            frame.slots[position(*kept)].release();
        }
        for &op in &route.successors {
            let waits = &mut frame.slots[position(op)].waits;
            *waits -= 1;
            ready.extend((*waits == 0).then(|| Place { op, ..place.clone() }));
        }
        frame.ends_to_see -= 1;
        if frame.ends_to_see == 0 {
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
        let (body, routes) = (key.0, &self.routes);
        self.frames.entry(key).or_insert_with(|| {
            let slots = routes.graph().body(body).ops.iter().map(|op| {
                let route = routes.of(*op, scope);
                Slot { waits: route.waits, readers: route.readers, ..Slot::default() }
            });
            Frame { slots: slots.collect(), ends_to_see: routes.ends_seen(body, scope) }
        })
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
