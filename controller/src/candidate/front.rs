//! A controller's HTTP, whatever its role. A standby passes requests on to the leader.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use levada_api::{ClusterView, Problem};
use levada_net::tls::{CONTROLLER_NAME, Pin};
use levada_proto::cluster::{CONTROLLERS_HEADER, url};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tower::ServiceExt;

use super::role::Role;
use crate::error::Error;
use crate::http::standby_routes;

/// Marks a request that a standby has passed on, so that it is not passed on again.
const PASSED_ON: &str = "levada-passed-on";
/// How long a request waits for a leader to be elected.
const ELECTION_WAIT: Duration = Duration::from_secs(12);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Front {
    role: watch::Receiver<Role>,
    known: ClusterView,
    /// The routes that need no leader.
    standby: Router,
    /// A client that trusts only this cluster's controllers.
    http: reqwest::Client,
}

impl Front {
    pub fn new(
        role: watch::Receiver<Role>,
        known: ClusterView,
        pin: Pin,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let http =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let http = http.tls_backend_preconfigured(pin.client_config(CONTROLLER_NAME)).build()?;
        Ok(Self { role, standby: standby_routes(known.clone())?, known, http })
    }

    pub fn routes(self) -> Router {
        let answer = async |State(front): State<Arc<Self>>, request: Request| {
            let is_anonymous = !request.headers().contains_key(header::AUTHORIZATION);
            let mut response = front.answer(request).await.into_response();
            if !is_anonymous
                && response.status() != StatusCode::UNAUTHORIZED
                && let Some(all) = front.controllers()
            {
                response.headers_mut().insert(CONTROLLERS_HEADER, all);
            }
            response
        };
        Router::new().fallback(answer).with_state(Arc::new(self))
    }

    /// Lists the controllers' URLs, by which clients find another when this one is lost.
    fn controllers(&self) -> Option<HeaderValue> {
        let cluster = match &*self.role.borrow() {
            Role::Leader(parts) => parts.controller.cluster(),
            _ => self.known.borrow().clone(),
        };
        let mut urls = Vec::from_iter(cluster.controllers().into_iter().map(url));
        urls.sort();
        urls.join(", ").try_into().ok()
    }

    async fn answer(&self, request: Request) -> Result<Response, Problem> {
        let is_own = ["/healthz", "/readyz", "/metrics"].contains(&request.uri().path());
        let is_passed_on = request.headers().contains_key(PASSED_ON);
        let (mut role, deadline) = (self.role.clone(), Instant::now() + ELECTION_WAIT);
        loop {
            let now = role.borrow_and_update().clone();
            let why = match now {
                Role::Leader(parts) => {
                    let deposed = &parts.controller.cluster.ledger.deposed;
                    let Ok(response) = deposed
                        .run_until_cancelled(parts.routes.clone().oneshot(request))
                        .await
                        .ok_or(Error::Deposed)?;
                    return Ok(response);
                }
                _ if is_own => String::new(),
                Role::CutOff(why) => why,
                Role::Standby(leader) if !is_passed_on && self.answers(leader).await => {
                    return tokio::select! {
                        biased;
                        response = self.pass_on(leader, request) => response,
                        _ = role.wait_for(|role| !matches!(role, Role::Standby(it) if *it == leader)) => Err(Error::Deposed.into()),
                    };
                }
                _ if Instant::now() < deadline => {
                    _ = timeout(PROBE_INTERVAL, role.changed()).await;
                    continue;
                }
                _ => "no controller that leads can be reached".into(),
            };
            let Ok(response) = self.standby.clone().oneshot(request).await;
            let needs_leader = [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED]
                .contains(&response.status());
            return if needs_leader && !is_own {
                Err(Problem::unavailable(why))
            } else {
                Ok(response)
            };
        }
    }

    /// Checks that the leader is there, since a request's body can be sent only once.
    async fn answers(&self, leader: SocketAddr) -> bool {
        self.http
            .get(format!("{}/healthz", url(leader)))
            .timeout(PROBE_TIMEOUT)
            .send()
            .await
            .is_ok()
    }

    async fn pass_on(&self, leader: SocketAddr, request: Request) -> Result<Response, Problem> {
        let (mut head, body) = request.into_parts();
        for name in [header::HOST, header::CONNECTION, header::EXPECT, header::TRANSFER_ENCODING] {
            head.headers.remove(name);
        }
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let request =
            self.http.request(head.method, format!("{}{path}", url(leader))).headers(head.headers);
        let sent = request
            .header(PASSED_ON, "1")
            .body(reqwest::Body::wrap_stream(body.into_data_stream()))
            .send();
        let response = axum::http::Response::from(sent.await.map_err(|_| Error::Deposed)?);
        Ok(response.map(Body::new))
    }
}
