//! Which token may use which route.

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use levada_proto::{Role, Token};

use crate::{ClusterView, Problem};

const HOOKS: &str = "/v1/hooks/";

/// A request's extension, which says that its token may see only this workflow's runs.
#[derive(Clone)]
pub struct OnlyWorkflow(pub String);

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
    let token = token.ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, detail))?;
    if !allows(&token, request.method(), request.uri().path()) {
        return Err(Problem::forbidden());
    }
    if let Some(workflow) = token.workflow {
        request.extensions_mut().insert(OnlyWorkflow(workflow));
    }
    Ok(next.run(request).await)
}

fn allows(token: &Token, method: &Method, path: &str) -> bool {
    let reads = matches!(*method, Method::GET | Method::HEAD);
    match token.role {
        role if role == Role::Hook || path.starts_with(HOOKS) => {
            role == Role::Hook && path.starts_with(HOOKS)
        }
        Role::Admin => true,
        Role::Read => reads,
        Role::Join | Role::Hook => false,
        Role::Signal => {
            matches!(path.split('/').collect::<Vec<_>>()[..], ["", "v1", "runs", _, "signals", _])
        }
        Role::Invoke => match path.split('/').collect::<Vec<_>>()[..] {
            ["", "v1", "workflows", name, "runs" | "invoke"] => {
                token.workflow.as_ref().is_none_or(|only| only == name)
            }
            ["", "run"] => true,
            ["", "v1", "runs", _] | ["", "v1", "runs", _, "blobs", _] => reads,
            ["", "v1", "runs", _, "cancel" | "redrive"] | ["", "v1", "runs", _, "signals", _] => {
                true
            }
            _ => false,
        },
    }
}
