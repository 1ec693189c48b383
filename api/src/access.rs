//! Which token may use which route.

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use levada_proto::{Role, Token};

use crate::{ClusterView, Problem};

/// On a request whose token may see the runs of this workflow alone.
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
    let token =
        bearer.and_then(|(_, text)| Token::find(&cluster.borrow().tokens, text.trim()).cloned());
    let detail = "send a valid token, as `Authorization: Bearer TOKEN`";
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
        Role::Admin => true,
        Role::Read => reads,
        Role::Join => false,
        Role::Invoke => match path.split('/').collect::<Vec<_>>()[..] {
            ["", "v1", "workflows", name, "runs" | "invoke"] => {
                token.workflow.as_ref().is_none_or(|only| only == name)
            }
            ["", "v1", "runs", _] | ["", "v1", "runs", _, "blobs", _] => reads,
            ["", "v1", "runs", _, "cancel" | "redrive"] => true,
            _ => false,
        },
    }
}
