//! Steps that hold no instance. They run at the home, which keeps the deadlines, signals and
//! children.

use levada_proto::peer::{FailureToken, RequestId};
use levada_proto::{Epoch, Value};

use crate::actions::{Action, Notice};
use crate::state::{Engine, OpenCall, Stage};
use crate::types::{CallId, Lineage, Outcome, Place, Wait};

impl Engine {
    pub(crate) fn begin_wait(&mut self, place: Place, wait: Wait) {
        let Some(run) = self.runs.get_mut(&place.epoch) else { return };
        run.waits += 1;
        let failure_token = run.cancellation(&place).map(FailureToken::Stopped);
        let (Place { op, scope, .. }, is_withdrawn) = (place.clone(), failure_token.is_some());
        let (span, redrives) = (run.context.span, run.context.redrives);
        let lineage = Lineage { after: self.cause, span, redrives };
        let waiting = OpenCall::new(place.clone(), Value::Null, Stage::Waiting);
        let request = self.await_home(OpenCall { failure_token, ..waiting });
        self.ask_home(request, op, &scope, |step| Notice::Await {
            request,
            step,
            wait,
            place,
            lineage,
            is_withdrawn,
        });
    }

    pub(crate) fn withdraw(&mut self, epoch: Epoch, id: CallId) {
        let notice = Notice::Withdraw(self.request(epoch, id));
        self.actions.push_back(Action::Notice(self.runs[&epoch].context.run, notice));
    }

    pub(crate) fn wait_ended(&mut self, request: RequestId, outcome: Outcome) {
        let Some(OpenCall { place, failure_token, .. }) = self.close_call(CallId(request.call))
        else {
            return;
        };
        let run = self.runs.get_mut(&place.epoch).expect("a call's run is live");
        run.waits -= 1;
        self.cause = place.mark();
        let routes = run.routes.clone();
        match (outcome, failure_token) {
            (Ok(value), _) => self.end_op(&routes, place, Ok(value)),
            (Err(_), Some(failure_token)) => self.end_op(&routes, place, Err(failure_token)),
            (Err(failure), None) => self.fail_step(&routes, place, failure),
        }
    }
}
