//! One agent's way to the simulated database, on which requests and answers are lost or late.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use levada_home::database::{
    Claim, Commit, Database, Fence, Found, Lookup, Loss, Renewal, Standing,
};
use levada_home::queues::Turns;
use levada_home::{Filter, Head, Queue};
use levada_journal::Slot;
use levada_proto::{NodeId, RunId, TermId};
use tokio::time::sleep;

use crate::node::Agent;
use crate::tables::Tables;

pub struct Connection(pub(crate) Arc<Agent>);

impl Connection {
    async fn ask<T>(&self, request: impl FnOnce(&mut Tables) -> T) -> io::Result<T> {
        let world = &self.0.world;
        self.travel().await?;
        let answer = request(&mut world.tables.lock());
        self.travel().await?;
        if world.misfortune("answers lost", 40) { self.fail().await } else { Ok(answer) }
    }

    /// Does the same as `ask`. The request may also arrive long after it was given up.
    async fn write<T>(
        &self,
        request: impl FnOnce(&mut Tables) -> T + Send + 'static,
    ) -> io::Result<T> {
        let world = &self.0.world;
        self.0.thaw().await;
        if !world.misfortune("requests late", 60) {
            return self.ask(request).await;
        }
        world.later(world.delay(13), |world| drop(request(&mut world.tables.lock())));
        self.fail().await
    }

    async fn travel(&self) -> io::Result<()> {
        let world = &self.0.world;
        self.0.thaw().await;
        sleep(world.delay(4)).await;
        self.0.thaw().await;
        if world.is_cut_from_database(self.0.node) { self.fail().await } else { Ok(()) }
    }

    async fn fail<T>(&self) -> io::Result<T> {
        let (world, takes) = (&self.0.world, self.0.world.delay(11));
        world.note_trouble(takes + Duration::from_secs(1));
        sleep(takes).await;
        Err(io::ErrorKind::NotConnected.into())
    }
}

impl Database for Connection {
    /// It is small, so that most values are uploaded.
    const CHUNK_BYTES: usize = 96;

    async fn begin_term(&self, term: TermId, node: NodeId) -> io::Result<()> {
        self.write(move |tables| tables.begin_term(term, node)).await
    }

    async fn renew(&self, term: TermId, renewal: Renewal) -> io::Result<Standing> {
        self.write(move |tables| tables.renew(term, renewal)).await
    }

    async fn commit(
        &self,
        fence: Fence,
        commits: &[Commit],
    ) -> io::Result<Result<Vec<usize>, Loss>> {
        let commits = commits.to_vec();
        self.write(move |tables| tables.commit(fence, &commits)).await
    }

    async fn claim(
        &self,
        fence: Fence,
        claim: Claim,
    ) -> io::Result<Result<Vec<(RunId, Head)>, Loss>> {
        self.write(move |tables| tables.claim(fence, claim)).await
    }

    async fn upload(&self, _: TermId, value: i64, number: u32, chunk: &[u8]) -> io::Result<()> {
        self.ask(|tables| tables.upload(value, number, chunk)).await
    }

    async fn read(&self, run: RunId, slot: &Slot) -> io::Result<Option<Bytes>> {
        self.ask(|tables| tables.read(run, slot)).await
    }

    async fn slots(&self, run: RunId, first: &Slot, limit: usize) -> io::Result<Vec<Slot>> {
        self.ask(|tables| tables.slots(run, first, limit)).await
    }

    async fn find(&self, lookup: Lookup<'_>) -> io::Result<Option<Found>> {
        self.ask(|tables| tables.find(lookup)).await
    }

    async fn list(&self, filter: &Filter, limit: usize) -> io::Result<Vec<Found>> {
        self.ask(|tables| tables.list(filter, limit)).await
    }

    async fn turns(&self, queues: &[Queue]) -> io::Result<Vec<Turns>> {
        self.ask(|tables| queues.iter().map(|queue| tables.turns(queue)).collect()).await
    }

    async fn has_moved_in(&self, node: NodeId) -> io::Result<bool> {
        self.ask(|tables| tables.has_moved_in(node)).await
    }

    async fn report_rewind(&self) -> io::Result<()> {
        panic!("a database that lost nothing was taken to have gone back in time")
    }
}
