//! Joins the engine to the dispatcher, and works for as long as its driver allows.

use std::collections::VecDeque;
use std::sync::Arc;

use levada_dispatch::{CallRecord, Version};
use levada_engine::{Action, Engine, Event, Notice, Time};
use levada_proto::{Failure, FailureKind, NodeId, PlanId, RunId, ShardId};
use rustc_hash::FxHashMap;

use crate::balancer::Balancer;
use crate::exchange::Access;
use crate::interface::{Balancing, Effect, Input, Load};
use crate::plans::Plans;
use crate::pressure::{Meter, Pressure};
use crate::waits::{WaitRecord, Waits};

/// The state machine that runs some of a node's runs. A [`Router`](crate::Router) makes it.
pub struct Shard<V> {
    engine: Engine,
    access: Access<V>,
    plans: Plans<V>,
    balancer: Balancer,
    meter: Meter,
    /// For each of its runs whose home is here, the plan of the live epoch.
    home_runs: FxHashMap<RunId, PlanId>,
    waits: Waits<V>,
    effects: VecDeque<Effect<V>>,
    is_stopping: bool,
}

impl<V: Version> Shard<V> {
    pub(crate) fn new(node: NodeId, engine: Engine, access: Access<V>) -> Self {
        Self {
            engine,
            balancer: Balancer::new(access.shard),
            access,
            plans: Plans::new(node),
            meter: Meter::default(),
            home_runs: FxHashMap::default(),
            waits: Waits::new(),
            effects: VecDeque::new(),
            is_stopping: false,
        }
    }

    pub fn id(&self) -> ShardId {
        self.access.shard
    }

    pub(crate) fn pressure(&self) -> Arc<Pressure> {
        self.meter.pressure.clone()
    }

    /// Takes an input. What follows from it is done by `work`.
    pub fn handle(&mut self, input: Input<V>, now: Time) {
        let Self { engine, access, plans, balancer, .. } = self;
        access.now = access.now.max(now);
        let now = access.now;
        match input {
            Input::Start(..) | Input::Adopt(_) | Input::Balancing(_) if self.is_stopping => {}
            Input::Start(version, start) => {
                self.meter.note_arrival();
                let plan = plans.begin_epoch(&version, engine, access);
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
            Input::Instance(id, report) => {
                access.visit(|pools, now| pools.dispatcher.handle_report(id, report, now))
            }
            Input::RateToken(pool) => {
                access.visit(|pools, now| pools.dispatcher.rate_token_granted(pool, now))
            }
            Input::Mail => access.visit(|_, _| ()),
            Input::Timer => {
                // A call whose answer is already in must not time out.
                access.visit(|_, _| ());
                access.mail.events.drain(..).for_each(|event| engine.handle(event, access.now));
                engine.handle(Event::Timer, access.now);
                access.visit(|pools, now| {
                    pools.dispatcher.tick(now);
                    balancer.tick(engine, &pools.dispatcher, now);
                });
            }
            Input::HeardUpTo(time) => {
                access.visit(|pools, now| pools.dispatcher.heard_up_to(time, now))
            }
            Input::Adopt(catalog) => {
                plans.adopt(catalog, engine, access);
                self.effects.push_back(Effect::Draining(plans.draining()));
            }
            Input::Warm(new) => access.visit(|pools, now| {
                let wanted = plans.instances_to_warm(&new, &pools.dispatcher, now);
                pools.dispatcher.warm(new.deployment.id, &new.version, &wanted, now);
            }),
            Input::Balancing(mode) if !engine.is_leaving() => balancer.mode = mode,
            Input::Balancing(_) => {}
            Input::Leave => {
                balancer.mode = Balancing::Outward;
                engine.leave(now);
            }
            Input::Stop => {
                (self.is_stopping, *balancer) = (true, Balancer::new(access.shard));
                access.visit(|pools, now| pools.close(now));
            }
        }
    }

    /// Notes that the driver has found nothing to do. A shard that never rests is given fewer runs.
    pub fn rest(&mut self, now: Time) {
        self.meter.note_rest(now);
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
        self.access.now = self.access.now.max(clock());
        let is_behind = loop {
            let has_worked = self.work_once();
            while let Some(effect) = self.poll_effect() {
                carry_out(effect);
            }
            if !has_worked {
                break false;
            }
            self.access.now = self.access.now.max(clock());
            if self.access.now >= deadline {
                break true;
            }
        };
        let runs = self.engine.run_count().saturating_sub(self.waits.run_count());
        self.meter.note_work(runs, self.access.now);
        is_behind
    }

    /// Returns when `Input::Timer` is next needed.
    pub fn next_deadline(&self) -> Option<Time> {
        let Self { engine, access, balancer, .. } = self;
        let deadlines = [engine.next_deadline(), access.deadline, balancer.next_deadline()];
        deadlines.into_iter().flatten().min()
    }

    /// Returns true if the next `Input::Timer` may time a call out.
    pub fn has_timeout_due(&self, now: Time) -> bool {
        self.engine.has_call_timer_due(now)
    }

    /// Returns true if it waits for nothing but the answer to one call.
    pub fn has_one_call(&self) -> bool {
        self.engine.call_count() == 1
    }

    /// Returns true after `Input::Leave`, once no other home needs this node.
    pub fn is_released(&self) -> bool {
        self.engine.is_released()
    }

    /// Returns true after `Input::Stop`, once every instance is gone. The first shard is woken then.
    pub fn has_stopped(&self) -> bool {
        self.access.are_pools_gone
    }

    pub fn load(&self) -> Load {
        let (calls, instances) = self.access.look(|it| (it.active_calls(), it.resources_used()));
        let (guest_calls, engine_entries) = (self.engine.guest_count(), self.engine.live_entries());
        Load { calls, guest_calls, engine_entries, instances }
    }

    /// Lists a run's calls that are queued or running here.
    pub fn calls_of(&self, run: RunId, now: Time) -> Vec<CallRecord<V>> {
        self.access.calls_of(run, now)
    }

    /// Lists a run's steps that are waiting here.
    pub fn waits_of(&self, run: RunId) -> impl Iterator<Item = &WaitRecord<V>> {
        self.waits.of_run(run)
    }

    /// Takes one action of the engine, gives it one event, or runs one op. Returns false if none is
    /// ready.
    fn work_once(&mut self) -> bool {
        if let Some(action) = self.engine.poll_action() {
            self.act(action);
        } else if let Some(event) = self.access.mail.events.pop_front() {
            self.engine.handle(event, self.access.now);
        } else {
            return self.engine.advance();
        }
        true
    }

    /// Returns the next effect. The dispatcher's come first, so that a step is on record before its
    /// run's home hears of it.
    fn poll_effect(&mut self) -> Option<Effect<V>> {
        self.access.mail.effects.pop_front().or_else(|| self.effects.pop_front())
    }

    /// Passes an action of the engine to the dispatcher, or turns it into an effect.
    fn act(&mut self, action: Action) {
        let Self { engine, access, plans, balancer, .. } = self;
        match action {
            Action::Call(call) => access.visit(|pools, now| {
                if let Some((version, dispatcher)) = plans.version(call.plan).zip(pools.if_open()) {
                    let is_stranded = !dispatcher.can_run(version, call.function);
                    balancer.call_queued(is_stranded && call.queued_for.is_zero(), now);
                    dispatcher.submit(version, call, now)
                }
            }),
            Action::Balance(peer, balance) => access.visit(|pools, now| {
                if let Some((version, dispatcher)) =
                    plans.version(balance.plan).zip(pools.if_open())
                {
                    balancer.hear(peer, balance, &**version, engine, dispatcher, now);
                }
            }),
            Action::CancelCall(call) => {
                access.visit(|pools, now| pools.dispatcher.cancel(call, now))
            }
            Action::LeaseExtended => {
                access.visit(|pools, now| pools.dispatcher.lease_extended(now))
            }
            Action::Send(node, message) => self.effects.push_back(Effect::Send(node, message)),
            Action::Evaluate(evaluation) => self.effects.push_back(Effect::Evaluate(evaluation)),
            Action::Passed { plan, from, to, value, pushed } => {
                let passed = |version| Effect::Passed { version, from, to, value, pushed };
                self.effects.extend(self.plans.version(plan).cloned().map(passed));
            }
            Action::Notice(run, notice) => self.pass_notice(run, notice),
        }
    }

    fn pass_notice(&mut self, run: RunId, notice: Notice) {
        let Some(&plan) = self.home_runs.get(&run) else { return };
        let version = || Arc::clone(self.plans.version(plan).expect("a plan outlives its epochs"));
        match &notice {
            Notice::Broken(_) | Notice::Unwind(_) => {
                self.effects.push_back(Effect::Recovering(version()))
            }
            Notice::Await { request, wait, place, lineage, .. } => {
                let (version, place, lineage) = (version(), place.clone(), *lineage);
                let wait = WaitRecord {
                    run,
                    version,
                    place,
                    lineage,
                    kind: wait.into(),
                    since: self.access.now,
                };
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
