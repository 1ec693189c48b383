//! The routes that describe the cluster. Agents answer them without the controller.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use levada_proto::cluster::{
    Cluster, Database, Deployment, Member, Risk, Secret, Stage, Takeover, scheme, url,
};
use levada_proto::{EdgeVerdict, Group, NodeId, Pattern, Plan, Token};
use levada_system::blocking;
use schemars::JsonSchema;
use serde::Serialize;

use crate::shapes::{self, Time};
use crate::{Caller, ClusterView, Operation, Problem, Routes, Segments, json_response};

/// How often Prometheus is told to scrape. The controller sees a change only that often.
const SCRAPE_INTERVAL: &str = "2s";

pub(crate) fn routes(cluster: ClusterView) -> Routes {
    let about_plan = Operation::get(
        "/v1/workflows/{name}/plan",
        "getPlan",
        "Where a workflow's steps run, and why",
    );
    view(workflows, Operation::get("/v1/workflows", "listWorkflows", "The deployed workflows"))
        .add(plan, about_plan.gives::<shapes::Plan>())
        .merge(view(nodes, Operation::get("/v1/nodes", "listNodes", "The cluster's nodes")))
        .merge(view(
            tokens,
            Operation::get("/v1/tokens", "listTokens", "The tokens' ids and roles"),
        ))
        .merge(view(
            |_, caller| token(caller),
            Operation::get("/v1/token", "getOwnToken", "The token that this request came with"),
        ))
        .merge(view(secrets, Operation::get("/v1/secrets", "listSecrets", "The secrets' names")))
        .merge(view(
            targets,
            Operation::get(
                "/v1/prometheus/targets",
                "listTargets",
                "Prometheus's service discovery",
            ),
        ))
        .map(|router| router.with_state(cluster))
}

fn view<T: Serialize + JsonSchema + 'static>(
    describe: fn(&Cluster, &Token) -> T,
    operation: Operation,
) -> Routes<ClusterView> {
    let handler = async move |State(cluster): State<ClusterView>, caller: Caller| {
        json_response(describe(&cluster.borrow().clone(), &caller))
    };
    Routes::default().add(handler, operation.gives::<T>())
}

pub fn unknown_workflow(name: &str) -> Problem {
    Problem::not_found(format!(
        "no workflow `{name}` is deployed; `levada workflows` lists those that are"
    ))
}

pub fn workflow(Deployment { workflow, version, .. }: &Deployment) -> shapes::Workflow {
    let deployed_at = Time::to_the_second(version.deployed_at);
    shapes::Workflow { name: workflow.clone(), version: version.id.clone(), deployed_at }
}

pub fn token(token: &Token) -> shapes::Token {
    let expires_at = token.expires_at.map(Time::to_the_second);
    shapes::Token {
        id: token.id(),
        name: token.name.clone(),
        role: token.role,
        workflow: token.workflow.as_ref().map(ToString::to_string),
        expires_at,
    }
}

pub fn node_names(cluster: &Cluster, group: &Group) -> Vec<String> {
    group.nodes.iter().filter_map(|node| Some(cluster.member(*node)?.name.clone())).collect()
}

/// Returns the active deployments that the token reaches.
fn reached<'a>(cluster: &'a Cluster, caller: &Token) -> impl Iterator<Item = &'a Arc<Deployment>> {
    cluster.in_stage(Stage::Active).filter(|active| caller.reaches(&active.workflow))
}

fn workflows(cluster: &Cluster, caller: &Token) -> shapes::Workflows {
    let mut workflows: Vec<_> = reached(cluster, caller).map(|active| workflow(active)).collect();
    workflows.sort_by(|one, other| one.name.cmp(&other.name));
    shapes::Workflows { workflows }
}

async fn plan(
    State(cluster): State<ClusterView>,
    name: Segments<String>,
) -> Result<Response, Problem> {
    let (cluster, name) = (cluster.borrow().clone(), name?.0);
    let deployment = cluster.active(&name).ok_or_else(|| unknown_workflow(&name))?.clone();
    let is_large = deployment.plan.is_large();
    let respond = move || json_response(describe_plan(&cluster, &deployment));
    Ok(if is_large { blocking(respond).await } else { respond() })
}

fn describe_plan(cluster: &Cluster, deployment: &Deployment) -> shapes::Plan {
    let Plan { strategy, groups, explanation } = Plan::clone(&deployment.plan);
    let group = |group: Group| shapes::Group {
        nodes: node_names(cluster, &group),
        spread: group.spread.is_some(),
        steps: group.steps,
    };
    let edge = |EdgeVerdict { from, to, bytes, merged, why }| shapes::PlannedEdge {
        from,
        to,
        bytes,
        merged,
        why,
    };
    let unmeasured =
        cluster.measuring_problem.iter().map(|why| format!("the plan cannot improve: {why}"));
    shapes::Plan {
        version: deployment.version.id.clone(),
        revision: deployment.revision,
        strategy,
        reason: deployment.reason.clone(),
        groups: groups.into_iter().map(group).collect(),
        estimated_seconds: explanation.estimated_seconds,
        critical_path: explanation.critical_path,
        edges: explanation.edges.into_iter().map(edge).collect(),
        warnings: explanation.warnings.into_iter().chain(unmeasured).collect(),
    }
}

fn nodes(cluster: &Cluster, caller: &Token) -> shapes::Nodes {
    let may_use = |workflows: &[Pattern]| {
        let overlaps = |own: &Pattern| workflows.iter().any(|it| it.covers(own) || own.covers(it));
        caller.workflow.as_ref().is_none_or(overlaps)
    };
    let node = |member @ Member { name, address, capacity, offer, .. }: &Member| shapes::Node {
        name: name.clone(),
        status: member.status(),
        url: url(*address),
        cores: capacity.cores,
        slots: capacity.slots,
        memory_bytes: capacity.memory_bytes,
        store_quota_bytes: capacity.quota_bytes,
        gained_bytes: capacity.gained_bytes,
        labels: offer.labels.clone(),
        devices: (offer.devices.iter().filter(|(_, devices)| may_use(&devices.workflows)))
            .map(|(kind, devices)| (kind.clone(), devices.count))
            .collect(),
        volumes: (offer.volumes.iter().filter(|(_, workflows)| may_use(workflows)))
            .map(|(name, _)| name.clone())
            .collect(),
    };
    let without_coordinator =
        reached(cluster, caller).filter_map(|active| cluster.why_no_coordinator(&active.workflow));
    let rewound = cluster.database.iter().filter_map(|database| database.rewound_at).map(|at| {
        let at = humantime::format_rfc3339_seconds(at);
        format!("at {at} the database was found to have gone back in time; acknowledged runs may be lost or repeated")
    });
    let warnings = cluster
        .measuring_problem
        .iter()
        .cloned()
        .chain(without_coordinator)
        .chain(rewound)
        .collect();
    let controller = |address| {
        let is_up = cluster.database.iter().any(|it| it.controllers.get(&address) == Some(&true));
        let status = match is_up {
            _ if Some(address) == cluster.controller => "leader",
            true => "standby",
            false => "down",
        };
        shapes::Controller { url: url(address), status }
    };
    shapes::Nodes {
        nodes: cluster.members.iter().map(node).collect(),
        controllers: cluster.controllers().into_iter().map(controller).collect(),
        database: cluster.database.as_ref().map(|it| database(cluster, it)),
        warnings,
    }
}

fn database(cluster: &Cluster, database: &Database) -> shapes::Database {
    let name = |node: &NodeId| cluster.member(*node).map(|member| member.name.clone());
    let risk = |Risk { detail, remedy }| shapes::Risk { detail, remedy };
    let takeover = |&Takeover { at, from, runs }| shapes::Takeover {
        at: Time::to_the_second(at),
        from: name(&from),
        runs,
    };
    shapes::Database {
        server: database.server.clone(),
        moving_in: database.journals.iter().filter_map(name).collect(),
        risks: database.risks.iter().cloned().map(risk).collect(),
        rewound_at: database.rewound_at.map(Time::to_the_second),
        takeovers: database.takeovers.iter().map(takeover).collect(),
    }
}

fn tokens(cluster: &Cluster, _: &Token) -> shapes::Tokens {
    shapes::Tokens { tokens: cluster.tokens.iter().map(token).collect() }
}

/// Lists the secrets that the token could set, and those that all its workflows may use.
fn secrets(cluster: &Cluster, caller: &Token) -> shapes::Secrets {
    let is_shown = |secret: &Secret| {
        let both = secret.workflow.as_ref().zip(caller.workflow.as_ref());
        caller.reaches_all(secret.workflow.as_ref())
            || both.is_some_and(|(its, own)| its.covers(own))
    };
    let shown = cluster.secrets.iter().filter(|(_, secret)| is_shown(secret));
    let secrets = shown.map(|(name, secret)| shapes::Secret {
        workflow: secret.workflow.as_ref().map(ToString::to_string),
        name: name.clone(),
        set_at: Time::to_the_second(secret.set_at),
    });
    shapes::Secrets { secrets: secrets.collect() }
}

fn targets(cluster: &Cluster, _: &Token) -> Vec<shapes::ScrapeTarget> {
    let agents = cluster.members.iter().map(|member| (member.address, member.name.as_str()));
    let daemons = agents.chain(cluster.controllers().into_iter().map(|address| (address, "")));
    let target = |(address, node): (_, &str)| {
        let labels = [
            ("__scheme__", scheme(address)),
            ("__scrape_interval__", SCRAPE_INTERVAL),
            ("__scrape_timeout__", SCRAPE_INTERVAL),
            ("levada_cluster", &cluster.id),
            ("levada_node", node),
        ];
        shapes::ScrapeTarget {
            targets: [address],
            labels: labels.map(|(name, text)| (name, text.to_owned())).into(),
        }
    };
    daemons.map(target).collect()
}
