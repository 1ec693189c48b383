//! The world outside the cluster, on which calls have their effects. It knows nothing of records.
//!
//! Each execution of a call replaces the effect of the one before it. A call builds on the effects
//! of the calls that it follows, whether or not it reads their values. A call in a `catch`, or a
//! cleanup that is told of an error, undoes the effects of its `try`. Other systems ignore a call
//! whose id they have seen. The checks say what a user would call right in such a world.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use levada_model::{CallKey, Case};
use levada_proto::{Durability, RunId};
use serde_json::Value as Json;

use crate::nonces::{with_nonce, without_nonces};
use crate::places::{Part, Position};
use crate::versions::ON_FAILURE;

/// The time without trouble after which finished work is safe under `run` durability. Most of it is
/// for the simulation's slow messages and disks.
const WRITING_TIME: Duration = Duration::from_secs(5);

/// A call as it begins.
pub(crate) struct Attempt {
    /// The call's run, or the parent for the call of a child run.
    pub run: RunId,
    pub redrives: u32,
    pub position: Position,
    /// The call's id, or `None` for the call of a child run.
    pub id: Option<String>,
    pub function: String,
    pub arguments: Json,
    pub at: Duration,
    /// True if the call will fail and, if it is in a handler, must be made good.
    pub is_owed: bool,
}

/// Lets a run do again some steps that it began up to its redrive of this number.
pub(crate) struct Excuse {
    pub run: RunId,
    pub redrives: u32,
    pub may_repeat: Box<dyn Fn(&str) -> bool + Send>,
}

impl Excuse {
    fn covers(&self, Attempt { run, redrives, position, .. }: &Attempt) -> bool {
        *run == self.run && *redrives <= self.redrives && (self.may_repeat)(&position.key.0)
    }
}

struct Execution {
    attempt: Attempt,
    /// The executions whose values it was given.
    read: BTreeSet<usize>,
    /// For each call that it follows, the execution whose effect it found.
    found: BTreeMap<CallKey, Option<usize>>,
    is_undone: bool,
    /// True if the user has asked for it to be done again, or has changed something before it.
    is_excused: bool,
    finished: Option<Finished>,
}

/// The evidence that a call had finished: a later call has begun.
#[derive(Clone, Copy)]
struct Finished {
    at: Duration,
    redrives: u32,
    /// True if both calls are in one `try`, which a failure may yet make begin anew.
    is_in_open_try: bool,
}

pub(crate) struct Outside {
    durability: Durability,
    /// Whether any finished call may be left off the record for the size of its value.
    pub leaves_values_out: bool,
    pub troubles: Vec<Range<Duration>>,
    all: Vec<Execution>,
    /// Each call's latest execution, whose effect stands.
    latest: BTreeMap<(RunId, CallKey), usize>,
    by_id: BTreeMap<String, usize>,
    excuses: Vec<Excuse>,
}

impl Outside {
    pub fn new(durability: Durability) -> Self {
        let (troubles, all, latest, by_id, excuses) = Default::default();
        Self { durability, leaves_values_out: false, troubles, all, latest, by_id, excuses }
    }

    /// Checks and executes a call, and returns its value. `case` is the version that the run is on.
    pub fn execute(&mut self, attempt: Attempt, case: &Case) -> Json {
        let (index, run, key) = (self.all.len(), attempt.run, attempt.position.key.clone());
        let (arguments, read) = without_nonces(attempt.arguments.clone());
        let follows = case.calls.get(&key).into_iter().flatten();
        let found = follows.map(|key| (key.clone(), self.latest(run, key))).collect();
        let (salt, data) = (arguments["salt"].as_u64().unwrap(), &arguments["data"]);
        let result = levada_model::call(&attempt.function, salt, data);
        let is_excused = self.excuses.iter().any(|excuse| excuse.covers(&attempt));
        let (is_undone, finished) = (false, None);
        let new = Execution { attempt, read, found, is_undone, is_excused, finished };
        if let Some(before) = self.latest(run, &key) {
            self.check_repeat(&self.all[before], &new);
        }
        self.check_id(&new);
        self.check_handlers_are_done(&new.attempt);
        self.undo_for(&new.attempt);
        self.note_finished_before(&new);
        self.by_id.extend(new.attempt.id.clone().map(|id| (id, index)));
        self.latest.insert((run, key), index);
        self.all.push(new);
        with_nonce(result, index)
    }

    /// Applies an excuse to the calls so far, and to those that a lost home's peers may yet begin.
    pub fn excuse(&mut self, excuse: Excuse) {
        self.all.iter_mut().for_each(|it| it.is_excused |= excuse.covers(&it.attempt));
        self.excuses.push(excuse);
    }

    /// Checks that one execution of the workflow could have left the world so, and given this
    /// output. Returns the plain output.
    pub fn check_success(&self, run: RunId, case: &Case, output: Json) -> Json {
        let (output, read) = without_nonces(output);
        self.check_stand(run, &read, "the output");
        for (key, follows) in &case.calls {
            let index = self.latest(run, key).unwrap_or_else(|| panic!("{key:?} was skipped"));
            let execution = &self.all[index];
            assert!(!execution.is_undone, "{key:?} was kept, though a handler undid it");
            self.check_stand(run, &execution.read, &format!("{key:?}"));
            for earlier in follows {
                let is_before = self.latest(run, earlier).is_some_and(|earlier| earlier < index);
                assert!(is_before, "{key:?} was kept, though {earlier:?} before it was done again");
            }
        }
        output
    }

    /// Checks that even readers whose work was lost saw one value for each call, as `step`
    /// durability promises.
    pub fn check_all_readers(&self) {
        let mut chosen = BTreeMap::new();
        for index in self.all.iter().flat_map(|execution| &execution.read) {
            if let Some(id) = &self.all[*index].attempt.id {
                assert_eq!(
                    *chosen.entry(id).or_insert(index),
                    index,
                    "readers saw two values of {id}"
                );
            }
        }
    }

    pub fn has_called(&self, run: RunId, redrives: u32, step: &str) -> bool {
        let mut attempts = self.all.iter().map(|execution| &execution.attempt);
        attempts
            .any(|made| (made.run, made.redrives, &*made.position.key.0) == (run, redrives, step))
    }

    fn latest(&self, run: RunId, key: &CallKey) -> Option<usize> {
        self.latest.get(&(run, key.clone())).copied()
    }

    fn check_stand(&self, run: RunId, read: &BTreeSet<usize>, reader: &str) {
        for &index in read {
            let Attempt { run: its_run, position: Position { key, .. }, .. } =
                &self.all[index].attempt;
            assert_eq!(*its_run, run, "a value came from another run");
            let stands = self.latest(run, key) == Some(index);
            assert!(stands, "{reader} has the value of an earlier execution of {key:?}");
        }
    }

    fn check_repeat(&self, before: &Execution, new: &Execution) {
        let Attempt { redrives, position, at, id, .. } = &new.attempt;
        if before.is_excused || self.durability == Durability::None {
            return;
        }
        if let Some(finished) = before.finished {
            let writing = finished.at..(finished.at + WRITING_TIME).min(*at);
            let disturbs = |trouble: &Range<Duration>| {
                trouble.start <= writing.end && writing.start <= trouble.end
            };
            let is_safe = self.durability == Durability::Step
                || !self.leaves_values_out && !self.troubles.iter().any(disturbs);
            let begins_anew = finished.is_in_open_try && finished.redrives < *redrives;
            assert!(!is_safe || begins_anew, "{:?} had finished, and was done again", position.key);
        }
        let is_the_same_call =
            before.found == new.found && position.tries.is_empty() && position.key.0 != ON_FAILURE;
        if is_the_same_call && self.durability == Durability::Step {
            assert_eq!(&before.attempt.id, id, "an interrupted call could take effect twice");
        }
    }

    /// Checks that a call may reuse its id. Another system would take it for the earlier call with
    /// that id, and do nothing.
    fn check_id(&self, new: &Execution) {
        let Some((id, &earlier)) =
            new.attempt.id.as_ref().and_then(|id| self.by_id.get_key_value(id))
        else {
            return;
        };
        let earlier = &self.all[earlier];
        if self.durability != Durability::None {
            assert!(!earlier.is_undone, "{id} is the id of a call that a handler undid");
        }
        if self.durability == Durability::Step {
            // Whether a cleanup has an error to see is on record, like any other value.
            assert_eq!(
                earlier.attempt.arguments, new.attempt.arguments,
                "{id} has other arguments"
            );
        }
    }

    /// Checks that no `try` begins anew while a call of its handlers, such as a refund, stands
    /// failed. A `try` inside another is left for that one to clean up after.
    fn check_handlers_are_done(&self, Attempt { run, position, .. }: &Attempt) {
        let Some((block, Part::Try)) = position.tries.last() else { return };
        let standing =
            self.latest.iter().filter(|(key, _)| key.0 == *run).map(|(_, index)| &self.all[*index]);
        for Execution { attempt, is_excused, .. } in standing {
            let is_its_handler = matches!(&attempt.position.tries[..], [(its, part)] if its == block && *part != Part::Try);
            let is_owed = is_its_handler
                && attempt.is_owed
                && !is_excused
                && self.durability == Durability::Step;
            assert!(
                !is_owed,
                "{:?} began anew, though {:?} had failed",
                block, attempt.position.key
            );
        }
    }

    fn undo_for(&mut self, Attempt { run, position, arguments, .. }: &Attempt) {
        let cleaned = position.tries.first().filter(|_| arguments["undoes"] == true);
        let caught = position.tries.iter().filter(|(_, part)| *part == Part::Catch);
        for (block, _) in caught.chain(cleaned) {
            let inside = (block.clone(), Part::Try);
            for execution in self.all.iter_mut().filter(|execution| execution.attempt.run == *run) {
                execution.is_undone |= execution.attempt.position.tries.contains(&inside);
            }
        }
    }

    fn note_finished_before(&mut self, new: &Execution) {
        let Attempt { position, arguments, redrives, at, .. } = &new.attempt;
        // A cleanup that sees no error shows that the steps of its own `try` have succeeded.
        let open = &position.tries[usize::from(arguments["undoes"] == false)..];
        // Any other call in a handler may follow a failure, and so shows nothing.
        if open.iter().any(|(_, part)| *part != Part::Try) {
            return;
        }
        let mut todo: Vec<usize> = new.found.values().flatten().copied().collect();
        while let Some(index) = todo.pop() {
            let earlier = &mut self.all[index];
            let is_open = |(block, _): &(CallKey, Part)| open.iter().any(|(own, _)| own == block);
            let is_in_open_try = earlier.attempt.position.tries.iter().any(is_open);
            if earlier.finished.is_none_or(|known| known.is_in_open_try && !is_in_open_try) {
                earlier.finished = Some(Finished { at: *at, redrives: *redrives, is_in_open_try });
                todo.extend(earlier.found.values().flatten());
            }
        }
    }
}
