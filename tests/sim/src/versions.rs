//! The workflows of one seed: a random one, an edit of that, and the child that both may start.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use levada_dispatch::Version as _;
use levada_home::Target;
use levada_model::Case;
use levada_proto::cluster::{self, Deployment, Stage};
use levada_proto::{Durability, Offer, OfferedDevices, Pattern, Plan, PlanId, Value};
use levada_shard::{Catalog, Deployed};
use levada_workflow::{Queue, TimeSlice, Workflow};
use serde_json::json;

use crate::random_groups;

/// The call of `on_failure`, in the workflows that have one.
pub(crate) const ON_FAILURE: &str = "told";

pub(crate) struct Version {
    /// The workflow's name, as homes know it.
    name: Arc<str>,
    pub plan_id: PlanId,
    pub plan: Plan,
    pub workflow: Arc<Workflow>,
    /// What the model expects of a run, or `None` for the child.
    pub case: Option<Case>,
}

pub(crate) struct Versions {
    pub first: Arc<Version>,
    pub edited: Arc<Version>,
    /// The step at which the first and the edited version differ.
    pub edited_step: String,
    pub child: Arc<Version>,
    pub has_on_failure: bool,
    /// True if the first version is retired, so that each of its runs stays on its home.
    is_first_retired: bool,
}

impl Versions {
    pub fn new(seed: u64, nodes: u16, is_pinned: bool) -> Self {
        let deploy = |number, yaml: &str, case, choice: u64| {
            let mut workflow = Workflow::parse(yaml, "levada.yaml".as_ref()).unwrap();
            // A shard has one active version for each name, and here both versions are active.
            let name: Arc<str> = workflow.name.as_str().into();
            workflow.name = format!("{name}-{number}");
            workflow.durability = match choice % 6 {
                0 => Durability::None,
                1 | 2 => Durability::Run,
                _ => Durability::Step,
            };
            let groups = random_groups(&workflow.graph, nodes, seed);
            let (plan, workflow) = (Plan { groups, ..Plan::default() }, Arc::new(workflow));
            Arc::new(Version { name, plan_id: PlanId(number), plan, workflow, case })
        };
        let has_on_failure = seed % 7 < 2;
        let deploy_case = |number, case: Case| {
            let mut file: serde_json::Value = serde_json::from_str(&case.yaml).unwrap();
            if has_on_failure {
                let with = json!({"salt": 0, "data": "${ error.attempts }"});
                file["on_failure"] = json!([{"id": ON_FAILURE, "call": "digest", "with": with}]);
            }
            if is_pinned {
                file["functions"]["digest"]["devices"] = json!({"gpu": 1});
                file["functions"]["spread"]["devices"] = json!({"gpu": 1});
                file["functions"]["wrap"]["node_labels"] = json!({"rack": "b"});
            }
            // A run that was never acknowledged gets no signals, and would hold up its queue.
            if (8..16).contains(&(seed % 43))
                && !(seed / 5).is_multiple_of(6)
                && !case.yaml.contains("\"wait\"")
            {
                file["concurrency"] = json!({"limit": 1});
            }
            if seed % 19 < 5 {
                make_costly(&mut file, seed);
            }
            deploy(number, &file.to_string(), Some(case), seed / 5)
        };
        let (edited, edited_step) = levada_model::edited_case(seed);
        Self {
            first: deploy_case(0, levada_model::case(seed)),
            edited: deploy_case(1, edited),
            edited_step,
            child: deploy(2, levada_model::CHILD, None, seed / 30),
            has_on_failure,
            is_first_retired: seed.is_multiple_of(23),
        }
    }

    /// Returns the versions in the order of their plans' ids.
    pub fn all(&self) -> [&Arc<Version>; 3] {
        [&self.first, &self.edited, &self.child]
    }

    /// Returns what is deployed. `brings_back` adds the first version's plan for runs at their homes,
    /// as the controller does when those need other nodes.
    pub fn catalog(&self, brings_back: bool) -> Arc<Catalog<Version>> {
        let deploy = |version: &Arc<Version>, id, plan: &Plan| {
            let is_retired = self.is_first_retired && Arc::ptr_eq(version, &self.first);
            let deployment = Deployment {
                id,
                stage: if is_retired { Stage::Retired } else { Stage::Active },
                workflow: version.workflow.name.clone(),
                version: cluster::Version {
                    id: String::new(),
                    folder: None,
                    images: [].into(),
                    deployed_at: UNIX_EPOCH,
                },
                plan: plan.clone().into(),
                revision: 1,
                reason: String::new(),
                made_at: UNIX_EPOCH,
                warm: None,
            };
            Deployed { deployment: Arc::new(deployment), version: version.clone() }
        };
        let planned = self.all().map(|version| deploy(version, version.plan_id, &version.plan));
        let at_home = (brings_back && self.is_first_retired)
            .then(|| deploy(&self.first, self.first.plan_at_home(), &Plan::default()));
        Arc::new(planned.into_iter().chain(at_home).collect())
    }

    /// Returns the version with this id, which is also that of its plan.
    pub fn with_id(&self, id: &str) -> &Arc<Version> {
        self.all()[id.parse::<usize>().unwrap()]
    }

    /// Returns the queue of a new run.
    pub fn queue(&self) -> Option<Queue> {
        let Workflow { name, concurrency, .. } = &*self.first.workflow;
        concurrency.as_ref()?.queue(name, &Value::Null, &TimeSlice::unlimited()).ok()
    }

    pub fn durability(&self) -> Durability {
        self.first.workflow.durability
    }
}

/// Returns what each node offers. Some node meets each need of a seed whose functions are pinned.
pub(crate) fn offers(seed: u64, nodes: u16) -> Vec<Arc<Offer>> {
    let mut rng = fastrand::Rng::with_seed(seed.rotate_left(32));
    let [with_gpus, in_rack] = [(); 2].map(|()| rng.u16(..nodes));
    let offer = |node| {
        let count = rng.choice([1, 2, 8]).filter(|_| node == with_gpus || rng.u8(..3) == 0);
        let gpus = count.map(|count| OfferedDevices { count, workflows: vec![Pattern::any()] });
        let rack = if node == in_rack || rng.u8(..3) == 0 { "b" } else { "a" };
        Arc::new(Offer {
            labels: [("rack".into(), rack.into())].into(),
            devices: gpus.map(|gpus| ("gpu".into(), gpus)).into_iter().collect(),
            ..Offer::default()
        })
    };
    (0..nodes).map(offer).collect()
}

/// Makes some of a file's expressions too costly for a shard's thread, with the same values.
fn make_costly(node: &mut serde_json::Value, seed: u64) {
    match node {
        serde_json::Value::Array(items) => items.iter_mut().for_each(|it| make_costly(it, seed)),
        serde_json::Value::Object(map) => map.values_mut().for_each(|it| make_costly(it, seed)),
        serde_json::Value::String(text) => {
            let inner = text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
            let is_chosen =
                BuildHasherDefault::<DefaultHasher>::new().hash_one((&text, seed)) % 3 == 0;
            // `fail: ${ error }` is known by its form.
            if let Some(inner) =
                inner.filter(|it| is_chosen && !it.contains("${") && it.trim() != "error")
            {
                *text = format!("${{ size(lists.range(20000)) > 0 ? ({inner}) : null }}");
            }
        }
        _ => {}
    }
}

impl levada_dispatch::Version for Version {
    fn number(&self) -> u32 {
        self.plan_id.0 as u32
    }

    fn plan_at_home(&self) -> PlanId {
        PlanId(u64::MAX - self.plan_id.0)
    }

    fn workflow(&self) -> &Arc<Workflow> {
        &self.workflow
    }

    fn can_pipeline(&self, _: usize) -> bool {
        true
    }
}

impl Version {
    pub fn target(self: &Arc<Self>) -> Target<Arc<Self>> {
        Target {
            workflow: self.name.clone(),
            version_id: self.plan_id.0.to_string().into(),
            version: self.clone(),
            durability: self.workflow.durability,
            timeout: None,
            has_handlers: self.workflow.graph.outer_try().is_some(),
        }
    }

    pub fn case(&self) -> &Case {
        self.case.as_ref().expect("it is not the child")
    }

    /// Returns a test for the steps that a change at `step` may affect: the top-level step around
    /// it, and all later ones.
    pub fn may_follow(&self, step: &str) -> impl Fn(&str) -> bool + use<> {
        // Steps are numbered as they are written, each before those inside it.
        let number =
            |id: &str| id[1..].split('_').next().and_then(|digits| digits.parse::<u32>().ok());
        let file: serde_json::Value = serde_json::from_str(&self.case().yaml).unwrap();
        let own = file["steps"]
            .as_array()
            .unwrap()
            .iter()
            .map(|step| number(step["id"].as_str().unwrap()));
        let first = own.filter(|own| *own <= number(step)).max().flatten();
        move |other| number(other).is_none_or(|other| Some(other) >= first)
    }
}
