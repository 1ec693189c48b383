//! The client of the HTTP API.

mod connection;
mod controllers;
mod input;
mod logins;
mod output;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub use connection::{ConnectionArguments, DEFAULT_URL, pin_from_env, token_from_env, web_url};
pub use input::{Input, InputArguments};
use levada_net::tls::{MEMBER_NAME, Pin};
use levada_proto::cluster::CONTROLLERS_HEADER;
pub use logins::{Login, Logins};
pub use output::OutputArguments;
use parking_lot::Mutex;
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Url, header, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::commands::Usage;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an idle connection is kept. That ends well before a daemon closes it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
pub struct Run {
    pub id: String,
    output: Value,
    blobs: Vec<String>,
    pub error: Option<output::RunError>,
}

pub struct Client {
    http: reqwest::Client,
    url: Url,
    token: String,
    /// The cluster's controllers, as last heard of.
    controllers: Mutex<Vec<String>>,
    /// Where requests for `url` go: there, or to a controller in its place.
    answering: OnceCell<Url>,
}

impl Client {
    pub fn new(url: &str, Login { token, pin, controllers }: Login) -> Result<Self> {
        let url = web_url(url)
            .ok_or_else(|| Usage(format!("`{url}` is not a URL such as {DEFAULT_URL}")))?;
        // No proxy should see the token.
        let http = reqwest::Client::builder()
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        let http = match pin.and_then(|pin| pin.parse::<Pin>().ok()) {
            Some(pin) => http.tls_backend_preconfigured(pin.client_config(MEMBER_NAME)),
            // Loading the system's certificates takes time.
            None if url.scheme() == "http" => http.tls_certs_only([]),
            None => http,
        };
        let http = http.redirect(redirect::Policy::none()).build()?;
        Ok(Self { http, url, token, controllers: controllers.into(), answering: OnceCell::new() })
    }

    pub fn controllers(&self) -> Vec<String> {
        self.controllers.lock().clone()
    }

    /// Calls a route under `/v1`, and returns its JSON, or null if there is none.
    pub async fn call(
        &self,
        method: Method,
        path: &[&str],
        body: impl Into<Body>,
    ) -> Result<Value> {
        self.call_with(method, path, &[], body).await
    }

    /// Does the same as `call`, with those of the query's parameters that have a value.
    pub async fn call_with(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, Option<String>)],
        body: impl Into<Body>,
    ) -> Result<Value> {
        self.json_of(self.http.request(method, self.url_with(path, query)).body(body)).await
    }

    /// Sends `DELETE` to a route under `/v1`, with this query if there is one.
    pub async fn delete(&self, path: &[&str], query: Option<&str>) -> Result<()> {
        let mut url = self.url_of(&[&["v1"], path].concat());
        url.set_query(query);
        self.json_of(self.http.delete(url)).await.map(drop)
    }

    async fn json_of(&self, request: RequestBuilder) -> Result<Value> {
        match self.checked(self.send(request).await?).await?.bytes().await? {
            body if body.is_empty() => Ok(Value::Null),
            body => serde_json::from_slice(&body)
                .with_context(|| format!("{} did not answer with JSON", self.url)),
        }
    }

    pub async fn check_token(&self) -> Result<()> {
        match self.send(self.http.get(self.url_of(&["v1", "nodes"]))).await? {
            // The token is valid, though its role may not read.
            response if response.status() == StatusCode::FORBIDDEN => Ok(()),
            response => self.checked(response).await.map(drop),
        }
    }

    pub async fn start(
        &self,
        workflow: &str,
        input: &Input,
        wait: bool,
        key: Option<&str>,
    ) -> Result<Run> {
        let mut url = self.url_of(&["v1", "workflows", workflow, "runs"]);
        url.set_query(wait.then_some("wait=true"));
        self.read(self.post_once(url, key, |post| input.attach_to(post)).await?).await
    }

    pub async fn rerun(&self, run: &str, wait: bool, key: Option<&str>) -> Result<Run> {
        let mut url = self.url_of(&["v1", "runs", run, "rerun"]);
        url.query_pairs_mut().append_pair("wait", &wait.to_string());
        self.read(self.post_once(url, key, |post| post).await?).await
    }

    pub async fn signal(&self, run: &str, name: &str, json: &str, key: Option<&str>) -> Result<()> {
        let url = self.url_of(&["v1", "runs", run, "signals", name]);
        self.post_once(url, key, |post| post.body(json.to_owned())).await.map(drop)
    }

    async fn post_once(
        &self,
        url: Url,
        key: Option<&str>,
        with_body: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let key = key.map(|key| header::HeaderValue::from_bytes(key.as_bytes())).transpose();
        let key = key.map_err(|_| Usage("--key cannot hold control characters".into()))?;
        let post = |url| {
            key.iter().fold(self.http.post(url), |post, key| post.header("idempotency-key", key))
        };
        self.at_an_agent(url, |url| with_body(post(url))).await
    }

    /// Calls a route under `/v1/runs`.
    pub async fn about_runs<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, String)],
    ) -> Result<T> {
        let mut url = self.url_of(&[&["v1", "runs"], path].concat());
        query.iter().for_each(|(name, text)| _ = url.query_pairs_mut().append_pair(name, text));
        self.read(self.at_an_agent(url, |url| self.http.request(method.clone(), url)).await?).await
    }

    /// Does the same as `call_with`, for a route that only agents serve.
    pub async fn call_agent(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, Option<String>)],
        body: &str,
    ) -> Result<Value> {
        let request = |url| self.http.request(method.clone(), url).body(body.to_owned());
        self.read(self.at_an_agent(self.url_with(path, query), request).await?).await
    }

    pub async fn usage(&self) -> Result<Value> {
        self.read(self.at_an_agent(self.url_of(&["v1", "usage"]), |url| self.http.get(url)).await?)
            .await
    }

    async fn read<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        serde_json::from_slice(&response.bytes().await?)
            .with_context(|| format!("{} did not answer as Levada does", self.url))
    }

    async fn blob(&self, run: &str, blob: &str) -> Result<Response> {
        self.at_an_agent(self.url_of(&["v1", "runs", run, "blobs", blob]), |url| self.http.get(url))
            .await
    }

    pub async fn metrics(&self) -> Result<String> {
        Ok(self.send(self.http.get(self.url_of(&["metrics"]))).await?.text().await?)
    }

    /// Sends a request about runs, and follows the controller's redirect to an agent.
    async fn at_an_agent(
        &self,
        url: Url,
        request: impl Fn(Url) -> RequestBuilder,
    ) -> Result<Response> {
        let mut response = self.send(request(url)).await?;
        let location = response
            .headers()
            .get(header::LOCATION)
            .and_then(|value| web_url(value.to_str().ok()?));
        let is_safe = |agent: &Url| controllers::may_get_token(agent, &self.url);
        if let Some(agent) =
            location.filter(is_safe).filter(|_| response.status() == StatusCode::TEMPORARY_REDIRECT)
        {
            response = self.send(request(agent)).await?;
        }
        self.checked(response).await
    }

    fn url_of(&self, path: &[&str]) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        url
    }

    /// Returns the URL of a route under `/v1`, with those of the parameters that have a value.
    fn url_with(&self, path: &[&str], query: &[(&str, Option<String>)]) -> Url {
        let mut url = self.url_of(&[&["v1"], path].concat());
        for (name, value) in query {
            value.iter().for_each(|value| _ = url.query_pairs_mut().append_pair(name, value));
        }
        url
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let (mut request, known) = (request.bearer_auth(&self.token).build()?, self.controllers());
        let answering = self
            .answering
            .get_or_init(|| controllers::first_to_answer(&self.http, &self.url, &known))
            .await;
        if let Some(rest) = request
            .url()
            .as_str()
            .strip_prefix(self.url.as_str())
            .filter(|_| *answering != self.url)
        {
            *request.url_mut() = answering.join(rest)?;
        }
        let response = self.execute(request).await?;
        if let Some(listed) =
            response.headers().get(CONTROLLERS_HEADER).and_then(|it| it.to_str().ok())
        {
            let listed: Vec<String> = listed.split(", ").map(str::to_owned).collect();
            if listed != known {
                // Without a saved login, or a file that can be written, this command still works.
                _ = Logins::set_controllers(&self.token, &listed);
                *self.controllers.lock() = listed;
            }
        }
        Ok(response)
    }

    async fn execute(&self, request: reqwest::Request) -> Result<Response> {
        self.http.execute(request).await.map_err(|error| {
            let url = error.url().unwrap_or(&self.url).origin().ascii_serialization();
            let (is_connect, cause) = (error.is_connect(), anyhow!(error).root_cause().to_string());
            let advice = match is_connect {
                true if cause.contains("certificate") => {
                    "; set LEVADA_CA to the controller's ca.pem"
                }
                true if cause.contains("corrupt") => "; it speaks http on loopback",
                true if !cause.contains("refused") => "",
                true => "; is `levada dev` or a daemon running there?",
                false if url.starts_with("http:") && cause.contains("pars") => {
                    "; it speaks https off loopback"
                }
                false => "; the request may have taken effect all the same",
            };
            anyhow!("no answer from {url}: {cause}{advice}")
        })
    }

    async fn checked(&self, response: Response) -> Result<Response> {
        let url = &self.url;
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED => {
                Err(anyhow!("{url} needs a valid token; set LEVADA_TOKEN, or use `levada login`"))
            }
            status => {
                let problem: Value =
                    serde_json::from_slice(&response.bytes().await?).unwrap_or_default();
                let detail = problem["detail"]
                    .as_str()
                    .map_or(format!("{url} answered {status}"), str::to_owned);
                Err(if status == StatusCode::BAD_REQUEST {
                    Usage(detail).into()
                } else {
                    anyhow!(detail)
                })
            }
        }
    }
}
