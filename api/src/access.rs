//! Which token may use which route.

use std::ops::Deref;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use levada_proto::{Role, Token};

use crate::{ClusterView, Problem};

const HOOKS: &str = "/v1/hooks/";

/// The token that a request came with.
#[derive(Clone)]
pub struct Caller(pub Arc<Token>);

impl Caller {
    /// Refuses a workflow outside the token's pattern.
    pub fn check(&self, workflow: &str) -> Result<(), Problem> {
        self.reaches(workflow).then_some(()).ok_or_else(Problem::forbidden)
    }
}

impl Deref for Caller {
    type Target = Token;

    fn deref(&self) -> &Token {
        &self.0
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Problem> {
        request.extensions.get().cloned().ok_or_else(Problem::forbidden)
    }
}

/// Returns the header with a request's token, for a further request on the same caller's behalf.
pub fn token_of(headers: &HeaderMap) -> HeaderMap {
    let token = headers.get(header::AUTHORIZATION);
    token.map(|token| (header::AUTHORIZATION, token.clone())).into_iter().collect()
}

pub(crate) async fn admit(
    State(cluster): State<ClusterView>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer = given
        .and_then(|text| text.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    // A webhook cannot send a header.
    let (text, detail) = match request.uri().path().strip_prefix(HOOKS) {
        Some(text) => (Some(text), "the token in this URL is not valid"),
        None => (
            bearer.map(|(_, text)| text.trim()),
            "send a valid token, as `Authorization: Bearer TOKEN`",
        ),
    };
    let token = text.and_then(|text| Token::find(&cluster.borrow().tokens, text).cloned());
    let token = token.ok_or_else(|| match cluster.borrow().revision {
        0 => Problem::unavailable("this node has just joined, and does not know the tokens yet"),
        _ => Problem::new(StatusCode::UNAUTHORIZED, detail),
    })?;
    if !allows(&token, request.method(), request.uri().path()) {
        return Err(Problem::forbidden());
    }
    request.extensions_mut().insert(Caller(Arc::new(token)));
    Ok(next.run(request).await)
}

/// Checks the token's role, and its pattern where the path names a workflow. Elsewhere the route's
/// handler checks the pattern.
fn allows(token: &Token, method: &Method, path: &str) -> bool {
    use Role::{Admin, Deploy, Hook, Invoke, Metrics, Read, Signal};

    let path: Vec<_> = path.split('/').skip(1).collect();
    if let ["v1", "hooks", _, ..] = path[..] {
        return token.role == Hook;
    }
    // A name with escapes could match the pattern as it is written, and name another workflow.
    if let (["v1", "workflows", name, ..], Some(own)) = (&path[..], &token.workflow)
        && (name.contains('%') || !own.matches(name))
    {
        return false;
    }
    let reads = matches!(*method, Method::GET | Method::HEAD);
    let roles: &[Role] = match path[..] {
        ["v1", "workflows", _, "runs" | "invoke"] | ["run"] => &[Invoke, Deploy],
        ["v1", "runs", _, "cancel" | "redrive" | "rerun"] => &[Invoke, Deploy],
        // These list the runs that they act on, which `invoke` may not.
        ["v1", "runs", "cancel" | "redrive"] => &[Deploy],
        ["v1", "runs", _, "signals", _] => &[Invoke, Deploy, Signal],
        ["v1", "workflows", _, "rollback"] | ["v1", "workflows", _, "schedules", _] => &[Deploy],
        ["v1", "workflows" | "secrets", _] if method == Method::PUT => &[Deploy],
        _ if !reads => &[],
        ["v1", "token"] => return true,
        ["v1", "runs", _] | ["v1", "runs", _, "blobs", _] => &[Read, Deploy, Invoke],
        ["metrics"] | ["v1", "prometheus", "targets"] => &[Read, Metrics],
        // This has a run's input and its steps' values, which may come from other callers.
        ["v1", "runs" | "workflows", ..] | ["openapi.json"] => &[Read, Deploy],
        ["v1", "secrets" | "nodes" | "usage" | "audit" | "schedules"] => &[Read, Deploy],
        _ if token.workflow.is_none() => &[Read],
        _ => &[],
    };
    token.role == Admin || roles.contains(&token.role)
}
