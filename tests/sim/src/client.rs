//! A client that wants one result, and holds the cluster to all that it has acknowledged.

use std::sync::Arc;

use levada_home::{End, Home, Key, Refusal, Request, Run, Signal, Status};
use levada_proto::{Durability, FailureKind, NodeId, RunId};
use tokio::time::{sleep, timeout};

use crate::executions::value;
use crate::node::Machine;
use crate::world::World;

pub(crate) struct Client {
    world: Arc<World>,
    number: usize,
    node: NodeId,
    has_key: bool,
    run: Option<RunId>,
    /// The latest that was acknowledged.
    round: u32,
    /// What that round was said to have ended with.
    end: Option<String>,
    /// Which run and round has acknowledged how many signals.
    signalled: (Option<(RunId, u32)>, usize),
}

impl Client {
    pub fn new(world: &Arc<World>, number: usize) -> Self {
        let (node, has_key) = (world.any_node(), world.chance(3));
        Self {
            world: world.clone(),
            number,
            node,
            has_key,
            run: None,
            round: 0,
            end: None,
            signalled: (None, 0),
        }
    }

    /// Returns with the workflow's own result. Called again, it checks that this has stayed.
    pub async fn get_result(mut self) -> Self {
        loop {
            sleep(self.world.delay(11)).await;
            let Some(life) = self.world.life(self.node) else { continue };
            let Some(home) = life.home.get().and_then(|home| home.upgrade()) else { continue };
            tokio::select! {
                biased;
                () = life.crashed.wait() => {}
                outcome = self.ask(&home) => match outcome {
                    Ok(true) => return self,
                    Ok(false) => {}
                    Err(Refusal::Disk(_)) => self.world.count("runs refused by a disk"),
                    Err(Refusal::Full) => {}
                    Err(other) => panic!("{other}"),
                },
            }
        }
    }

    async fn ask(&mut self, home: &Arc<Home<Machine>>) -> Result<bool, Refusal> {
        let (world, is_awaited) = (self.world.clone(), self.world.chance(2));
        let is_durable = world.workflow.durability != Durability::None;
        let run = match self.run.and_then(|id| home.find(id)) {
            Some(run) if !self.has_key => run,
            None if self.run.is_some() && is_durable => panic!("an acknowledged run is lost"),
            _ => home.accept(self.request(is_awaited))?,
        };
        self.send_signals(home, &run).await?;
        if !is_awaited || timeout(world.delay(13), run.wait()).await.is_err() {
            run.secure().await?;
            self.note_acknowledged(&run);
            if world.misfortune("cancels", 15) {
                run.cancel(false);
            }
        }
        run.wait().await?;
        self.note_acknowledged(&run);
        let end = home.end_of(&run).await.unwrap().expect("it has ended");
        let text = format!("{end:?}");
        assert_eq!(
            *self.end.get_or_insert(text.clone()),
            text,
            "an acknowledged result has changed"
        );
        if self.is_final(run.id, &end) || !is_durable {
            return Ok(true);
        }
        let again = home.redrive(run.id)?;
        again.secure().await?;
        world.count("redrives");
        self.note_acknowledged(&again);
        Ok(false)
    }

    /// No more than the run needs, so it hangs if one is lost.
    async fn send_signals(&mut self, home: &Arc<Home<Machine>>, run: &Run) -> Result<(), Refusal> {
        let world = self.world.clone();
        // Only `step` durability keeps what took them across a redrive.
        let round = if world.workflow.durability == Durability::Step { 0 } else { run.head.round };
        if self.signalled.0 != Some((run.id, round)) {
            self.signalled = (Some((run.id, round)), 0);
        }
        while let Some(name) = world.case.signals.get(self.signalled.1) {
            sleep(world.delay(10)).await;
            let key = Key { text: format!("{round} {}", self.signalled.1).into(), digest: [0; 32] };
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
            target: self.world.target(self.number),
            parent: None,
            scheduled_at: None,
            trace: None,
            key: self.has_key.then_some(Key { text: name, digest: [0; 32] }),
            input: value(&self.world.case.input),
            is_awaited,
            charge: Box::new(()),
        }
    }

    fn note_acknowledged(&mut self, run: &Run) {
        if self.world.workflow.durability != Durability::None {
            assert_eq!(self.run.unwrap_or(run.id), run.id, "a key has begun two runs");
            assert!(run.head.round >= self.round, "an acknowledged redrive is lost");
            let started = self.world.started.lock();
            let mut own = started.iter().filter(|(client, _)| *client == self.number);
            assert!(
                !self.has_key || own.all(|(_, id)| *id == run.id),
                "two runs with one key have made calls"
            );
        }
        if (self.run, self.round) != (Some(run.id), run.head.round) {
            (self.run, self.round, self.end) = (Some(run.id), run.head.round, None);
        }
    }

    /// False if it ended by bad luck.
    fn is_final(&self, run: RunId, end: &End) -> bool {
        match (end.failure.as_ref().map(|failure| failure.kind), &self.world.case.output) {
            (None, Some(expected)) => {
                let output = serde_json::from_str(&end.value.text).unwrap();
                // As text, so that the order of keys counts.
                assert_eq!(
                    self.world.executions.lock().check_output(run, output).to_string(),
                    expected.to_string()
                );
                assert_eq!(end.ended.status, Status::Succeeded);
                true
            }
            (Some(FailureKind::Failed | FailureKind::Timeout), None) => true,
            (Some(FailureKind::Exception | FailureKind::Cancelled), _) => false,
            (_, expected) => panic!("expected {expected:?}, but got {end:?}"),
        }
    }
}
