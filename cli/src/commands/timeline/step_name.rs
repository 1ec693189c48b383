//! The argument `--step`.

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use crate::client::Client;
use crate::commands::table::{items, text, warn};
use crate::progress::say;

/// A step as the timeline names it, such as `load[3]` or `poll[3](2)`.
#[derive(Clone)]
pub struct StepName {
    pub text: String,
    pub id: String,
    /// The route's parameters `items` and `turns`, where the name has any.
    pub query: Vec<(&'static str, String)>,
}

impl StepName {
    pub fn parse(name: &str) -> Result<Self, String> {
        let (id, mut rest) = name.split_at(name.find(['[', '(']).unwrap_or(name.len()));
        let mut query = Vec::new();
        for (parameter, open, close) in [("items", '[', ']'), ("turns", '(', ')')] {
            let mut indexes = Vec::new();
            while let Some((index, after)) =
                rest.strip_prefix(open).and_then(|it| it.split_once(close))
                && index.split(',').all(|index| index.parse::<u32>().is_ok())
            {
                indexes.push(index);
                rest = after;
            }
            query.extend((!indexes.is_empty()).then(|| (parameter, indexes.join(","))));
        }
        match id.trim_matches('.').is_empty() || !rest.is_empty() {
            true => Err("write it like load, load[3] or poll[3](2)".into()),
            false => Ok(Self { text: name.to_owned(), id: id.to_owned(), query }),
        }
    }

    /// Asks for the step's attempts in a run.
    pub async fn attempts(&self, client: &Client, run: &str) -> Result<Value> {
        let step: Value =
            client.about_runs(Method::GET, &[run, "steps", &self.id], &self.query).await?;
        for node in items(&step["missing_nodes"]) {
            say(format_args!(
                "warning: node {} did not answer, so attempts may be missing",
                text(node)
            ));
        }
        items(&step["dropped"])
            .iter()
            .for_each(|why| say(format_args!("warning: {}", text(&why["message"]))));
        warn(&step);
        Ok(step)
    }
}
