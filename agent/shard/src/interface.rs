//! What goes into a shard, and what comes out.

use std::sync::Arc;

use levada_dispatch::{InstanceId, PoolId, Report, Resources};
use levada_engine::{Evaluation, Event, Notice, Outcome, Start, Time};
use levada_proto::peer::Message;
use levada_proto::{NodeId, OpId, PlanId, RunId, ShardId, Value};

use crate::catalog::{Catalog, Deployed};
use crate::waits::WaitRecord;

pub enum Input<V> {
    /// Begin an epoch of a run whose home is this node.
    Start(Arc<V>, Start),
    /// An event for the engine, from a run's home, a peer, or a thread that has done an evaluation.
    Engine(Event),
    Instance(InstanceId, Report),
    /// Answers the dispatcher's `RequestRateToken`.
    RateToken(PoolId),
    /// Answers another shard's `Effect::Wake`.
    Mail,
    /// `next_deadline` has passed. The first shard also needs this input about once a second.
    Timer,
    /// Every answer that an instance had sent by this time has come in.
    HeardUpTo(Time),
    /// Put these plans in force, in place of all others.
    Adopt(Arc<Catalog<V>>),
    /// Load the functions that an adopted plan puts here. The dispatcher's `Warmed` follows.
    Warm(Deployed<V>),
    Balancing(Balancing),
    /// Ask other homes to give this node no more work.
    Leave,
    /// End every instance, and begin nothing more.
    Stop,
}

/// Whether a node offloads calls, and takes those of others.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Balancing {
    #[default]
    Off,
    /// It offloads calls, and takes none.
    Outward,
    Both,
}

pub enum Effect<V> {
    /// Something to do with instances and their calls.
    Dispatch(levada_dispatch::Effect<V>),
    /// Give that shard `Input::Mail`.
    Wake(ShardId),
    /// Send this to a peer.
    Send(NodeId, Message),
    /// Run this on another thread, and answer with `Event::Evaluated`.
    Evaluate(Box<Evaluation>),
    /// Pass this notice to the task of a run whose home is this node.
    Notice(RunId, Notice),
    /// The new list of plans that take no new runs, but still have some of this shard's runs
    /// whose home is this node.
    Draining(Vec<PlanId>),
    /// For the metrics: a run of this version must begin another epoch.
    Recovering(Arc<V>),
    /// For the metrics: a value is on its way to a reader. `pushed` is true if the reader is on
    /// another node.
    Passed { version: Arc<V>, from: OpId, to: OpId, value: Value, pushed: bool },
    /// For the step log: a `sleep`, `wait` or `workflow` step has ended.
    WaitEnded(WaitRecord<V>, Outcome),
}

/// What a shard holds now. The calls and the instances are those of the whole node.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// The number of calls that are queued or running.
    pub calls: usize,
    /// How many of those it runs for other nodes.
    pub guest_calls: usize,
    /// The number of things that the engine remembers about runs.
    pub engine_entries: usize,
    /// The slots of its instances, and the `memory` that they have asked for.
    pub instances: Resources,
}

impl Load {
    /// Adds up what a node's shards hold.
    pub fn of_node(shards: impl IntoIterator<Item = Self>) -> Self {
        shards.into_iter().fold(Self::default(), |sum, shard| Self {
            guest_calls: sum.guest_calls + shard.guest_calls,
            engine_entries: sum.engine_entries + shard.engine_entries,
            ..shard
        })
    }
}
