//! The one dispatcher that a node's shards share, so that slots, memory, shares and rates are
//! counted for the whole node.
//!
//! A shard locks it for each call and each report. Whatever then comes out for another shard goes
//! into that one's mailbox, under the same lock, and so each shard hears things in their order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use levada_dispatch::{CallRecord, Dispatcher, Effect as Dispatch, Version};
use levada_engine::{Event, Time};
use levada_proto::{RunId, ShardId};
use parking_lot::Mutex;

use crate::interface::Effect;
use crate::pools::Pools;

/// A call that lies in a mailbox for longer is not charged for that time.
const LATE_MAIL: Duration = Duration::from_millis(1);

pub(crate) struct Exchange<V> {
    pools: Pools<V>,
    mailboxes: Vec<Mailbox<V>>,
    /// The latest time that any shard has brought. The dispatcher's time never goes back.
    now: Time,
    /// When the dispatcher next needs a tick, and the shard that sets its timer for that.
    alarm: (Option<Time>, ShardId),
}

/// What has come out of the dispatcher for one shard.
pub(crate) struct Mailbox<V> {
    pub effects: VecDeque<Effect<V>>,
    pub events: VecDeque<Event>,
    /// When the oldest of that came, if another shard put it here.
    since: Time,
}

impl<V> Mailbox<V> {
    fn new() -> Self {
        Self { effects: VecDeque::new(), events: VecDeque::new(), since: Time::ZERO }
    }

    fn is_empty(&self) -> bool {
        self.effects.is_empty() && self.events.is_empty()
    }
}

impl<V: Version> Exchange<V> {
    pub fn new(dispatcher: Dispatcher<V>) -> Arc<Mutex<Self>> {
        let (pools, alarm) = (Pools::new(dispatcher), (None, ShardId::FIRST));
        Arc::new(Mutex::new(Self { pools, mailboxes: Vec::new(), now: Time::ZERO, alarm }))
    }
}

/// A shard's access to the exchange.
pub(crate) struct Access<V> {
    pub shard: ShardId,
    exchange: Arc<Mutex<Exchange<V>>>,
    /// The mail that this shard has taken.
    pub mail: Mailbox<V>,
    /// This shard's time, which is never before that of its mail.
    pub now: Time,
    /// When this shard must tick the dispatcher.
    pub deadline: Option<Time>,
    pub are_pools_gone: bool,
}

impl<V: Version> Access<V> {
    /// Adds the mailbox of the node's next shard.
    pub fn new(exchange: Arc<Mutex<Exchange<V>>>) -> Self {
        let shard = {
            let mailboxes = &mut exchange.lock().mailboxes;
            mailboxes.push(Mailbox::new());
            ShardId(mailboxes.len() as u8 - 1)
        };
        let (mail, now) = (Mailbox::new(), Time::ZERO);
        Self { shard, exchange, mail, now, deadline: None, are_pools_gone: false }
    }

    /// Acts on the pools, sorts what comes of that, and takes this shard's mail.
    pub fn visit<T>(&mut self, act: impl FnOnce(&mut Pools<V>, Time) -> T) -> T {
        let Exchange { pools, mailboxes, now, alarm } = &mut *self.exchange.lock();
        *now = self.now.max(*now);
        self.now = *now;
        let (own, mail) = (self.shard, &mut self.mail);
        let waiting = &mut mailboxes[own.index()];
        if !waiting.is_empty() {
            for effect in waiting.effects.iter().take_while(|_| *now > waiting.since + LATE_MAIL) {
                if let Effect::Dispatch(Dispatch::Deliver(id, call)) = effect {
                    pools.dispatcher.delivered_late(*id, call.id, *now);
                }
            }
            mail.effects.append(&mut waiting.effects);
            mail.events.append(&mut waiting.events);
        }
        let outcome = act(pools, *now);
        let dispatcher = &mut pools.dispatcher;
        while let Some(effect) = dispatcher.poll_effect(*now) {
            let to = dispatcher.shard_for(&effect).unwrap_or(own);
            mailbox(to, own, mail, mailboxes, *now).effects.push_back(Effect::Dispatch(effect));
        }
        while let Some(event) = dispatcher.poll_event(*now) {
            let to = event.call().expect("a dispatcher speaks only of calls").shard();
            mailbox(to, own, mail, mailboxes, *now).events.push_back(event);
        }
        let deadline = dispatcher.next_deadline();
        if deadline != alarm.0 {
            *alarm = (deadline, own);
        }
        self.deadline = alarm.0.filter(|_| alarm.1 == own);
        if pools.are_gone() && !std::mem::replace(&mut self.are_pools_gone, true) {
            mail.effects.push_back(Effect::Wake(ShardId::FIRST));
        }
        outcome
    }

    pub fn look<T>(&self, look: impl FnOnce(&Dispatcher<V>) -> T) -> T {
        look(&self.exchange.lock().pools.dispatcher)
    }

    /// Lists a run's calls that are queued or running, or whose end this shard has yet to hear of.
    pub fn calls_of(&self, run: RunId, now: Time) -> Vec<CallRecord<V>> {
        let exchange = self.exchange.lock();
        let under_way = exchange.pools.dispatcher.under_way(run, now.max(exchange.now));
        let unheard = exchange.mailboxes[self.shard.index()].effects.iter();
        let ended = unheard.filter_map(|effect| match effect {
            Effect::Dispatch(Dispatch::CallEnded(record, _)) if record.call.run == run => {
                let (call, version) = (record.call.clone(), record.version.clone());
                Some(CallRecord { call, version, ..*record })
            }
            _ => None,
        });
        under_way.filter(|record| record.call.id.shard() == self.shard).chain(ended).collect()
    }
}

/// Returns where to put mail for a shard, and has another shard woken if this is its first.
fn mailbox<'a, V>(
    to: ShardId,
    own: ShardId,
    own_mail: &'a mut Mailbox<V>,
    all: &'a mut [Mailbox<V>],
    now: Time,
) -> &'a mut Mailbox<V> {
    if to == own {
        return own_mail;
    }
    if all[to.index()].is_empty() {
        all[to.index()].since = now;
        own_mail.effects.push_back(Effect::Wake(to));
    }
    &mut all[to.index()]
}
