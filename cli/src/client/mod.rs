//! The client of the HTTP API.

mod input;
mod logins;
mod output;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub use input::{Input, InputArguments};
pub use logins::Logins;
pub use output::OutputArguments;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;

use crate::commands::Usage;

const DEFAULT_URL: &str = "http://127.0.0.1:7400";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct ConnectionArguments {
    /// Any agent of the cluster [default: the saved one, else http://127.0.0.1:7400]
    #[arg(long, env = "LEVADA_URL")]
    url: Option<String>,
}

impl ConnectionArguments {
    pub fn client(self) -> Result<Client> {
        let url = self.url.filter(|url| !url.is_empty());
        let token = token_from_env();
        let logins =
            if url.is_some() && token.is_some() { Logins::default() } else { Logins::read()? };
        let url = url.or(logins.current()).unwrap_or(DEFAULT_URL.to_owned());
        Client::new(&url, token.or(logins.token_for(&url)))
    }
}

pub fn token_from_env() -> Option<String> {
    let token = std::env::var("LEVADA_TOKEN").ok()?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

#[derive(Deserialize)]
pub struct Run {
    pub id: String,
    output: serde_json::Value,
    blobs: Vec<String>,
    error: Option<output::RunError>,
}

pub struct Client {
    http: reqwest::Client,
    url: Url,
    token: Option<String>,
}

impl Client {
    pub fn new(url: &str, token: Option<String>) -> Result<Self> {
        let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url =
            parsed.ok_or_else(|| Usage(format!("`{url}` is not a URL such as {DEFAULT_URL}")))?;
        let mut http = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT);
        if url.scheme() == "http" {
            // No proxy should see the token, and loading the system's certificates takes time.
            http = http.no_proxy().tls_certs_only([]);
        }
        Ok(Self { http: http.build()?, url, token })
    }

    pub async fn start(&self, workflow: &str, input: Input, wait: bool) -> Result<Run> {
        let query = if wait { "wait=true" } else { "" };
        let request = self.request(Method::POST, &["v1", "workflows", workflow, "runs"], query);
        let body = self.send(input.attach_to(request)).await?.bytes().await?;
        serde_json::from_slice(&body)
            .with_context(|| format!("{} did not answer with a run", self.url))
    }

    async fn blob(&self, run: &str, blob: &str) -> Result<Response> {
        self.send(self.request(Method::GET, &["v1", "runs", run, "blobs", blob], "")).await
    }

    pub async fn metrics(&self) -> Result<String> {
        Ok(self.send(self.request(Method::GET, &["metrics"], "")).await?.text().await?)
    }

    fn request(&self, method: Method, path: &[&str], query: &str) -> RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        self.token.iter().fold(self.http.request(method, url), RequestBuilder::bearer_auth)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let url = &self.url;
        let response = request.send().await.map_err(|error| {
            let advice = if error.is_connect() { "; is `levada dev` running there?" } else { "" };
            anyhow!("no answer from {url}: {}{advice}", anyhow!(error).root_cause())
        })?;
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED => Err(anyhow!("{url} needs a valid token; set LEVADA_TOKEN")),
            status => {
                #[derive(Deserialize)]
                struct Problem {
                    detail: String,
                }
                let problem = serde_json::from_slice::<Problem>(&response.bytes().await?);
                Err(anyhow!(
                    problem.map_or(format!("{url} answered {status}"), |problem| problem.detail)
                ))
            }
        }
    }
}
