//! The routes that change secrets and tokens.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use levada_api::{Problem, Segments, WholeBody, json_response, shapes, views};
use levada_proto::{Pattern, Token};

use super::auditing::Actor;
use super::respond::{Answer, no_content, run_detached};
use crate::handle::ClusterHandle;
use crate::secrets::Secrets;
use crate::tokens;

pub(super) async fn set_secret(
    State(secrets): State<Arc<Secrets>>,
    actor: Actor,
    name: Segments<String>,
    query: Result<Query<shapes::SettingSecret>, QueryRejection>,
    WholeBody(value): WholeBody,
) -> Answer {
    let (name, workflows) = (name?.0, pattern(query?.0.workflow)?);
    run_detached(async move {
        secrets.set(&name, &value, workflows, actor.caller.workflow.as_ref()).await?;
        let workflows = workflows_of(&secrets, &name);
        actor
            .did("secret set", &with_pattern(&name, workflows.as_deref()), workflows.as_deref())
            .await;
        Ok(no_content())
    })
    .await
}

pub(super) async fn delete_secret(
    State(secrets): State<Arc<Secrets>>,
    actor: Actor,
    name: Segments<String>,
    query: Result<Query<shapes::DeletingSecret>, QueryRejection>,
) -> Answer {
    let (name, force) = (name?.0, query?.force);
    run_detached(async move {
        let workflows = workflows_of(&secrets, &name);
        secrets.delete(&name, force).await?;
        actor.did("secret delete", &name, workflows.as_deref()).await;
        Ok(no_content())
    })
    .await
}

pub(super) async fn create_token(
    State(cluster): State<ClusterHandle>,
    actor: Actor,
    WholeBody(body): WholeBody,
) -> Answer {
    let wanted =
        serde_json::from_slice(&body).map_err(|error| Problem::bad_request(error.to_string()));
    let shapes::WantedToken { name, role, workflow, ttl } = wanted?;
    let workflow = pattern(workflow)?;
    let not_a_duration = || Problem::bad_request("`ttl` must be a duration such as `1h`");
    let ttl = ttl
        .map(|text| {
            levada_workflow::parse_duration(text.to_string().trim_matches('"'))
                .ok_or_else(not_a_duration)
        })
        .transpose()?;
    run_detached(async move {
        let (text, token) = tokens::create(&cluster, name, role, workflow, ttl).await?;
        actor.did("token create", &describe(&token), None).await;
        let token = shapes::NewToken { about: views::token(&token), token: text };
        Ok((StatusCode::CREATED, json_response(token)).into_response())
    })
    .await
}

pub(super) async fn revoke_token(
    State(cluster): State<ClusterHandle>,
    actor: Actor,
    id: Segments<String>,
) -> Answer {
    let id = id?.0;
    run_detached(async move {
        let find = || cluster.current().tokens.iter().find(|token| token.id() == id).map(describe);
        let (known, outcome) = (find(), tokens::revoke(&cluster, &id).await);
        // It may be revoked in spite of an error, which then says that a node could not save that.
        if let Some(token) = known.filter(|_| find().is_none()) {
            actor.did("token revoke", &token, None).await;
        }
        outcome.map(|()| no_content())
    })
    .await
}

fn pattern(text: Option<String>) -> Result<Option<Pattern>, Problem> {
    text.as_deref().map(Pattern::new).transpose().map_err(Problem::bad_request)
}

fn describe(token: &Token) -> String {
    let name = token.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let role = format!("{:?}", token.role).to_lowercase();
    with_pattern(&format!("{}{name}: {role}", token.id()), token.workflow.as_ref())
}

fn workflows_of(secrets: &Secrets, name: &str) -> Option<String> {
    Some(secrets.cluster.current().secrets.get(name)?.workflow.as_ref()?.to_string())
}

fn with_pattern(target: &str, workflows: Option<impl std::fmt::Display>) -> String {
    workflows.map_or_else(|| target.to_owned(), |workflows| format!("{target} for {workflows}"))
}
