//! Keeps timetables in the database, where each workflow's next coordinator finds them.

use std::collections::BTreeMap;
use std::io;

use levada_database::{Client, Purpose};
use levada_proto::NodeId;
use levada_proto::cluster::Cluster;

use super::timetables::{Name, Tables, Timetables};

/// What the database has of the workflows that this node coordinates, each with its
/// `Coordinator::since`.
#[derive(Default)]
pub(super) struct SharedTables(BTreeMap<String, (u64, Tables)>);

impl SharedTables {
    /// Fetches the tables of each workflow that has just come to this node.
    pub async fn load(
        &mut self,
        client: &Client,
        timetables: &Timetables,
        cluster: &Cluster,
        node: NodeId,
    ) -> io::Result<()> {
        let own =
            || cluster.coordinators.iter().filter(|(_, it)| it.node == node && it.from.is_none());
        let is_current = |workflow: &String, since| {
            cluster.coordinators.get(workflow).is_some_and(|it| it.since == since)
        };
        self.0.retain(|workflow, (since, _)| is_current(workflow, *since));
        for (workflow, since) in Vec::from_iter(own().map(|(workflow, it)| (workflow, it.since))) {
            if self.0.contains_key(workflow) {
                continue;
            }
            let sql = "select tables from levada.timetables where workflow = $1";
            let row = client.query_row(Purpose::Lookup, sql, &[workflow]).await?;
            let tables: Option<Tables> =
                row.map(|row| serde_json::from_str(row.get(0))).transpose()?;
            let tables = tables.unwrap_or_default();
            for (schedule, table) in &tables {
                let name = Name { workflow, since, schedule };
                // This node's own file may be further on.
                if timetables.get(name).is_none() {
                    timetables.set(name, table.clone());
                }
            }
            // This shuts the former coordinator out.
            write(client, workflow, since, &tables).await?;
            self.0.insert(workflow.clone(), (since, tables));
        }
        Ok(())
    }

    /// Writes the tables that have changed.
    pub async fn save(&mut self, client: &Client, timetables: &Timetables) -> io::Result<()> {
        let mut all = timetables.by_coordinator();
        for (workflow, (since, saved)) in &mut self.0 {
            let tables = all.remove(&(workflow.clone(), *since)).unwrap_or_default();
            if tables != *saved {
                write(client, workflow, *since, &tables).await?;
                *saved = tables;
            }
        }
        Ok(())
    }
}

impl Timetables {
    /// Writes every table to the database, unless a later coordinator's is there.
    pub async fn copy_to(&self, client: &Client) -> io::Result<()> {
        for ((workflow, since), tables) in self.by_coordinator() {
            write(client, &workflow, since, &tables).await?;
        }
        Ok(())
    }
}

/// Returns true if a later coordinator has taken the workflow's schedules.
pub(super) async fn is_replaced(client: &Client, workflow: &str, since: u64) -> io::Result<bool> {
    let sql = "select from levada.timetables where workflow = $1 and since > $2";
    Ok(client.query_row(Purpose::Lookup, sql, &[&workflow, &(since as i64)]).await?.is_some())
}

async fn write(client: &Client, workflow: &str, since: u64, tables: &Tables) -> io::Result<()> {
    let sql = "
        insert into levada.timetables as t values ($1, $2, $3)
        on conflict (workflow) do update set since = $2, tables = $3 where t.since <= $2";
    let tables = serde_json::to_string(tables)?;
    client.query(Purpose::Lookup, sql, &[&workflow, &(since as i64), &tables]).await.map(drop)
}
