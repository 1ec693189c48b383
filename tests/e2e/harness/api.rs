use std::time::Duration;

use serde_json::Value;
use ureq::http::{HeaderMap, Request};

#[derive(Clone)]
pub struct Api {
    pub url: String,
    token: String,
    key: Option<String>,
    http: ureq::Agent,
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", String::from_utf8_lossy(&self.body));
        serde_json::from_slice(&self.body).unwrap()
    }
}

impl Api {
    pub fn new(url: &str, token: &str) -> Self {
        let config =
            ureq::Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
        let http = config.timeout_global(Some(Duration::from_secs(240))).build().into();
        Self { url: url.to_owned(), token: token.to_owned(), key: None, http }
    }

    /// Sends it as `Idempotency-Key`.
    pub fn with_key(&self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self.clone() }
    }

    pub fn send(&self, method: &str, path: &str, media_type: &str, body: &[u8]) -> Answer {
        self.try_send(method, path, media_type, body).unwrap()
    }

    pub fn try_send(
        &self,
        method: &str,
        path: &str,
        media_type: &str,
        body: &[u8],
    ) -> Result<Answer, ureq::Error> {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        if !self.token.is_empty() {
            request = request.header("authorization", format!("Bearer {}", self.token));
        }
        if let Some(key) = &self.key {
            request = request.header("idempotency-key", key);
        }
        let request = request.header("content-type", media_type).body(body).unwrap();
        let (head, mut body) = self.http.run(request)?.into_parts();
        let body = body.with_config().limit(u64::MAX).read_to_vec()?;
        Ok(Answer { status: head.status.as_u16(), headers: head.headers, body })
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, "text/plain", b"")
    }

    pub fn post(&self, path: &str, json: &Value) -> Answer {
        self.send("POST", path, "application/json", json.to_string().as_bytes())
    }

    /// The ended run.
    #[track_caller]
    pub fn run(&self, workflow: &str, input: &Value) -> Value {
        self.post(&format!("/v1/workflows/{workflow}/runs?wait=true"), input).json(200)
    }

    #[track_caller]
    pub fn output(&self, workflow: &str, input: &Value) -> Value {
        let mut run = self.run(workflow, input);
        assert_eq!(run["status"], "succeeded", "{run}");
        run["output"].take()
    }

    #[track_caller]
    pub fn error(&self, workflow: &str, input: &Value) -> Value {
        let mut run = self.run(workflow, input);
        assert_eq!(run["status"], "failed", "{run}");
        run["error"].take()
    }

    /// Every agent of the cluster.
    pub fn agents(&self) -> Vec<Api> {
        let nodes = self.get("/v1/nodes").json(200);
        let nodes = nodes["nodes"].as_array().unwrap().iter();
        nodes
            .map(|node| Api { url: node["url"].as_str().unwrap().to_owned(), ..self.clone() })
            .collect()
    }

    /// The sum of this agent's series with that name and those labels, such as `path="peer"`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = String::from_utf8(self.get("/metrics").body).unwrap();
        let samples =
            text.lines().filter_map(|line| line.strip_prefix("levada_")?.rsplit_once(' '));
        let wanted = samples.filter(|(series, _)| {
            series.split('{').next() == Some(name)
                && labels.iter().all(|label| series.contains(label))
        });
        wanted.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }

    /// The same, over all agents.
    pub fn total(&self, name: &str, labels: &[&str]) -> f64 {
        self.agents().iter().map(|agent| agent.metric(name, labels)).sum()
    }
}
