//! Brings the schema `levada` up to this release's version.

use std::io;

use crate::client::{Client, Purpose, sql_state};
use crate::connection::SCHEMA_VERSION;

/// The script that leads to each version. One that has been released never changes.
const MIGRATIONS: [&str; SCHEMA_VERSION as usize] = [concat!(
    include_str!("../schema/1-cluster.sql"),
    include_str!("../schema/1-runs.sql"),
    include_str!("../schema/1-terms.sql"),
    include_str!("../schema/1-commit.sql"),
)];

const UNDEFINED_TABLE: &str = "42P01";

/// Applies the migrations that are missing, each in a transaction. Of two controllers that try at
/// once, one fails, and then finds the work done.
pub async fn migrate(client: &Client) -> io::Result<()> {
    let encoding = "select current_setting('server_encoding')";
    let encoding: String = client.query(Purpose::Bulk, encoding, &[]).await?[0].get(0);
    if !["UTF8", "SQL_ASCII"].contains(&&*encoding) {
        let message = format!("the database's encoding is {encoding}; create one with UTF8");
        return Err(io::Error::other(message));
    }
    while let found = version(client).await?
        && let Some(script) = MIGRATIONS.get(found as usize)
    {
        let mark = format!("update levada.installation set version = {};", found + 1);
        match client.run_script(&format!("{script}{mark}")).await {
            Err(error) if version(client).await? == found => return Err(error),
            _ => tracing::info!("the database's schema is now at version {}", found + 1),
        }
    }
    Ok(())
}

async fn version(client: &Client) -> io::Result<i32> {
    match client.query(Purpose::Bulk, "select version from levada.installation", &[]).await {
        Err(error) if sql_state(&error) == Some(UNDEFINED_TABLE) => Ok(0),
        rows => Ok(rows?[0].get(0)),
    }
}
