//! Every route of an agent. `/openapi.json` is made from this list.

use std::sync::{Arc, OnceLock};

use axum::http::Method;
use axum::routing::get;
use axum::{Extension, Router, middleware};
use levada_api::{Content, Operation, Routes, json_response, openapi, shapes, with_body_limit};
use levada_workflow::pack::MAX_TAR_BYTES;
use serde_json::{Map, Value};

use super::describe::Run;
use super::homes::to_home;
use super::nodes::{FromPeer, Nodes, to_controller};
use super::state::{Monitoring, Records, RunStarter, Runs, Scheduling};
use super::{
    backfill, bulk, coordinator, graph, integrations, list, logs, masks, page, redrive, refusals,
    runs, schedules, starting, steps, usage, values,
};
use crate::rates::Rates;

const KEY: (&str, &str) =
    ("Idempotency-Key", "A repeat with the same key has no effect of its own.");
const TRACE: (&str, &str) = ("traceparent", "The span under which the run is traced.");

const RUN: Content = Content::json::<Run>();
const INPUT: [Content; 3] = [
    Content::json::<Value>(),
    Content::BYTES,
    Content::of::<Map<String, Value>>("multipart/form-data"),
];

/// The state of each group of routes.
pub(crate) struct Api {
    pub starter: Arc<RunStarter>,
    pub records: Arc<Records>,
    pub monitoring: Arc<Monitoring>,
    pub scheduling: Arc<Scheduling>,
    pub rates: Arc<Rates>,
}

impl Api {
    /// Returns the routes for clients, and those for peers. What a peer passes on has its token
    /// checked again.
    pub fn routes(self) -> (Router, Router) {
        let Self { starter, records, monitoring, scheduling, rates } = self;
        let nodes = &starter.nodes;
        let described: Arc<OnceLock<Vec<Operation>>> = Arc::default();
        let operations = described.clone();
        let describe = async move || {
            json_response(openapi::describe(operations.get().map_or(&[], Vec::as_slice)))
        };
        let at_home = with(one_run(), &starter.runs)
            .merge(with(one_runs_records(), &records))
            .merge(with(redriving(), &starter))
            .merge(values::routes(&starter, &records))
            .map(|router| {
                router.route_layer(middleware::from_fn_with_state(
                    (nodes.clone(), records.home.clone()),
                    to_home,
                ))
            });
        let bulk = bulk::Bulk { records: records.clone(), one_run: at_home.router.clone() };
        let own = at_home
            .merge(with(many_runs(), &Arc::new(bulk)))
            .merge(with(scheduling_runs(), &scheduling))
            .merge(with(starting_runs(), &starter))
            .merge(with(listing_runs(), &records))
            .merge(with(watching(), &monitoring))
            .merge(with(changing_the_cluster(), nodes))
            .add(
                describe,
                Operation::get("/openapi.json", "getOpenApi", "This document").gives::<Value>(),
            );
        let ready = get(usage::ready).with_state(monitoring.clone());
        let Routes { router, operations } = levada_api::complete(own, ready, nodes.cluster.clone());
        _ = described.set(operations);
        let count_refusals =
            middleware::from_fn_with_state(monitoring.metrics.clone(), refusals::count);
        let for_peers =
            coordinator::routes(starter.admission.clone(), scheduling.timetables.clone(), rates)
                .route(
                    "/peer/progress/{workflow}",
                    get(schedules::tell_peer_progress).with_state(scheduling.clone()),
                )
                .route(
                    "/peer/status/{run}",
                    get(schedules::tell_peer_status).with_state(scheduling),
                )
                .merge(steps::peer_routes(records.clone()))
                .merge(values::peer_routes(&starter, &records))
                .route(
                    "/peer/given-secrets/{workflows}",
                    get(masks::tell_peer).with_state(records.masks.clone()),
                )
                .route("/peer/logs/{run}", get(logs::tell_peer).with_state(records))
                .route(
                    "/peer/traffic/{workflow}",
                    get(graph::tell_peer).with_state(monitoring.clone()),
                )
                .route("/peer/usage", get(usage::tell_peer).with_state(monitoring));
        let for_clients = router.clone().layer(count_refusals).merge(page::routes());
        (for_clients, router.merge(for_peers).layer(Extension(FromPeer)))
    }
}

fn with<S: Send + Sync + 'static>(routes: Routes<Arc<S>>, state: &Arc<S>) -> Routes {
    routes.map(|router| router.with_state(state.clone()))
}

#[rustfmt::skip]
fn starting_runs() -> Routes<Arc<RunStarter>> {
    let starts = |operation: Operation| operation.header(KEY).header(TRACE).takes(INPUT);
    Routes::default()
        .add(starting::create, starts(Operation::post("/v1/workflows/{name}/runs", "startRun", "Start a run"))
            .query::<runs::Waiting>().answers(200, RUN).answers(202, RUN))
        .add(starting::invoke, starts(Operation::post("/v1/workflows/{name}/invoke", "invoke", "Run a workflow, and give its bare output"))
            .gives::<Value>().answers(200, Content::BYTES))
        .add(integrations::hook, Operation::post("/v1/hooks/{token}", "hook", "Start the token's workflow with this request's headers and body")
            .without_bearer().header(TRACE).takes([Content::raw("*/*")]).answers(202, RUN))
        .add(integrations::gateway, Operation::post("/run", "runForFaasflow", "Run a workflow, as FaaSFlow's gateway does")
            .header(TRACE).takes([Content::json::<integrations::Wanted>()]).gives::<integrations::Done>())
}

#[rustfmt::skip]
fn one_run() -> Routes<Arc<Runs>> {
    Routes::default()
        .add(runs::show, Operation::get("/v1/runs/{id}", "getRun", "A run")
            .query::<runs::Showing>().answers(200, RUN))
        .add(runs::cancel, Operation::post("/v1/runs/{id}/cancel", "cancelRun", "Stop a run")
            .query::<runs::Cancelling>().answers(200, RUN))
        .add(runs::signal, Operation::post("/v1/runs/{id}/signals/{name}", "signalRun", "Send a run a signal")
            .header(KEY).takes(INPUT).answers(202, Content::json::<runs::Signalled>()))
}

#[rustfmt::skip]
fn one_runs_records() -> Routes<Arc<Records>> {
    Routes::default()
        .add(steps::list, Operation::get("/v1/runs/{id}/steps", "listSteps", "Each attempt at a run's steps, from all nodes")
            .query::<steps::Wanted>().gives::<steps::Steps>())
        .add(logs::list, Operation::get("/v1/runs/{id}/logs", "listLogs", "What a run's functions printed, from all nodes")
            .query::<logs::Wanted>().gives::<logs::Logs>())
}

#[rustfmt::skip]
fn redriving() -> Routes<Arc<RunStarter>> {
    Routes::default()
        .add(redrive::redrive, Operation::post("/v1/runs/{id}/redrive", "redriveRun", "Start a failed or cancelled run again")
            .query::<redrive::Wanted>().gives::<redrive::Answer>().answers(202, RUN))
}

#[rustfmt::skip]
fn listing_runs() -> Routes<Arc<Records>> {
    Routes::default()
        .add(list::list, Operation::get("/v1/runs", "listRuns", "Runs, newest first")
            .query::<list::Wanted>().gives::<list::Runs>())
}

#[rustfmt::skip]
fn many_runs() -> Routes<Arc<bulk::Bulk>> {
    let acts = |operation: Operation| operation.takes([Content::json::<bulk::Chosen>()]).gives::<bulk::Outcomes>();
    Routes::default()
        .add(bulk::cancel, acts(Operation::post("/v1/runs/cancel", "cancelRuns", "Stop the runs that pass the filters"))
            .query::<bulk::Cancelling>())
        .add(bulk::redrive, acts(Operation::post("/v1/runs/redrive", "redriveRuns", "Start the failed runs that pass the filters again"))
            .query::<bulk::Redriving>())
}

#[rustfmt::skip]
fn scheduling_runs() -> Routes<Arc<Scheduling>> {
    let path = "/v1/workflows/{name}/schedules/backfill";
    Routes::default()
        .add(schedules::list, Operation::get("/v1/schedules", "listSchedules", "Each schedule, with its next firing and its last run")
            .query::<schedules::Wanted>().gives::<schedules::Schedules>())
        .add(backfill::start, Operation::post(path, "startBackfill", "Start a run for each past firing that has none")
            .query::<backfill::Wanted>().gives::<backfill::Backfill>())
        .add(backfill::cancel, Operation::new(Method::DELETE, path, "cancelBackfill", "Drop the firings of backfills that still wait")
            .gives::<backfill::CancelledBackfill>())
}

#[rustfmt::skip]
fn watching() -> Routes<Arc<Monitoring>> {
    Routes::default()
        .add(graph::draw, Operation::get("/v1/workflows/{name}/graph", "getGraph", "A workflow's steps, their nodes, and the bytes between them")
            .gives::<graph::Graph>())
        .add(usage::list, Operation::get("/v1/usage", "getUsage", "Each node's memory, clock and links, now")
            .gives::<usage::Usage>())
        .add(usage::metrics, Operation::get("/metrics", "getMetrics", "This process's metrics, for Prometheus")
            .answers(200, Content::TEXT))
}

#[rustfmt::skip]
fn changing_the_cluster() -> Routes<Arc<Nodes>> {
    let delete = |path, id, summary| Operation::new(Method::DELETE, path, id, summary).answers(204, None);
    let deploy = Operation::new(Method::PUT, "/v1/workflows/{name}", "deployWorkflow", "Make a tar of a folder the active version")
        .takes([Content::raw("application/x-tar")]).gives::<shapes::Deployed>();
    let others = [
        delete("/v1/workflows/{name}", "deleteWorkflow", "Remove a workflow and its versions"),
        Operation::post("/v1/workflows/{name}/rollback", "rollBack", "Go back to an earlier version")
            .query::<shapes::RollingBack>().gives::<shapes::Deployed>(),
        Operation::get("/v1/workflows/{name}/versions", "listVersions", "A workflow's kept versions")
            .gives::<shapes::Versions>(),
        Operation::post("/v1/workflows/{name}/schedules/pause", "pauseSchedules", "Skip a workflow's firings until it is resumed")
            .gives::<shapes::Paused>(),
        Operation::post("/v1/workflows/{name}/schedules/resume", "resumeSchedules", "Let a workflow's schedules fire again")
            .gives::<shapes::Paused>(),
        Operation::get("/v1/workflows/{name}/memory", "getMemory", "What each function asks for, and uses")
            .gives::<shapes::Memory>(),
        Operation::new(Method::PUT, "/v1/secrets/{name}", "setSecret", "Set a secret")
            .query::<shapes::SettingSecret>().takes([Content::TEXT]).answers(204, None),
        delete("/v1/secrets/{name}", "deleteSecret", "Remove a secret; 409 if a workflow or a run needs it")
            .query::<shapes::DeletingSecret>(),
        Operation::post("/v1/tokens", "createToken", "Make a token")
            .takes([Content::json::<shapes::WantedToken>()]).answers(201, Content::json::<shapes::NewToken>()),
        Operation::get("/v1/audit", "listAudit", "Who changed what, newest first")
            .query::<shapes::WantedAudit>().gives::<shapes::Audit>(),
        delete("/v1/tokens/{id}", "revokeToken", "End a token"),
        Operation::post("/v1/nodes/{name}/drain", "drainNode", "Move all work off a node; after a 202, ask again")
            .gives::<shapes::Draining>().answers(202, Content::json::<shapes::Draining>()),
        delete("/v1/nodes/{name}/drain", "undrainNode", "Let a node take work again"),
        delete("/v1/nodes/{name}", "removeNode", "Remove a node; 409 if that could lose runs")
            .query::<shapes::RemovingNode>(),
    ];
    let routes = Routes::default().add_layered(to_controller, deploy, |route| with_body_limit(route, MAX_TAR_BYTES));
    others.into_iter().fold(routes, |routes, operation| routes.add(to_controller, operation))
}
