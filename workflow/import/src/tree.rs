//! `workflow.yaml`: a tree, whose nodes become blocks of the same kinds.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::condition;
use crate::draft::{Draft, StandIn, expression, field, latest, literal, named};
use crate::folders::Folders;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Node {
    name: String,
    r#type: String,
    input_mappings: Option<Vec<Mapping>>,
    output_mappings: Option<Vec<Mapping>>,
    source: Option<String>,
    output: Option<Vec<String>>,
    steps: Option<Vec<Node>>,
    branches: Option<Vec<Node>>,
    choices: Option<Vec<Choice>>,
    task: Option<Box<Node>>,
}

#[derive(Deserialize)]
struct Mapping {
    target: String,
    source: String,
}

#[derive(Deserialize)]
struct Choice {
    condition: String,
    go: Node,
}

/// Keys, each with its CEL.
type Keys = IndexMap<String, String>;

/// What a node can read.
#[derive(Clone, Default)]
struct Sight {
    /// The keys that mappings add to the run's own input.
    input: Keys,
    local: Keys,
    /// The steps before it, whose other keys it may fetch too.
    after: Vec<String>,
}

impl Sight {
    fn read(&self, space: &str, key: &str) -> Result<String> {
        let given = || {
            self.input.get(key).cloned().unwrap_or_else(|| format!("input{}", field(key, false)))
        };
        match space {
            "INPUT" => Ok(given()),
            "LOCAL" => self
                .local
                .get(key)
                .cloned()
                .ok_or_else(|| anyhow!("nothing before it has the output `{key}`")),
            _ => Ok(self.local.get(key).cloned().unwrap_or_else(given)),
        }
    }

    fn source(&self, source: &str) -> Result<String> {
        match source.split_once('.') {
            Some((space @ ("INPUT" | "LOCAL"), key)) if !key.contains("[*]") => {
                self.read(space, key)
            }
            _ => bail!("the source `{source}` is not `INPUT.key` or `LOCAL.key`"),
        }
    }

    /// Returns the keys that are new since `before`, and a block's last step, whose value has them.
    fn since(&self, before: &Self) -> (Vec<String>, Value) {
        let new: Vec<_> =
            self.local.iter().filter(|(key, code)| before.local.get(*key) != Some(code)).collect();
        let put: Value = new.iter().map(|(key, code)| (literal(key), expression(code))).collect();
        let after: Value =
            self.after[before.after.len()..].iter().map(|id| expression(id)).collect();
        (
            new.into_iter().map(|(key, _)| key.clone()).collect(),
            json!({"value": {"put": put, "after": after}}),
        )
    }
}

struct Writer<'a> {
    folders: &'a mut Folders,
    draft: &'a mut Draft,
    exposed: BTreeSet<String>,
}

pub(crate) fn convert(root: &Node, folders: &mut Folders, draft: &mut Draft) -> Result<()> {
    let (mut writer, mut sight) =
        (Writer { folders, draft, exposed: BTreeSet::new() }, Sight::default());
    let step = writer.node(root, &mut sight)?;
    if let Some(mappings) = &root.output_mappings {
        sight.local.retain(|key, _| mappings.iter().any(|mapping| mapping.target == *key));
    }
    writer.draft.steps.push(step);
    writer.draft.output =
        sight.local.iter().map(|(key, code)| (literal(key), expression(code))).collect();
    writer.folders.finish(&writer.exposed, writer.draft);
    Ok(())
}

impl Writer<'_> {
    fn node(&mut self, node: &Node, sight: &mut Sight) -> Result<Value> {
        self.block(node, sight).with_context(|| format!("at `{}`", node.name))
    }

    fn block(&mut self, node: &Node, sight: &mut Sight) -> Result<Value> {
        let (id, mut inner) = (self.draft.id(&node.name), sight.clone());
        let is_foreach = node.r#type == "foreach";
        let mappings = node.input_mappings.iter().flatten();
        let (lists, plain): (Vec<_>, Vec<_>) =
            mappings.partition(|mapping| is_foreach && mapping.source.ends_with("[*]"));
        for Mapping { target, source } in plain {
            inner.input.insert(target.clone(), sight.source(source)?);
        }
        let missing = |key: &str| anyhow!("a `{}` needs `{key}`", node.r#type);
        let step = match &*node.r#type {
            "function" => self.function(node, &id, &mut inner)?,
            "pass" => {
                let steps = node
                    .steps
                    .as_ref()
                    .ok_or(missing("steps"))?
                    .iter()
                    .map(|step| self.node(step, &mut inner));
                json!({"steps": steps.collect::<Result<Vec<_>>>()?})
            }
            "parallel" => {
                self.parallel(node.branches.as_ref().ok_or(missing("branches"))?, &mut inner)?
            }
            "switch" => {
                self.switch(node.choices.as_ref().ok_or(missing("choices"))?, &id, &mut inner)?
            }
            "foreach" => {
                self.foreach(node.task.as_ref().ok_or(missing("task"))?, &lists, &id, &mut inner)?
            }
            other => bail!(
                "the type `{other}` is not `function`, `pass`, `parallel`, `switch` or `foreach`"
            ),
        };
        (sight.local, sight.after) = (inner.local.clone(), inner.after.clone());
        for Mapping { target, source } in node.output_mappings.iter().flatten() {
            let source =
                if is_foreach { source.replacen("LOCAL[*].", "LOCAL.", 1) } else { source.clone() };
            sight.local.insert(target.clone(), inner.source(&source)?);
        }
        Ok(named(&id, &[], step))
    }

    fn function(&mut self, node: &Node, id: &str, sight: &mut Sight) -> Result<Value> {
        let outputs = node.output.as_deref().unwrap_or_default();
        let step = if self.folders.has_code() {
            let origin = |name: &String| json!({"type": "pass", "value": {"function": "INPUT", "parameter": name}});
            let declared = json!({
                "name": node.name,
                "input": sight.input.keys().map(|name| (name.clone(), origin(name))).collect::<Value>(),
                "output": outputs.iter().map(|name| (name.clone(), json!({"type": "normal"}))).collect::<Value>(),
                "runtime": 0,
            });
            let function = self.folders.add(
                id,
                node.source.as_ref().unwrap_or(&node.name),
                declared,
                self.draft,
            )?;
            let after: Value = sight.after.iter().map(|id| expression(id)).collect();
            let mapped: Value =
                sight.input.iter().map(|(key, code)| (literal(key), expression(code))).collect();
            json!({"call": function, "with": {"input": expression("input"), "after": after, "mapped": mapped}})
        } else {
            // Nothing says how large a function's outputs are, or which are lists.
            self.draft.stand_in(StandIn {
                lists: outputs.iter().map(|name| (name.clone(), 1)).collect(),
                ..StandIn::default()
            })?
        };
        self.exposed.extend(outputs.iter().cloned());
        sight.local.extend(
            outputs.iter().map(|key| (key.clone(), format!("{id}.put{}", field(key, false)))),
        );
        sight.after.push(id.into());
        Ok(step)
    }

    fn parallel(&mut self, branches: &[Node], sight: &mut Sight) -> Result<Value> {
        let (before, mut steps) = (sight.clone(), Vec::new());
        for branch in branches {
            let mut own = before.clone();
            steps.push(self.node(branch, &mut own)?);
            sight.local.extend(
                own.local.into_iter().filter(|(key, code)| before.local.get(key) != Some(code)),
            );
            sight.after.extend(own.after.drain(before.after.len()..));
        }
        Ok(json!({"parallel": steps}))
    }

    fn switch(&mut self, choices: &[Choice], id: &str, sight: &mut Sight) -> Result<Value> {
        let (mut cases, mut written) = (Vec::new(), BTreeSet::new());
        for Choice { condition, go } in choices {
            let when = condition::translate(condition, &mut |space, key| sight.read(space, key))?;
            let mut own = sight.clone();
            let step = self.node(go, &mut own)?;
            let (keys, value) = own.since(sight);
            written.extend(keys);
            cases.push(json!({"when": expression(&when), "steps": [step, value]}));
        }
        cases.push(json!({"steps": [{"value": {}}]}));
        for key in written {
            let before = sight.local.get(&key).cloned().unwrap_or("null".into());
            sight.local.insert(key.clone(), latest(&key, [id].into_iter(), before));
        }
        sight.after.push(id.into());
        Ok(json!({"switch": cases}))
    }

    fn foreach(
        &mut self,
        task: &Node,
        lists: &[&Mapping],
        id: &str,
        sight: &mut Sight,
    ) -> Result<Value> {
        ensure!(!lists.is_empty(), "a `foreach` needs an input such as `LOCAL.key[*]`");
        let (item, index) =
            (self.draft.id(&format!("{id}_item")), self.draft.id(&format!("{id}_index")));
        let (mut own, mut first) = (sight.clone(), None);
        for Mapping { target, source } in lists {
            let list = sight.source(source.trim_end_matches("[*]"))?;
            own.input.insert(
                target.clone(),
                if first.is_none() { item.clone() } else { format!("{list}[{index}]") },
            );
            first.get_or_insert(list);
        }
        let step = self.node(task, &mut own)?;
        let (keys, value) = own.since(sight);
        sight.local.extend(
            keys.into_iter().map(|key| {
                (key.clone(), format!("{id}.map(each, each.put{})", field(&key, false)))
            }),
        );
        sight.after.push(id.into());
        Ok(
            json!({"foreach": expression(&first.unwrap_or_default()), "as": item, "index": index, "steps": [step, value]}),
        )
    }
}
