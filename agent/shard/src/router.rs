//! Makes a node's shards, and says which of them gets each input.
//!
//! A run is on the same shard on every node, and a shard talks only to its own number on other
//! nodes. So each number is a whole cluster of engines, which knows nothing of the others. A node
//! with fewer shards than a peer opens more at their first message. Each shard sends one soon after
//! a link is up, which a node that leaves relies on to ask all of them for its release.

use std::collections::BTreeMap;
use std::sync::Arc;

use levada_dispatch::{Capacity, Dispatcher, Version};
use levada_engine::{Engine, Event, NodeCounters, Time};
use levada_proto::{NodeId, Offer, ShardId};
use parking_lot::Mutex;

use crate::exchange::{Access, Exchange};
use crate::interface::Input;
use crate::pressure::{self, Pressure};
use crate::shard::Shard;

/// Where a router's shards and inputs go. Each shard must get its inputs in their order.
pub trait Outlet<V> {
    /// Begins to drive the node's next shard.
    fn open(&self, shard: Shard<V>);

    fn send(&self, to: ShardId, input: Input<V>);
}

pub struct Router<V> {
    node: NodeId,
    boot: u64,
    exchange: Arc<Mutex<Exchange<V>>>,
    counters: Arc<NodeCounters>,
    /// One for each shard that is open.
    pressures: Vec<Arc<Pressure>>,
    /// How many shards take the runs whose home is here.
    own_shards: usize,
    /// The inputs that still hold, which a shard gets when it is opened.
    standing: BTreeMap<Topic, Input<V>>,
}

/// What an input is about, if a later one on the same topic replaces it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Stop,
    Plans,
    Lease,
    Link(NodeId),
    Balancing,
    Leave,
}

impl<V: Version> Router<V> {
    /// Makes a router with no shard yet. `boot` must be higher each time this node starts.
    pub fn new(node: NodeId, boot: u64, capacity: Capacity, offer: Arc<Offer>) -> Self {
        Self {
            node,
            boot,
            exchange: Exchange::new(Dispatcher::new(capacity, offer)),
            counters: Arc::default(),
            pressures: Vec::new(),
            own_shards: 0,
            standing: BTreeMap::new(),
        }
    }

    /// Opens the shards that take the runs whose home is here. It comes before any input.
    pub fn open(&mut self, count: usize, outlet: &impl Outlet<V>) {
        self.own_shards = count;
        (0..count).for_each(|_| self.open_next(outlet));
    }

    /// Chooses the shard to which the caller then sends an `Input::Start`.
    pub fn place_run(&self, now: Time) -> ShardId {
        ShardId(pressure::choose(&self.pressures[..self.own_shards], now) as u8)
    }

    /// Sends an input from a home, a peer or the cluster to the shards that it concerns.
    pub fn route(&mut self, input: Input<V>, outlet: &impl Outlet<V>) {
        let to = match &input {
            Input::Engine(Event::Message(_, message)) => message.sequence.shard,
            Input::Engine(
                Event::Awaited(request, _)
                | Event::AwaitedBefore(request, _)
                | Event::Recorded(request, _)
                | Event::Recalled(request, _),
            ) => request.epoch.shard,
            _ => {
                for shard in 0..self.pressures.len() {
                    outlet.send(ShardId(shard as u8), copy(&input));
                }
                return self.standing.extend(topic(&input).map(|topic| (topic, input)));
            }
        };
        if to.index() < ShardId::LIMIT {
            (self.pressures.len()..=to.index()).for_each(|_| self.open_next(outlet));
            outlet.send(to, input);
        }
    }

    fn open_next(&mut self, outlet: &impl Outlet<V>) {
        let access = Access::new(self.exchange.clone());
        let id = access.shard;
        let engine = Engine::of_shard(self.node, self.boot, id, self.counters.clone());
        let shard = Shard::new(self.node, engine, access);
        self.pressures.push(shard.pressure());
        outlet.open(shard);
        self.standing.values().for_each(|input| outlet.send(id, copy(input)));
    }
}

fn topic<V>(input: &Input<V>) -> Option<Topic> {
    Some(match input {
        Input::Stop => Topic::Stop,
        Input::Adopt(_) => Topic::Plans,
        Input::Engine(Event::Leased(..)) => Topic::Lease,
        Input::Engine(Event::NodeLost(node) | Event::NodeBack(node)) => Topic::Link(*node),
        Input::Balancing(_) => Topic::Balancing,
        Input::Leave => Topic::Leave,
        _ => return None,
    })
}

/// Copies an input that goes to every shard. One about a run is ignored by all but the run's own.
fn copy<V>(input: &Input<V>) -> Input<V> {
    Input::Engine(match input {
        Input::Stop => return Input::Stop,
        Input::Adopt(catalog) => return Input::Adopt(catalog.clone()),
        Input::Balancing(mode) => return Input::Balancing(*mode),
        Input::Leave => return Input::Leave,
        Input::Engine(Event::Leased(term, until)) => Event::Leased(*term, *until),
        Input::Engine(Event::NodeLost(node)) => Event::NodeLost(*node),
        Input::Engine(Event::NodeBack(node)) => Event::NodeBack(*node),
        Input::Engine(Event::Vacate(plan)) => Event::Vacate(*plan),
        Input::Engine(Event::Stop(run)) => Event::Stop(*run),
        Input::Engine(Event::Collect(run)) => Event::Collect(*run),
        Input::Engine(Event::Unwind(run, failure)) => Event::Unwind(*run, failure.clone()),
        _ => unreachable!("a driver sends this straight to a shard"),
    })
}
