//! Joins the engine to the dispatcher, and works for as long as its driver allows.

use std::collections::VecDeque;
use std::sync::Arc;

use levada_dispatch::{CallRecord, Capacity, Dispatcher, Version};
use levada_engine::{Action, Engine, Event, Notice, Time};
use levada_proto::{Failure, FailureKind, NodeId, Offer, PlanId, RunId};
use rustc_hash::FxHashMap;

use crate::balancer::Balancer;
use crate::interface::{Balancing, Effect, Input, Load};
use crate::plans::Plans;
use crate::waits::{WaitRecord, Waits};

/// The state machine that holds a node's engine, dispatcher and plans.
pub struct Shard<V> {
    engine: Engine,
    dispatcher: Dispatcher<V>,
    plans: Plans<V>,
    balancer: Balancer,
    /// For each run whose home is here, the plan of its live epoch.
    home_runs: FxHashMap<RunId, PlanId>,
    waits: Waits<V>,
    effects: VecDeque<Effect<V>>,
    is_stopping: bool,
}

impl<V: Version> Shard<V> {
    /// Makes a shard. `boot` must be higher each time this node starts.
    pub fn new(node: NodeId, boot: u64, capacity: Capacity, offer: Arc<Offer>) -> Self {
        Self {
            engine: Engine::new(node, boot),
            dispatcher: Dispatcher::new(capacity, offer),
            balancer: Balancer::default(),
            plans: Plans::new(node),
            home_runs: FxHashMap::default(),
            waits: Waits::new(),
            effects: VecDeque::new(),
            is_stopping: false,
        }
    }

    /// Takes an input. What follows from it is done by `work`.
    pub fn handle(&mut self, input: Input<V>, now: Time) {
        let Self { engine, dispatcher, plans, .. } = self;
        match input {
            Input::Start(..) | Input::Adopt(_) | Input::Balancing(_) if self.is_stopping => {}
            Input::Start(version, start) => {
                let plan = plans.begin_epoch(&version, engine, dispatcher);
                self.home_runs.insert(start.run, plan);
                if plan == version.plan_at_home() {
                    self.effects.push_back(Effect::Draining(plans.draining()));
                }
                engine.start_run(plan, start, now);
            }
            Input::Engine(event) => {
                match &event {
                    Event::Awaited(request, outcome) => {
                        let ended = self.waits.remove(*request);
                        self.effects.extend(ended.map(|it| Effect::WaitEnded(it, outcome.clone())));
                    }
                    Event::AwaitedBefore(request, _) => _ = self.waits.remove(*request),
                    _ => {}
                }
                engine.handle(event, now);
            }
            Input::Instance(id, report) => dispatcher.handle_report(id, report, now),
            Input::RateToken(pool) => dispatcher.rate_token_granted(pool, now),
            Input::Timer => {
                // A call whose answer is already in must not time out.
                while let Some(event) = dispatcher.poll_event(now) {
                    engine.handle(event, now);
                }
                engine.handle(Event::Timer, now);
                dispatcher.tick(now);
                self.balancer.tick(engine, dispatcher, now);
            }
            Input::HeardUpTo(time) => dispatcher.heard_up_to(time, now),
            Input::Adopt(catalog) => {
                plans.adopt(catalog, engine, dispatcher, now);
                self.effects.push_back(Effect::Draining(plans.draining()));
            }
            Input::Warm(new) => {
                let wanted = plans.instances_to_warm(&new, dispatcher, now);
                dispatcher.warm(new.deployment.id, &new.version, &wanted, now);
            }
            Input::Balancing(mode) if !engine.is_leaving() => self.balancer.mode = mode,
            Input::Balancing(_) => {}
            Input::Leave => {
                self.balancer.mode = Balancing::Outward;
                engine.leave(now);
            }
            Input::Stop => {
                (self.is_stopping, self.balancer) = (true, Balancer::default());
                dispatcher.retain_versions(|_| false, now);
            }
        }
    }

    /// Works until nothing is ready or `clock` reaches `deadline`, and hands over each effect as it
    /// arises. It does at least one piece of work, which takes about a millisecond at most. Returns
    /// true if it ran out of time, and so must be called again.
    pub fn work(
        &mut self,
        clock: impl Fn() -> Time,
        deadline: Time,
        mut carry_out: impl FnMut(Effect<V>),
    ) -> bool {
        let mut now = clock();
        loop {
            let has_worked = self.work_once(now);
            while let Some(effect) = self.poll_effect(now) {
                carry_out(effect);
            }
            if !has_worked {
                return false;
            }
            now = clock();
            if now >= deadline {
                return true;
            }
        }
    }

    /// Returns when `Input::Timer` is next needed.
    pub fn next_deadline(&self) -> Option<Time> {
        let Self { engine, dispatcher, balancer, .. } = self;
        [engine.next_deadline(), dispatcher.next_deadline(), balancer.next_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Returns true if the next `Input::Timer` may time a call out.
    pub fn has_timeout_due(&self, now: Time) -> bool {
        self.engine.next_deadline().is_some_and(|due| due <= now)
    }

    /// Returns true after `Input::Leave`, once no other home needs this node.
    pub fn is_released(&self) -> bool {
        self.engine.is_released()
    }

    /// Returns true after `Input::Stop`, once every instance is gone.
    pub fn has_stopped(&self) -> bool {
        self.is_stopping && self.dispatcher.resources_used().slots == 0
    }

    pub fn load(&self) -> Load {
        Load {
            calls: self.dispatcher.active_calls(),
            guest_calls: self.engine.guest_count(),
            engine_entries: self.engine.live_entries(),
            instances: self.dispatcher.resources_used(),
        }
    }

    /// Lists a run's calls that are queued or running here.
    pub fn calls_of(&self, run: RunId, now: Time) -> impl Iterator<Item = CallRecord<V>> {
        self.dispatcher.under_way(run, now)
    }

    /// Lists a run's steps that are waiting here.
    pub fn waits_of(&self, run: RunId) -> impl Iterator<Item = &WaitRecord<V>> {
        self.waits.of_run(run)
    }

    /// Takes one action of the engine, gives it one event, or runs one op. Returns false if none is
    /// ready.
    fn work_once(&mut self, now: Time) -> bool {
        if let Some(action) = self.engine.poll_action() {
            self.act(action, now);
        } else if let Some(event) = self.dispatcher.poll_event(now) {
            self.engine.handle(event, now);
        } else {
            return self.engine.advance();
        }
        true
    }

    /// Returns the next effect. The dispatcher's come first, so that a step is on record before its
    /// run's home hears of it.
    fn poll_effect(&mut self, now: Time) -> Option<Effect<V>> {
        self.dispatcher.poll_effect(now).map(Effect::Dispatch).or_else(|| self.effects.pop_front())
    }

    /// Passes an action of the engine to the dispatcher, or turns it into an effect.
    fn act(&mut self, action: Action, now: Time) {
        match action {
            Action::Call(call) => {
                if let Some(version) = self.plans.version(call.plan).filter(|_| !self.is_stopping) {
                    let is_stranded = !self.dispatcher.can_run(version, call.function);
                    self.balancer.call_queued(is_stranded && call.queued_for.is_zero(), now);
                    self.dispatcher.submit(version, call, now)
                }
            }
            Action::Balance(peer, balance) => {
                let Self { engine, dispatcher, plans, balancer, .. } = self;
                if let Some(version) = plans.version(balance.plan) {
                    balancer.hear(peer, balance, &**version, engine, dispatcher, now);
                }
            }
            Action::CancelCall(call) => self.dispatcher.cancel(call, now),
            Action::LeaseExtended => self.dispatcher.lease_extended(now),
            Action::Send(node, message) => self.effects.push_back(Effect::Send(node, message)),
            Action::Evaluate(evaluation) => self.effects.push_back(Effect::Evaluate(evaluation)),
            Action::Passed { plan, from, to, value, pushed } => {
                let passed = |version| Effect::Passed { version, from, to, value, pushed };
                self.effects.extend(self.plans.version(plan).cloned().map(passed));
            }
            Action::Notice(run, notice) => self.pass_notice(run, notice, now),
        }
    }

    fn pass_notice(&mut self, run: RunId, notice: Notice, now: Time) {
        let Some(&plan) = self.home_runs.get(&run) else { return };
        let version = || Arc::clone(self.plans.version(plan).expect("a plan outlives its epochs"));
        match &notice {
            Notice::Broken(_) | Notice::Unwind(_) => {
                self.effects.push_back(Effect::Recovering(version()))
            }
            Notice::Await { request, wait, place, lineage, .. } => {
                let (version, place, lineage) = (version(), place.clone(), *lineage);
                let wait =
                    WaitRecord { run, version, place, lineage, kind: wait.into(), since: now };
                self.waits.insert(*request, wait);
            }
            _ => {}
        }
        if notice.is_last() {
            self.end_epoch(run, plan);
        }
        self.effects.push_back(Effect::Notice(run, notice));
    }

    fn end_epoch(&mut self, run: RunId, plan: PlanId) {
        let cancelled =
            |wait| Effect::WaitEnded(wait, Err(Failure::new(FailureKind::Cancelled, "")));
        self.effects.extend(self.waits.remove_run(run).map(cancelled));
        self.home_runs.remove(&run);
        if self.plans.end_epoch(plan) {
            self.effects.push_back(Effect::Draining(self.plans.draining()));
        }
    }
}
