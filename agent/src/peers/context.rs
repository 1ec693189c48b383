//! What the links to all peers share.

use std::sync::Arc;

use axum::Router;
use levada_proto::NodeId;
use quinn::Endpoint;
use tokio::sync::SetOnce;

use crate::observe::Metrics;
use crate::shards::Shards;
use crate::version::ServingView;

#[derive(Clone)]
pub(crate) struct LinkContext {
    pub node: NodeId,
    pub endpoint: Endpoint,
    /// The loaded versions, whose buffers take the values that peers send.
    pub serving: ServingView,
    pub shards: Shards,
    pub metrics: Arc<Metrics>,
    /// The routes that answer peers' requests.
    pub routes: Arc<SetOnce<Router>>,
}
