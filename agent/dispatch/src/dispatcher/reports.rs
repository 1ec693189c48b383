//! What each report of an instance means for its calls.

use std::time::Duration;

use levada_engine::{CallId, CallSource, Event, Outcome, Time};
use levada_proto::{Failure, FailureKind, Value};

use super::Dispatcher;
use crate::calls::CallRecord;
use crate::ids::{InstanceId, Version};
use crate::interface::{Effect, Report};

/// How many instances may die just before they get a call, before the call is blamed.
const MAX_MISSED_DELIVERIES: u32 = 3;
/// How often, and for how long each time, a function may ask to be tried again within one attempt.
const MAX_DEFERRALS: u32 = 100;
const MAX_DEFERRAL: Duration = Duration::from_secs(3600);
/// The key of a failure's `data` by which it asks that, in seconds.
const RETRY_AFTER: &str = "retry_after";

impl<V: Version> Dispatcher<V> {
    /// Takes an instance's report. The engine hears what follows from it through `poll_event`.
    pub fn handle_report(&mut self, id: InstanceId, report: Report, now: Time) {
        self.follow_orders(now);
        if self.cancelled > 0 {
            self.end_cancelled_calls(id, &report);
        }
        match report {
            Report::Started { took } => {
                self.starts.entry(id).and_modify(|start| start.end = now);
                self.scaler.started(id, took, now);
                self.announce_warm();
            }
            Report::StartFailed(failure) => self.start_failed(id, &failure, now),
            Report::Begun(call) => {
                if let Some(entry) = self.calls.get_mut(&call) {
                    entry.count_cold_start(entry.since..now);
                    entry.began_at = Some(now);
                }
                self.events.push_back(Event::CallStarted(call));
            }
            Report::Sampled { computing, of } => self.scaler.sampled(id, computing, of, now),
            Report::Memory { limit_bytes, is_paused } => {
                if self.scaler.is_paused(id) != is_paused {
                    self.pause_or_resume(id, is_paused, now);
                }
                self.scaler.memory_changed(id, limit_bytes, is_paused, now);
            }
            Report::CannotShare => self.scaler.cannot_share(id),
            Report::Retiring => self.scaler.retire(id),
            Report::Located(call, trace) => {
                self.calls.entry(call).and_modify(|entry| entry.trace = Some(trace.clone()));
                self.events.push_back(Event::CallLocated(call, trace));
            }
            Report::HeldUp(call) => {
                if let Some(began_at) =
                    self.calls.get_mut(&call).and_then(|it| it.began_at.as_mut())
                {
                    *began_at = now;
                    self.events.extend([Event::CallRequeued(call), Event::CallStarted(call)]);
                }
            }
            Report::Answered { call, mut outcome, peak_bytes, took } => {
                let answered = match self.scaler.is_shared(id) {
                    true => self.scaler.release_shared(id, call, true, now),
                    false => self.scaler.answered(id, took, now),
                };
                let Some(call) = answered else { return };
                if outcome.as_mut().is_err_and(|failure| self.defer(call, failure, now)) {
                    return;
                }
                let entry = &self.calls[&call];
                let record = CallRecord {
                    answered_after: Some(now - entry.since),
                    peak_bytes: peak_bytes.filter(|peak| *peak > 0),
                    ..entry.record(now)
                };
                self.end(record, outcome);
            }
            Report::Declined(call) => {
                self.release(id, call, now).into_iter().for_each(|call| self.requeue(call, now))
            }
            Report::GivenBack(calls) => self.scaler.given_back(id, &calls, now),
            Report::Lost(failure) => self.lost(id, failure, now),
            Report::HitLoweredLimit => {
                let Some(call) = self.scaler.lost(id, now) else { return };
                let entry = &self.calls[&call];
                let (version, function) = (entry.version.clone(), entry.call.function);
                self.effects.push_back(Effect::CallRepeated { version, function });
                self.requeue(call, now);
            }
            Report::Outdated => {
                self.scaler.lost(id, now).into_iter().for_each(|call| self.requeue(call, now))
            }
            Report::Gone => {
                self.starts.remove(&id);
                self.scaler.gone(id, now);
            }
        }
    }

    /// Begins a call's timeout anew, since its instance's shard was slow to deliver it.
    pub fn delivered_late(&mut self, id: InstanceId, call: CallId, now: Time) {
        if !self.scaler.is_paused(id) {
            self.handle_report(id, Report::HeldUp(call), now);
        }
    }

    /// Stops the timeout of a call that waits for memory, or begins it anew when the call goes on.
    fn pause_or_resume(&mut self, id: InstanceId, is_paused: bool, now: Time) {
        let Some(call) = self.scaler.running_call(id) else { return };
        let entry = self.calls.get_mut(&call).expect("the scaler has only calls of the table");
        // A call that waits for a rate token has not begun.
        if entry.began_at.is_none() {
            return;
        }
        entry.resumed_at = if is_paused { Time::MAX } else { now };
        self.events.push_back(Event::CallRequeued(call));
        if is_paused {
            let (version, function) = (entry.version.clone(), entry.call.function);
            self.effects.push_back(Effect::CallPaused { version, function });
        } else {
            self.events.push_back(Event::CallStarted(call));
        }
    }

    /// Ends the cancelled calls that the instance has let go of.
    fn end_cancelled_calls(&mut self, id: InstanceId, report: &Report) {
        let released = match report {
            Report::Answered { call, .. } | Report::Declined(call) => vec![*call],
            Report::GivenBack(calls) => calls.clone(),
            Report::Gone => {
                let own = self.calls.iter().filter(|(_, entry)| entry.instance == Some(id));
                own.map(|(call, _)| *call).collect()
            }
            _ => return,
        };
        released.into_iter().for_each(|call| self.end_if_cancelled(call));
    }

    fn start_failed(&mut self, id: InstanceId, failure: &Failure, now: Time) {
        if let Some(pool) = self.scaler.starting_pool(id) {
            let said = [Some(&failure.message), failure.trace.as_ref()].into_iter().flatten();
            let why = said.map(|text| text.trim_end()).collect::<Vec<_>>().join("\n");
            let failed = self.warming.take_failed(pool, &mut self.scaler).into_iter();
            self.effects.extend(failed.map(|plan| Effect::Warmed(plan, Err(why.clone()))));
        }
        let began = self.starts.get(&id).map_or(now, |start| start.start);
        for call in self.scaler.start_failed(id, now) {
            let entry = self.calls.get_mut(&call).expect("the scaler has only calls of the table");
            // Its owner may well be able to start the function.
            if entry.call.source == CallSource::Overflow {
                self.give_back(call);
                continue;
            }
            entry.count_cold_start(began..now);
            let record = entry.record(now);
            self.end(record, Err(Box::new(failure.clone())));
        }
    }

    /// Has a call wait and run again, if its failure asks for that. Returns false if it must fail.
    fn defer(&mut self, call: CallId, failure: &mut Failure, now: Time) -> bool {
        let Some(Value::Float(seconds)) = failure.data.field(RETRY_AFTER) else { return false };
        let time = Duration::try_from_secs_f64(*seconds).unwrap_or_default().min(MAX_DEFERRAL);
        let entry = self.calls.get_mut(&call).expect("the scaler has only calls of the table");
        if entry.deferrals == MAX_DEFERRALS {
            failure.message += &format!(", and has asked that {MAX_DEFERRALS} times before");
            return false;
        }
        (entry.deferrals, entry.began_at, entry.instance) = (entry.deferrals + 1, None, None);
        if let Some(limiter) = self.rate_limiters.get_mut(&entry.pool()) {
            limiter.hold_until(now + time);
            let (version, function) = (entry.version.clone(), entry.call.function);
            self.effects.push_back(Effect::HoldRate { version, function, time });
        }
        self.deferred.insert((now + time, call));
        self.events.push_back(Event::CallRequeued(call));
        true
    }

    fn lost(&mut self, id: InstanceId, failure: Option<Box<Failure>>, now: Time) {
        for call in self.scaler.take_shared(id).into_iter().chain(self.scaler.lost(id, now)) {
            self.lose(call, failure.clone(), now);
        }
    }

    fn lose(&mut self, call: CallId, failure: Option<Box<Failure>>, now: Time) {
        let entry = self.calls.get_mut(&call).expect("the scaler has only calls of the table");
        if failure.is_none() && entry.missed_deliveries < MAX_MISSED_DELIVERIES {
            entry.missed_deliveries += 1;
            return self.requeue(call, now);
        }
        let message = "its instances keep ending before they can be given the call";
        let failure = failure.unwrap_or_else(|| Failure::new(FailureKind::Crashed, message));
        let record = entry.record(now);
        self.end(record, Err(failure));
    }

    /// Queues a call again, without counting a failed attempt.
    fn requeue(&mut self, call: CallId, now: Time) {
        self.calls.entry(call).and_modify(|entry| entry.began_at = None);
        self.enqueue(call, now);
        self.events.push_back(Event::CallRequeued(call));
    }

    fn end(&mut self, record: CallRecord<V>, outcome: Outcome) {
        let call = record.call.id;
        if let Some(entry) = self.calls.remove(&call) {
            self.leave_rate_limiter(entry.pool(), call, record.until);
        }
        self.effects.push_back(Effect::CallEnded(record, outcome.clone()));
        self.events.push_back(Event::CallEnded(call, outcome));
    }
}
