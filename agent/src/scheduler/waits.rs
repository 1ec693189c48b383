//! The records of a run's `sleep`, `wait` and `workflow` steps, which no instance sees.

use std::sync::Arc;

use levada_engine::{Lineage, Place, Time, Wait};
use levada_proto::RunId;
use levada_proto::peer::RequestId;
use levada_steplog::{Outcome, Step, Work};
use rustc_hash::FxHashMap;

use crate::catalog::Version;
use crate::recorder::{self, Recorder, micros};

/// Those under way, by the engine's number for each.
#[derive(Default)]
pub(super) struct Waits {
    runs: FxHashMap<u64, RunId>,
    by_run: FxHashMap<RunId, FxHashMap<u64, Waiting>>,
}

pub(super) struct Waiting {
    version: Arc<Version>,
    place: Place,
    lineage: Lineage,
    work: Work<'static>,
    input_bytes: u64,
    since: Time,
}

impl Waiting {
    pub fn new(
        version: &Arc<Version>,
        place: &Place,
        lineage: Lineage,
        wait: &Wait,
        since: Time,
    ) -> Self {
        let (work, input_bytes) = match wait {
            Wait::Sleep(_) => (Work::Sleep, 0),
            Wait::Signal { name, .. } => (Work::Wait { signal: name.to_string().into() }, 0),
            Wait::Child { workflow, input } => (
                Work::Child { workflow: workflow.to_string().into() },
                input.weight().total_bytes(),
            ),
        };
        Self { version: version.clone(), place: place.clone(), lineage, work, input_bytes, since }
    }

    fn so_far(&self, recorder: &Recorder, now: Time) -> Step<'_> {
        Step {
            source: recorder::source(&self.version.workflow, &self.place, 1),
            work: self.work.clone(),
            mark: self.place.mark(),
            after: self.lineage.after,
            queued_at: recorder.at(self.since),
            queue: 0,
            cold_start: 0,
            run: micros(now.saturating_sub(self.since)),
            peak_bytes: None,
            input_bytes: self.input_bytes,
            output_bytes: 0,
            outcome: Outcome::Running,
            redrive: self.lineage.redrives,
        }
    }

    fn record(
        &self,
        run: RunId,
        recorder: &Recorder,
        (outcome, output_bytes): (Outcome, u64),
        now: Time,
    ) {
        let describe = || Step { outcome, output_bytes, ..self.so_far(recorder, now) };
        recorder.note(run, &self.version.workflow, self.lineage, describe);
    }
}

impl Waits {
    pub fn begin(&mut self, run: RunId, request: RequestId, waiting: Waiting) {
        self.runs.insert(request.call, run);
        self.by_run.entry(run).or_default().insert(request.call, waiting);
    }

    pub fn end(
        &mut self,
        request: RequestId,
        outcome: &levada_engine::Outcome,
        recorder: &Recorder,
        now: Time,
    ) {
        if let Some((run, waiting)) = self.remove(request) {
            waiting.record(run, recorder, recorder::outcome(outcome), now);
        }
    }

    pub fn remove(&mut self, request: RequestId) -> Option<(RunId, Waiting)> {
        let run = self.runs.remove(&request.call)?;
        Some((run, self.by_run.get_mut(&run)?.remove(&request.call)?))
    }

    pub fn end_epoch(&mut self, run: RunId, recorder: &Recorder, now: Time) {
        for (call, waiting) in self.by_run.remove(&run).into_iter().flatten() {
            self.runs.remove(&call);
            waiting.record(run, recorder, (Outcome::Cancelled, 0), now);
        }
    }

    pub fn under_way(
        &self,
        run: RunId,
        recorder: &Recorder,
        now: Time,
    ) -> impl Iterator<Item = Step<'_>> {
        let all = self.by_run.get(&run).into_iter().flat_map(FxHashMap::values);
        all.map(move |waiting| waiting.so_far(recorder, now))
    }
}
