//! A client that wants one result, and holds the cluster to all that it has acknowledged.

use std::io::ErrorKind;
use std::sync::Arc;

use levada_home::{End, Home, Key, Redrive, Refusal, Request, Run, Signal, Status};
use levada_proto::{Durability, FailureKind, NodeId, RunId};
use levada_workflow::OpKind;
use tokio::time::{sleep, timeout};

use crate::node::Machine;
use crate::nonces::value;
use crate::outside::Excuse;
use crate::places::is_in_a_catch;
use crate::versions::{ON_FAILURE, Version};
use crate::world::{Storage, World};

pub(crate) struct Client {
    world: Arc<World>,
    number: usize,
    node: NodeId,
    first_node: NodeId,
    has_key: bool,
    run: Option<RunId>,
    /// The run's number of redrives, as last acknowledged.
    redrives: u32,
    /// How the run was said to have ended after that many redrives.
    end: Option<String>,
    /// The run and redrive that signals were sent to, and how many it has acknowledged.
    signalled: (Option<(RunId, u32)>, usize),
}

impl Client {
    pub fn new(world: &Arc<World>, number: usize) -> Self {
        let (node, has_key) = (world.any_node(), world.chance(3));
        Self {
            world: world.clone(),
            number,
            node,
            first_node: node,
            has_key,
            run: None,
            redrives: 0,
            end: None,
            signalled: (None, 0),
        }
    }

    /// Returns once the run has the workflow's own result. A second call checks that it is still
    /// there.
    pub async fn get_result(mut self) -> Self {
        loop {
            sleep(self.world.delay(11)).await;
            self.wander();
            let Some(agent) = self.world.agent(self.node) else { continue };
            let Some(home) = agent.home() else { continue };
            let outcome = tokio::select! {
                biased;
                () = agent.crashed.wait() => continue,
                outcome = self.ask(&home) => outcome,
            };
            match outcome {
                Ok(true) => return self,
                Ok(false) | Err(Refusal::Full | Refusal::Moved | Refusal::KeyTaken) => {}
                Err(Refusal::Disk(_) | Refusal::NotYetDurable(..)) => {
                    self.world.count("runs refused by a disk")
                }
                Err(Refusal::Unavailable(_)) => {
                    self.world.count("requests refused for the database")
                }
                // A redrive whose outcome it never heard has come first.
                Err(Refusal::NotFailed) if self.world.storage != Storage::Journals => {}
                Err(Refusal::Unknown | Refusal::KeyOnly(..)) => {
                    self.check_gave_way();
                    return self;
                }
                Err(other) => panic!("{other}"),
            }
        }
    }

    /// Sometimes turns to another node, if both have all their runs in the database.
    fn wander(&mut self) {
        let world = &self.world;
        if world.storage != Storage::Journals
            && world.versions.durability() != Durability::None
            && world.chance(4)
        {
            let (other, tables) = (world.any_node(), world.tables.lock());
            if tables.has_moved_in(self.node) && tables.has_moved_in(other) {
                self.node = other;
            }
        }
    }

    async fn ask(&mut self, home: &Arc<Home<Machine>>) -> Result<bool, Refusal> {
        let (world, is_awaited) = (self.world.clone(), self.world.chance(2));
        let is_durable = world.versions.durability() != Durability::None;
        let known = match self.run.filter(|_| !self.has_key) {
            Some(id) => home.locate(id).await?,
            None => None,
        };
        let run = match known {
            Some(run) => run,
            None if self.run.is_some() && is_durable && !self.has_key => {
                return Err(Refusal::Unknown);
            }
            None => {
                let ahead = world.watch.lock().queues.acknowledged.clone();
                let run = home.accept_once(self.request(is_awaited)).await?;
                // A request with a key may have found an earlier run.
                let own = (!self.has_key).then_some(((run.id, 0), ahead));
                world.watch.lock().queues.ahead.extend(own);
                run
            }
        };
        if let Some(other) = run.other_home() {
            self.node = other.unwrap_or(self.node);
            return Ok(false);
        }
        self.send_signals(home, &run).await?;
        if !is_awaited || timeout(world.delay(13), run.wait()).await.is_err() {
            run.wait_until_durable().await?;
            self.note_acknowledged(&run);
            if world.misfortune("cancels", 15) {
                world.watch.lock().ending.insert(run.id);
                run.cancel(false);
            }
        }
        run.wait().await?;
        self.note_acknowledged(&run);
        let end = match home.end_of(&run).await {
            Ok(Some(end)) => end,
            Ok(None) if world.storage != Storage::Journals => return Ok(false),
            Err(error) if error.kind() == ErrorKind::NotConnected => return Ok(false),
            other => other.map_err(|_| Refusal::Unknown)?.expect("it has ended"),
        };
        let text = format!("{end:?}");
        assert_eq!(
            *self.end.get_or_insert(text.clone()),
            text,
            "an acknowledged result has changed"
        );
        self.check_on_failure(&run, &end);
        if self.is_final(&run, &end) || !is_durable {
            return Ok(true);
        }
        let ahead = world.watch.lock().queues.acknowledged.clone();
        let again = home.redrive(run.id, &self.choose_redrive(&run, &end)).await?;
        again.wait_until_durable().await?;
        world.watch.lock().queues.ahead.insert((again.id, again.head.redrives), ahead);
        world.count("redrives");
        self.note_acknowledged(&again);
        Ok(false)
    }

    /// Checks that a missing run may be missing: it had ended, and made room on a full disk.
    fn check_gave_way(&self) {
        let has_ended = self.run.is_none_or(|run| self.world.watch.lock().ending.contains(&run));
        assert!(
            has_ended
                && self.world.disk(self.first_node).has_been_full()
                && self.world.storage != Storage::Database,
            "an acknowledged run is lost"
        );
        self.world.count("runs dropped for a full disk");
    }

    fn version(&self, run: &Run) -> Arc<Version> {
        self.world.versions.with_id(&run.head.version).clone()
    }

    fn choose_redrive(&self, run: &Run, end: &End) -> Redrive {
        let (world, versions) = (&self.world, &self.world.versions);
        let takes_latest = world.misfortune("redrives on the latest version", 3);
        let graph = &versions.first.workflow.graph;
        let steps =
            Vec::from_iter(graph.ops().map(|(_, op)| &op.label).filter(|id| id.starts_with('s')));
        let from = world
            .misfortune("redrives from a step", 5)
            .then(|| steps[world.below(steps.len())].clone());
        let from = self.is_stuck_in_a_catch(run, end).then(|| "s1".to_owned()).or(from);
        let is_new = takes_latest && Arc::ptr_eq(&self.version(run), &versions.first);
        for step in from.iter().chain(is_new.then_some(&versions.edited_step)) {
            let (redrives, may_repeat) =
                (run.head.redrives, Box::new(versions.first.may_follow(step)));
            world.outside.lock().excuse(Excuse { run: run.id, redrives, may_repeat });
        }
        world.tell_story(format_args!(
            "{} is redriven from {from:?}, latest: {takes_latest}",
            run.id
        ));
        Redrive { takes_latest, from }
    }

    /// Returns true if bad luck in an earlier redrive has led into a `catch` that can never finish.
    /// Only the user can say that the run may go on without that.
    fn is_stuck_in_a_catch(&self, run: &Run, end: &End) -> bool {
        let version = self.version(run);
        let (graph, step) = (
            &version.workflow.graph,
            end.failure.as_ref().and_then(|failure| failure.step.as_ref()),
        );
        let op = graph
            .ops()
            .find(|(_, op)| Some(&op.label) == step && !matches!(op.kind, OpKind::Call(_)));
        let was_unlucky = self
            .world
            .watch
            .lock()
            .unlucky
            .iter()
            .any(|(id, redrives)| *id == run.id && *redrives < run.head.redrives);
        was_unlucky && op.is_some_and(|(op, _)| is_in_a_catch(graph, op))
    }

    /// Checks that, under `step` durability, `on_failure` runs in each redrive that fails, and in
    /// no other.
    fn check_on_failure(&self, run: &Run, end: &End) {
        let versions = &self.world.versions;
        let has_run = self.world.outside.lock().has_called(run.id, run.head.redrives, ON_FAILURE);
        if versions.has_on_failure && versions.durability() == Durability::Step {
            assert_eq!(has_run, end.ended.status == Status::Failed, "`on_failure` after {end:?}");
        }
    }

    /// Sends only the signals that the run needs, so it hangs if one is lost. After a redrive they
    /// are sent again with the same keys, since the client cannot know which of them the run needs
    /// anew.
    async fn send_signals(&mut self, home: &Arc<Home<Machine>>, run: &Run) -> Result<(), Refusal> {
        let (world, version) = (self.world.clone(), self.version(run));
        if self.signalled.0 != Some((run.id, run.head.redrives)) {
            self.signalled = (Some((run.id, run.head.redrives)), 0);
        }
        let names = &version.case().signals;
        while let Some(name) = names.get(self.signalled.1) {
            sleep(world.delay(10)).await;
            let earlier = names[..self.signalled.1].iter().filter(|other| *other == name).count();
            let key = Key::without_input(earlier.to_string().into());
            let payload = value(&levada_model::PAYLOAD.into());
            let signal = Signal { name: name.as_str().into(), key: Some(key), payload };
            match home.signal(run.clone(), signal).await {
                Err(Refusal::Ended) => break,
                sent => sent?,
            }
            self.note_acknowledged(run);
            self.signalled.1 += 1;
        }
        Ok(())
    }

    fn request(&self, is_awaited: bool) -> Request<Machine> {
        let name: Arc<str> = self.number.to_string().into();
        Request {
            target: self.world.versions.first.target(),
            parent: None,
            scheduled_at: None,
            trace: None,
            key: self.has_key.then_some(Key::without_input(name)),
            queue: self.world.versions.queue(),
            input: value(&self.world.versions.first.case().input),
            is_awaited,
            charge: Box::new(()),
        }
    }

    fn note_acknowledged(&mut self, run: &Run) {
        self.world.watch.lock().queues.acknowledged.insert((run.id, run.head.redrives));
        if self.world.versions.durability() != Durability::None {
            assert_eq!(self.run.unwrap_or(run.id), run.id, "a key has begun two runs");
            assert!(run.head.redrives >= self.redrives, "an acknowledged redrive is lost");
            let started = self.world.started.lock();
            let mut own = started.iter().filter(|(key, _)| **key == self.number.to_string());
            assert!(
                !self.has_key || own.all(|(_, id)| *id == run.id),
                "two runs with one key have made calls"
            );
        }
        if (self.run, self.redrives) != (Some(run.id), run.head.redrives) {
            (self.run, self.redrives, self.end) = (Some(run.id), run.head.redrives, None);
        }
    }

    /// Checks how a run ended. Returns false if it ended by bad luck.
    fn is_final(&self, run: &Run, end: &End) -> bool {
        let (version, world) = (self.version(run), &self.world);
        let was_unlucky = world.watch.lock().unlucky.contains(&(run.id, run.head.redrives));
        match (end.failure.as_ref().map(|failure| failure.kind), &version.case().output) {
            (None, Some(expected)) => {
                let output = serde_json::from_str(&end.value.text).unwrap();
                let output = world.outside.lock().check_success(run.id, version.case(), output);
                // Compare as text, so that the order of keys counts.
                assert_eq!(output.to_string(), expected.to_string());
                assert_eq!(end.ended.status, Status::Succeeded);
                true
            }
            (Some(FailureKind::Cancelled), _) => false,
            (Some(_), _) if was_unlucky => false,
            (Some(FailureKind::Failed | FailureKind::Timeout), None) => true,
            (Some(_), _) if self.is_stuck_in_a_catch(run, end) => false,
            (_, expected) => panic!("expected {expected:?}, but got {end:?}"),
        }
    }
}
