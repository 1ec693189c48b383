//! The methods that drive the engine: plans, runs and events go in, and actions come out.

use std::sync::Arc;

use levada_proto::offload::GuestProgress;
use levada_proto::peer::{Message, MessageKind, RunContext};
use levada_proto::{Mark, NodeId, Plan, PlanId, Scope};
use levada_workflow::{BodyId, Workflow};

use crate::actions::{Action, Notice};
use crate::events::{Event, Start};
use crate::plans::PlannedWorkflow;
use crate::state::{Engine, Run, Timer};
use crate::types::{Place, Recall, Time};

impl Engine {
    pub fn add_plan(&mut self, id: PlanId, workflow: Arc<Workflow>, plan: &Plan) {
        self.plans.insert(id, PlannedWorkflow::new(workflow, plan));
    }

    /// Forgets a plan, on which no home should have a run any more. Any epoch still on it is broken
    /// off.
    pub fn forget_plan(&mut self, id: PlanId) {
        self.plans.remove(&id);
        for epoch in self.runs_where(|run| run.context.plan == id) {
            self.break_epoch(epoch, self.node());
        }
    }

    /// Begins an epoch of a run whose home is this node. The plan must have been added, and the run
    /// must have no live epoch.
    pub fn start_run(&mut self, plan: PlanId, start: Start, now: Time) {
        (self.now, self.cause) = (now, Mark::default());
        let Start { run, input, avoid, unwind, .. } = start;
        let epoch = self.next_epoch;
        self.next_epoch.serial += 1;
        let is_out = |node: &NodeId| {
            let is_suspended = self.suspended.get(node).is_some_and(|until| now < *until);
            *node != epoch.home
                && (!self.links.is_up(*node) || is_suspended || avoid.contains(node))
        };
        let planned = self.plans.get_mut(&plan).expect("the caller has added it");
        let without = planned.nodes.iter().copied().filter(is_out).collect();
        let context = RunContext {
            run,
            epoch,
            plan,
            rotation: planned.next_rotation(),
            without,
            redrives: start.redrives,
            id_redrives: start.id_redrives,
            durability: start.durability,
            term: start.term,
            max_value_bytes: start.max_value_bytes,
            replays: start.replays,
            scheduled_at: start.scheduled_at,
            span: start.span,
        };
        let routes = planned.routes(&context, epoch.home);
        self.runs.insert(epoch, Run::new(context, routes.clone()));
        self.home_epochs.insert(run, epoch);
        unwind.into_iter().for_each(|failure| self.unwind(run, failure));
        let op = routes.graph().body(BodyId::ROOT).start();
        self.end_op(&routes, Place { epoch, op, scope: Scope::new() }, Ok(input));
    }

    pub fn handle(&mut self, event: Event, now: Time) {
        (self.now, self.cause) = (now, Mark::default());
        match event {
            Event::CallStarted(id) if self.is_guest(id) => {
                self.report_guest(id, GuestProgress::Started)
            }
            Event::CallRequeued(id) if self.is_guest(id) => {
                self.report_guest(id, GuestProgress::Queued)
            }
            Event::CallLocated(id, trace) if self.is_guest(id) => {
                self.report_guest(id, GuestProgress::Located(trace))
            }
            Event::CallEnded(id, outcome) if self.is_guest(id) => {
                self.guest_ended(id, Some(outcome))
            }
            Event::CallGivenBack(id) => self.guest_ended(id, None),
            Event::CallStarted(id) => self.call_started(id),
            Event::CallRequeued(id) => self.call_requeued(id),
            Event::CallLocated(id, trace) => {
                _ = self.calls.get_mut(&id).map(|call| call.trace = Some(trace.into()))
            }
            Event::CallEnded(id, outcome) => self.call_ended(id, outcome),
            Event::Message(from, Message { sequence, kind, value }) => {
                if self.links.is_first_copy(from, sequence) {
                    self.receive(from, kind, value);
                }
            }
            Event::NodeLost(node) => self.node_lost(node),
            Event::NodeBack(node) => self.node_back(node),
            Event::Stop(run) => {
                if let Some(&epoch) = self.home_epochs.get(&run) {
                    self.abort(epoch, Notice::Stopped);
                }
            }
            Event::Leased(term, until) => self.extend_own_lease(term, until),
            Event::Vacate(plan) => self.vacate(plan),
            Event::Collect(run) => self.collect(run),
            Event::Unwind(run, failure) => self.unwind(run, failure),
            Event::Awaited(request, outcome) => self.wait_ended(request, outcome),
            Event::AwaitedBefore(request, value) => self.wait_ended(request, Ok(value)),
            Event::Recorded(request, refusal) => {
                self.answer(request, MessageKind::Recorded { request, refusal }, None)
            }
            Event::Recalled(request, recall) => {
                let (value, former_id) = match recall {
                    Recall::Found(value) => (Some(value), None),
                    Recall::Missing(former_id) => (None, former_id),
                };
                let kind = MessageKind::Recalled { request, found: value.is_some(), former_id };
                self.answer(request, kind, value)
            }
            Event::Evaluated(evaluated) => self.take_evaluation(*evaluated),
            Event::Timer => self.fire_timers(),
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|timer| timer.0)
    }

    /// True if a call's timeout, or its pause before a retry, has ended by `now`.
    pub fn has_call_timer_due(&self, now: Time) -> bool {
        let mut due = self.timers.iter().take_while(|timer| timer.0 <= now);
        due.any(|timer| matches!(timer.1, Timer::Call(_)))
    }

    fn fire_timers(&mut self) {
        while let Some(&(deadline, timer)) = self.timers.first()
            && deadline <= self.now
        {
            self.timers.pop_first();
            match timer {
                Timer::Call(id) => self.call_timer(id),
                Timer::LiveEpochs => self.send_live_epochs(),
                Timer::Leave => self.ask_to_leave(),
                Timer::Renew(grantor) => self.renew_lease(grantor),
                Timer::Close(epoch) => self.close_if_done(epoch),
                Timer::Successes => self.send_successes(),
            }
        }
    }
}
