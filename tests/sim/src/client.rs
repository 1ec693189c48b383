//! A client that wants one result, and holds the cluster to all that it has acknowledged.

use std::sync::Arc;

use levada_home::{End, Home, Key, Refusal, Request, Run, Status};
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
}

impl Client {
    pub fn new(world: &Arc<World>, number: usize) -> Self {
        let (node, has_key) = (world.any_node(), world.chance(3));
        Self { world: world.clone(), number, node, has_key, run: None, round: 0, end: None }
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
        if !is_awaited || timeout(world.delay(13), run.wait()).await.is_err() {
            run.secure().await?;
            self.note_acknowledged(&run);
            if world.misfortune("cancels", 15) {
                run.cancel();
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

    fn request(&self, is_awaited: bool) -> Request<Machine> {
        let name: Arc<str> = self.number.to_string().into();
        Request {
            workflow: "model".into(),
            version_id: name.clone(),
            version: self.number,
            durability: self.world.workflow.durability,
            timeout: None,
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
            (Some(FailureKind::Failed), None) => true,
            (Some(FailureKind::Exception | FailureKind::Cancelled), _) => false,
            (_, expected) => panic!("expected {expected:?}, but got {end:?}"),
        }
    }
}
