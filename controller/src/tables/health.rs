//! Finds out what operators should know of the database.

use std::io;

use levada_database::{Client, Purpose};
use levada_proto::NodeId;
use levada_proto::cluster::{Database, Risk, Takeover};

const SETTINGS: &str = "
    select current_setting('fsync')::bool, current_setting('synchronous_commit'),
        current_setting('synchronous_standby_names') <> '', exists (select from pg_stat_replication),
        current_setting('max_connections')::bigint,
        (select rewound_at from levada.installation where rewound_at > now() - interval '7 days')";

const CONTROLLERS: &str =
    "select address, seen_at > now() - interval '5 seconds' from levada.controllers";

const TAKEOVERS: &str = "select ended_at, node, runs_left from levada.terms
    where runs_left > 0 and ended_at > now() - interval '7 days' order by ended_at desc limit 10";

/// How many connections a daemon may have.
const CONNECTIONS: usize = 4;

/// Brings the description of the database up to date, for a cluster with that many members.
pub(crate) async fn describe(
    client: &Client,
    known: Database,
    members: usize,
) -> io::Result<Database> {
    let rows = client.query(Purpose::Lookup, CONTROLLERS, &[]).await?;
    let controllers =
        rows.iter().filter_map(|row| Some((row.get::<_, &str>(0).parse().ok()?, row.get(1))));
    let mut database =
        Database { controllers: controllers.collect(), server: client.server(), ..known };
    let takeovers =
        client.query(Purpose::Lookup, TAKEOVERS, &[]).await?.into_iter().map(|row| Takeover {
            at: row.get(0),
            from: NodeId(row.get::<_, i32>(1) as u16),
            runs: row.get::<_, i64>(2) as u64,
        });
    database.takeovers = takeovers.collect();

    let row = &client.query(Purpose::Lookup, SETTINGS, &[]).await?[0];
    let (syncs, commit, waits, has_standby): (bool, &str, bool, bool) =
        (row.get(0), row.get(1), row.get(2), row.get(3));
    let (allowed, needed) =
        (row.get::<_, i64>(4) as usize, CONNECTIONS * (members + database.controllers.len()));
    let checks = [
        (
            !syncs,
            "`fsync` is off, so a power cut can lose or damage all of it".into(),
            "set `fsync = on`".into(),
        ),
        (
            commit == "off" || commit == "local" && waits,
            format!(
                "`synchronous_commit` is {commit}, so a crash or a failover can lose acknowledged runs"
            ),
            "set `synchronous_commit = on` for Levada's user".into(),
        ),
        (
            !waits && has_standby,
            "its standby is asynchronous, so a failover can lose acknowledged runs".into(),
            "name the standby in `synchronous_standby_names`".into(),
        ),
        (
            !waits && !has_standby,
            "it has no standby, so all is lost with its disk unless that is replicated".into(),
            "add a standby, and name it in `synchronous_standby_names`".into(),
        ),
        (
            client.is_unverified(),
            "its certificate is not checked, so others on the network can read or change runs"
                .into(),
            "add `sslmode=verify-full&sslrootcert=FILE` to its URL".into(),
        ),
        (
            needed >= allowed,
            format!("it takes {allowed} connections, and the daemons may need {needed}"),
            "raise `max_connections`".into(),
        ),
    ];
    let found = checks.into_iter().filter(|(is_found, ..)| *is_found);
    database.risks = found.map(|(_, detail, remedy)| Risk { detail, remedy }).collect();
    database.rewound_at = row.get(5);
    Ok(database)
}
