//! A workflow's `concurrency`: how many of its runs may be under way, and in which queue each waits.

use std::sync::Arc;

use levada_proto::Value;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::expr::{Expression, Template, TimeSlice};
use crate::keys;
use crate::mistake::Mistake;
use crate::yaml::Node;

#[derive(Clone, Debug)]
pub struct Concurrency {
    limit: u32,
    /// It reads no name other than `input`.
    key: Option<Expression>,
    when_full: WhenFull,
}

/// What a new run does when `limit` runs are under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenFull {
    Queue,
    Skip,
    Replace,
}

/// A run's queue, with the rules that the run's version has for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Queue {
    /// A digest of the workflow's name and the key. It is the same in every version.
    pub name: Arc<str>,
    pub limit: u32,
    pub when_full: WhenFull,
}

impl Concurrency {
    pub(crate) fn read(node: &Node) -> Result<Self, Mistake> {
        let fields =
            node.fields("`concurrency`", keys::CONCURRENCY).map_err(|mistake| {
                match node.count("`concurrency`", 1) {
                    Ok(limit) => mistake.help(format!("write `concurrency: {{limit: {limit}}}`")),
                    Err(_) => mistake,
                }
            })?;
        let limit = fields.require("limit", "add `limit: 1` for one run at a time")?;
        let when_full = fields.get("when_full").map(|it| it.choice("when_full", keys::WHEN_FULL));
        Ok(Self {
            limit: limit.count("`limit`", 1)?,
            key: fields.get("key").map(read_key).transpose()?,
            when_full: when_full.transpose()?.unwrap_or(WhenFull::Queue),
        })
    }

    /// Returns the queue of a run with that input. An error is a sentence for whoever sent it.
    pub fn queue(&self, workflow: &str, input: &Value, slice: &TimeSlice) -> Result<Queue, String> {
        let mut digest = Sha256::new_with_prefix(workflow);
        if let Some(key) = &self.key {
            let text = key.evaluate(&|_| input.clone(), slice).and_then(|key| text_of(&key, slice));
            let text =
                text.map_err(|why| format!("the `key` of `concurrency` has no value: {why}"))?;
            digest.update([0]);
            digest.update(text);
        }
        let name = hex::encode(&digest.finalize()[..16]).into();
        Ok(Queue { name, limit: self.limit, when_full: self.when_full })
    }
}

fn read_key(node: &Node) -> Result<Expression, Mistake> {
    let Template { expression, reads } = Template::read(node)?;
    if let Some(read) = reads.iter().find(|read| read.name != "input") {
        let message = format!("the `key` of `concurrency` cannot read `{}`", read.name);
        return Err(Mistake::new(read.span.clone(), message).help("it sees only `input`"));
    }
    if reads.is_empty() {
        return Err(node
            .mistake("this `key` is the same for every run")
            .help("leave it out, or write an expression such as `${ input.customer }`"));
    }
    Ok(expression)
}

/// Returns a key as text, so that `7` and `"7"` share a queue.
fn text_of(key: &Value, slice: &TimeSlice) -> Result<String, String> {
    slice.pay_to_read(key).map_err(|error| error.to_string())?;
    match key.unpacked().map_err(|error| error.to_string())? {
        Value::Text(text) => Ok(text.to_string()),
        Value::List(items) => {
            let texts = items.iter().map(|item| text_of(item, slice));
            Ok(serde_json::Value::from(texts.collect::<Result<Vec<_>, _>>()?).to_string())
        }
        other @ (Value::Map(_) | Value::Bytes(_)) => Err(format!(
            "it must be text, a number, a boolean or a list of those, but is {}",
            other.type_name()
        )),
        scalar => scalar.to_json().map(|json| json.text).map_err(|error| error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Workflow;

    fn parse(concurrency: &str) -> Result<Concurrency, String> {
        let yaml = format!("name: app\nconcurrency: {concurrency}\nsteps: [{{value: 1}}]");
        let workflow = Workflow::parse(&yaml, "levada.yaml".as_ref());
        workflow.map(|it| it.concurrency.unwrap()).map_err(|error| error.to_string())
    }

    #[test]
    fn runs_share_a_queue_if_their_workflows_and_keys_are_the_same() {
        let concurrency = parse("{limit: 2, key: '${ input.id }'}").unwrap();
        let queue = |workflow, id: &str| {
            let input = Value::from_json(format!(r#"{{"id": {id}}}"#).as_bytes()).unwrap();
            concurrency.queue(workflow, &input, &TimeSlice::unlimited())
        };
        assert_eq!(queue("app", "7").unwrap(), queue("app", r#""7""#).unwrap());
        assert_ne!(queue("app", "7"), queue("app", "8"));
        assert_ne!(queue("app", "7"), queue("other", "7"));
        assert_ne!(queue("app", r#"["a,b", "c"]"#), queue("app", r#"["a", "b,c"]"#));
        assert!(queue("app", "{}").unwrap_err().contains("must be text"));
        let missing = concurrency.queue("app", &Value::record([]), &TimeSlice::unlimited());
        assert!(missing.unwrap_err().contains("input.id"));
    }

    #[test]
    fn mistakes_are_named() {
        for (concurrency, says) in [
            ("1", "write `concurrency: {limit: 1}`"),
            ("{limit: 0}", "a whole number from 1"),
            ("{key: '${ input }'}", "`limit` is missing"),
            ("{limit: 1, key: input.id}", "the same for every run"),
            ("{limit: 1, key: '${ run.id }'}", "cannot read `run`"),
            ("{limit: 1, when_full: wait}", "unknown when_full"),
        ] {
            assert!(parse(concurrency).unwrap_err().contains(says), "{concurrency}");
        }
    }
}
