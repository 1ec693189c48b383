//! A server's HTTP address, and the token for it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::http::{Connection, PATIENCE};
use super::{Child, Machine};

#[derive(Clone)]
pub struct Api {
    pub address: SocketAddr,
    pub token: String,
    /// Whose loopback the address is on.
    pub machine: Machine,
}

impl Api {
    pub fn connect(&self) -> Result<Connection> {
        self.machine.inside(|| Connection::open(self.address))
    }

    pub fn request(&self, method: &str, path: &str, content_type: &str, body: &[u8]) -> Vec<u8> {
        let Self { address, token, .. } = self;
        let access =
            if token.is_empty() { "".into() } else { format!("Authorization: Bearer {token}\r\n") };
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: {address}\r\n{access}\
             Content-Type: {content_type}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        [head.as_bytes(), body].concat()
    }

    pub fn post(&self, path: &str, json: &str) -> Vec<u8> {
        self.request("POST", path, "application/json", json.as_bytes())
    }

    pub fn invocation(&self, workflow: &str, input: &str) -> Vec<u8> {
        self.post(&format!("/v1/workflows/{workflow}/invoke"), input)
    }

    pub fn get(&self, path: &str) -> Result<String> {
        let request = self.request("GET", path, "text/plain", &[]);
        Ok(String::from_utf8(self.connect()?.exchange(&request)?)?)
    }

    pub fn json(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.get(path)?)?)
    }

    /// The sum of the series that start so, after their `levada_`.
    pub fn metric(&self, start: &str) -> Result<f64> {
        self.metric_with(start, "")
    }

    /// Of those alone that have this label, as in `path="remote"`.
    pub fn metric_with(&self, start: &str, label: &str) -> Result<f64> {
        let text = self.get("/metrics")?;
        let samples = text.lines().filter(|line| line.contains(label)).filter_map(|line| {
            line.strip_prefix("levada_")?.strip_prefix(start)?.rsplit(' ').next()
        });
        Ok(samples.map(str::parse::<f64>).sum::<Result<_, _>>()?)
    }

    /// Until its server answers that path.
    pub fn await_ready(&self, server: &mut Child, path: &str) -> Result<()> {
        let began = Instant::now();
        while let Err(error) = self.get(path) {
            if let Some(status) = server.wait(Duration::from_millis(20))? {
                bail!("it ended before it was ready ({status}):\n{}", server.last_words());
            }
            ensure!(began.elapsed() < PATIENCE, "not ready: {error:#}\n{}", server.last_words());
        }
        Ok(())
    }
}
