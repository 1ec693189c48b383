//! Where measurements come from: a Prometheus, or the agents themselves.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use futures_util::future::join_all;
use levada_proto::NodeId;
use levada_proto::cluster::Cluster;
use levada_proto::control::{MEASURED, Question, Sample, Series};
use levada_system::{blocking, stored};
use quinn::Connection;
use reqwest::{Certificate, Url};
use serde::Deserialize;

use crate::sessions::ask;

const TIMEOUT: Duration = Duration::from_secs(5);

/// The current values of each node's counters.
pub(super) type Readings = BTreeMap<NodeId, Vec<Sample>>;

/// How to reach a Prometheus.
#[derive(Clone)]
pub struct Prometheus {
    pub url: Url,
    /// A file with a bearer token. It is read for each query, so the token can be replaced.
    pub token_file: Option<PathBuf>,
    /// A PEM file of the authorities to trust, in place of the host's.
    pub ca_file: Option<PathBuf>,
}

pub(crate) enum Source {
    Agents,
    Prometheus { http: reqwest::Client, query_url: Url, token_file: Option<PathBuf> },
}

impl Source {
    pub fn new(prometheus: Option<Prometheus>) -> io::Result<Self> {
        let Some(Prometheus { url: mut query_url, token_file, ca_file }) = prometheus else {
            return Ok(Self::Agents);
        };
        let mut http = reqwest::Client::builder().timeout(TIMEOUT).no_proxy();
        if let Some(path) = ca_file {
            let pem = fs::read(&path).map_err(stored::at("read", &path))?;
            let found = Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
            let none = || io::Error::other(format!("{} has no certificate in PEM", path.display()));
            http = http.tls_certs_only(found.ok_or_else(none)?);
        } else if query_url.scheme() == "http" {
            http = http.tls_certs_only([]);
        }
        token_file.as_deref().map(read_token).transpose()?;
        let path = query_url
            .path_segments_mut()
            .map_err(|()| io::Error::other("Prometheus's URL has no host"));
        path?.pop_if_empty().extend(["api", "v1", "query"]);
        Ok(Self::Prometheus {
            http: http.build().map_err(io::Error::other)?,
            query_url,
            token_file,
        })
    }

    /// Reads the counters of every node that is up. Fails if one is missing, as the rest would
    /// mislead.
    pub(super) async fn read(
        &self,
        cluster: &Cluster,
        agents: Vec<(NodeId, Connection)>,
    ) -> Result<Readings, String> {
        let (readings, lacks) = match self {
            Self::Agents => {
                let asked = agents.iter().map(async |(node, agent)| {
                    Some((*node, ask(agent, &Question::Samples, TIMEOUT).await.ok()?))
                });
                (join_all(asked).await.into_iter().flatten().collect(), "no metrics have come from")
            }
            Self::Prometheus { http, query_url, token_file } => {
                let readings = query(http, query_url.clone(), token_file.clone(), cluster).await;
                (
                    readings.map_err(|why| format!("cannot read Prometheus: {why}"))?,
                    "Prometheus has no metrics of",
                )
            }
        };
        let readings: Readings = readings;
        match cluster.members.iter().find(|member| member.up && !readings.contains_key(&member.id))
        {
            Some(missing) => Err(format!("{lacks} node {}", missing.name)),
            None => Ok(readings),
        }
    }
}

fn read_token(path: &Path) -> io::Result<String> {
    let text = fs::read_to_string(path).map_err(stored::at("read", path))?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}

async fn query(
    http: &reqwest::Client,
    mut url: Url,
    token_file: Option<PathBuf>,
    cluster: &Cluster,
) -> Result<Readings, String> {
    #[derive(Deserialize)]
    struct Answer {
        data: Vector,
    }
    #[derive(Deserialize)]
    struct Vector {
        result: Vec<Point>,
    }
    #[derive(Deserialize)]
    struct Point {
        metric: HashMap<String, String>,
        value: (f64, String),
    }
    // `max` folds the copies that two jobs scraping one agent would give.
    let series = format!(
        r#"{{__name__=~"levada_({})",levada_cluster="{}"}}"#,
        MEASURED.join("|"),
        cluster.id
    );
    let promql = format!(
        "max by (__name__, levada_node, workflow, function, step, from, to, path) ({series})"
    );
    url.query_pairs_mut().append_pair("query", &promql);
    let mut request = http.get(url);
    if let Some(path) = token_file {
        let token = blocking(move || read_token(&path)).await.map_err(|why| why.to_string())?;
        request = request.bearer_auth(token);
    }
    let fetch = async { request.send().await?.error_for_status()?.bytes().await };
    let body = fetch.await.map_err(|error| {
        // The URL may hold a password.
        let error = error.without_url();
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        causes.last().map(ToString::to_string).unwrap_or_default()
    })?;
    let answer: Answer =
        serde_json::from_slice(&body).map_err(|_| "its answer is not that of a query")?;
    let mut readings = Readings::new();
    for Point { metric, value } in answer.data.result {
        let node =
            cluster.members.iter().find(|member| metric.get("levada_node") == Some(&member.name));
        let value = value.1.parse().ok().filter(|value: &f64| value.is_finite());
        if let (Some(node), Some(name), Some(value)) = (node, metric.get("__name__"), value) {
            readings
                .entry(node.id)
                .or_default()
                .push((Series::new(name, |key| metric.get(key).cloned()), value));
        }
    }
    Ok(readings)
}
