//! `doctor`: this host, and the cluster as it looks from here.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use levada_agent::doctor::{self, Finding};
use reqwest::Method;
use serde_json::{Value, json};

use super::table::{items, table, text};
use crate::client::ConnectionArguments;

const PATIENCE: Duration = Duration::from_secs(10);
/// The largest difference between nodes' clocks at which timelines and merged logs do not mislead.
const MAX_CLOCK_SPREAD_SECONDS: f64 = 0.1;

#[derive(clap::Args)]
pub struct Arguments {
    /// The address at which an agent is to listen
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7400")]
    listen: SocketAddr,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

/// The answers of the routes `nodes` and `usage`.
struct Cluster {
    nodes: Value,
    usage: Value,
}

pub async fn execute(Arguments { listen, json, connection }: Arguments) -> Result<()> {
    let cluster = match connection.names_a_cluster() {
        true => Some(
            tokio::time::timeout(PATIENCE, ask(connection))
                .await
                .context("it does not answer")
                .flatten(),
        ),
        false => None,
    };
    let known = cluster.as_ref().and_then(|cluster| cluster.as_ref().ok());
    let mut findings = doctor::examine().await;
    findings.extend([
        (
            "ports",
            known
                .and_then(|cluster| cluster.listener_at(listen))
                .unwrap_or_else(|| doctor::ports(listen)),
        ),
        ("clocks", known.and_then(Cluster::clocks).unwrap_or_else(doctor::clock)),
        ("peers", peers(cluster.as_ref())),
    ]);
    findings.extend(known.into_iter().flat_map(Cluster::database));
    if json {
        let checks = findings.iter().map(|(name, Finding { detail, remedy })| {
            json!({"name": name, "ok": remedy.is_none(), "detail": detail, "remedy": remedy})
        });
        return super::answer(format_args!("{:#}", json!({"checks": Value::from_iter(checks)})));
    }
    let rows = findings.into_iter().flat_map(|(name, Finding { detail, remedy })| {
        let found =
            [name.to_owned(), if remedy.is_none() { "yes" } else { "no" }.to_owned(), detail];
        [found]
            .into_iter()
            .chain(remedy.map(|remedy| [String::new(), String::new(), format!("-> {remedy}")]))
    });
    super::answer(table(["CHECK", "OK", "DETAIL"], rows)?)
}

async fn ask(connection: ConnectionArguments) -> Result<Cluster> {
    let client = connection.client()?;
    let nodes: Value = client.call(Method::GET, &["nodes"], "").await?;
    let usage =
        if items(&nodes["nodes"]).is_empty() { Value::Null } else { client.usage().await? };
    Ok(Cluster { nodes, usage })
}

fn peers(cluster: Option<&Result<Cluster>>) -> Finding {
    let Cluster { nodes, usage } = match cluster {
        None => {
            return Finding::good(
                "not checked, as no cluster is known here; `levada login` or --url names one",
            );
        }
        Some(Err(error)) => {
            let remedy = "check that the daemon runs, that its TCP port is open, and that the token may read";
            return Finding::bad(format!("cannot ask the cluster: {error:#}"), remedy);
        }
        Some(Ok(cluster)) if cluster.usage.is_null() => {
            return Finding::good("the controller answers, and no agent has joined yet");
        }
        Some(Ok(cluster)) => cluster,
    };
    let silent =
        items(&usage["missing_nodes"]).iter().map(|node| format!("{} does not answer", text(node)));
    let cut_off =
        items(&usage["nodes"]).iter().filter(|node| !items(&node["unreachable"]).is_empty());
    let cut_off = cut_off
        .map(|node| format!("{} cannot reach {}", text(&node["name"]), text(&node["unreachable"])));
    match Vec::from_iter(silent.chain(cut_off)).join("; ") {
        faults if faults.is_empty() => Finding::good(format!(
            "{} node(s), each connected to all others",
            items(&nodes["nodes"]).len()
        )),
        faults => Finding::bad(
            faults,
            "start their agents, and open each one's port to all others for UDP; `levada drain NODE --remove --lose-runs` gives up a node that is gone for good, with its runs",
        ),
    }
}

impl Cluster {
    /// Returns a good finding if one of the cluster's own nodes has taken the port.
    fn listener_at(&self, listen: SocketAddr) -> Option<Finding> {
        let is_here = |node: &&Value| {
            let address = node["url"]
                .as_str()
                .and_then(|url| url.rsplit('/').next()?.parse::<SocketAddr>().ok());
            address.is_some_and(|address| {
                let is_own = address.ip() == listen.ip()
                    || listen.ip().is_unspecified() && UdpSocket::bind((address.ip(), 0)).is_ok();
                node["status"] != "down" && address.port() == listen.port() && is_own
            })
        };
        let node = items(&self.nodes["nodes"]).iter().find(is_here)?;
        Some(Finding::good(format!("node {} listens at {listen}", text(&node["name"]))))
    }

    /// Checks the database and the controllers, if the cluster has a database.
    fn database(&self) -> Vec<(&'static str, Finding)> {
        let database = &self.nodes["database"];
        if database.is_null() {
            return Vec::new();
        }
        let cut_off = items(&self.usage["nodes"]).iter().filter_map(|node| {
            let detail =
                format!("at {}, {}", text(&node["name"]), node["database_problem"].as_str()?);
            Some(Finding::bad(
                detail,
                "start PostgreSQL or promote its standby, and let every node connect to it",
            ))
        });
        let risks = items(&database["risks"])
            .iter()
            .map(|it| Finding::bad(text(&it["detail"]), text(&it["remedy"])));
        let rewound = database["rewound_at"].as_str().map(|at| {
            let remedy = "check the runs, deploys, tokens and secrets of the time before that";
            Finding::bad(format!("at {at} it was found to have gone back in time"), remedy)
        });
        let moving =
            Some(&database["moving_in"]).filter(|nodes| !items(nodes).is_empty()).map(|nodes| {
                Finding::bad(
                    format!("it lacks the journals of {}", text(nodes)),
                    "start those agents, and give them a minute",
                )
            });
        let mut findings: Vec<_> =
            cut_off.chain(risks).chain(rewound).chain(moving).map(|it| ("database", it)).collect();
        if findings.is_empty() {
            let detail = format!("{} commits to a synchronous standby", text(&database["server"]));
            findings.push(("database", Finding::good(detail)));
        }
        let with = |status: &str| {
            items(&self.nodes["controllers"])
                .iter()
                .filter(|it| it["status"] == status)
                .collect::<Vec<_>>()
        };
        let leader = with("leader").first().map(|it| text(&it["url"])).unwrap_or_default();
        findings.push((
            "controllers",
            match with("standby").len() {
                0 => Finding::bad(
                    format!("{leader} leads, and no other is up"),
                    "start another, with `levada controller --join`",
                ),
                count => Finding::good(format!("{leader} leads, and {count} more can take over")),
            },
        ));
        findings
    }

    /// Compares the nodes' clocks. Returns `None` if there are fewer than two.
    fn clocks(&self) -> Option<Finding> {
        let offset = |node: &Value| node["clock_offset_seconds"].as_f64().unwrap_or(0.0);
        let mut nodes: Vec<_> = items(&self.usage["nodes"]).iter().collect();
        nodes.sort_by(|one, other| offset(one).total_cmp(&offset(other)));
        let [behind, .., ahead] = nodes[..] else { return None };
        let spread = offset(ahead) - offset(behind);
        Some(match spread > MAX_CLOCK_SPREAD_SECONDS {
            false => Finding::good(format!("the nodes agree within {:.1} ms", spread * 1e3)),
            true => {
                let [ahead, behind] = [ahead, behind].map(|node| text(&node["name"]));
                Finding::bad(
                    format!("{ahead} is {spread:.2} s ahead of {behind}"),
                    doctor::SET_THE_CLOCK,
                )
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clocks_that_differ_are_named() {
        let node = |name, offset| json!({"name": name, "clock_offset_seconds": offset});
        let usage = json!({"nodes": [node("a", 0.0), node("b", 1.5), node("c", -0.5)]});
        let found = Cluster { nodes: Value::Null, usage }.clocks().unwrap();
        assert_eq!((&*found.detail, found.remedy.is_some()), ("b is 2.00 s ahead of c", true));
    }
}
