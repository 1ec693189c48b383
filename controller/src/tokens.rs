//! Making and revoking tokens.

use std::time::{Duration, SystemTime};

use levada_net::token;
use levada_proto::cluster::Member;
use levada_proto::{Pattern, Role, Token};

use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::state::State;

const JOIN_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_LIFETIME: Duration = Duration::from_secs(3650 * 24 * 3600);
const MAX_NAME_BYTES: usize = 100;
const MAX_TOKENS: usize = 1000;

/// Makes a token. Returns its text, which is kept nowhere, and what is kept of it.
pub(crate) async fn create(
    handle: &ClusterHandle,
    name: Option<String>,
    role: Role,
    workflow: Option<Pattern>,
    lifetime: Option<Duration>,
) -> Result<(String, Token), Error> {
    if role == Role::Hook && workflow.as_ref().and_then(Pattern::name).is_none() {
        return Err(Error::Invalid(
            "a `hook` token needs the workflow that it starts, with no `*`".into(),
        ));
    }
    if workflow.is_some() && [Role::Admin, Role::Join, Role::Controller].contains(&role) {
        return Err(Error::Invalid(
            "an `admin`, `join` or `controller` token cannot be limited to workflows".into(),
        ));
    }
    if role == Role::Controller && handle.current().database.is_none() {
        return Err(Error::Conflict(
            "further controllers need a database; start this one with --database".into(),
        ));
    }
    let is_plain = |name: &String| {
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)
    };
    if !name.as_ref().is_none_or(is_plain) {
        let rule =
            format!("a token's name has 1 to {MAX_NAME_BYTES} bytes, and no control characters");
        return Err(Error::Invalid(rule));
    }
    if lifetime > Some(MAX_LIFETIME) {
        return Err(Error::Invalid("a token may last 3650 days, or with no `ttl` for ever".into()));
    }
    let create = |State { authority, cluster, .. }: &mut State| {
        cluster.tokens.retain(|token| !token.has_expired());
        if cluster.tokens.len() >= MAX_TOKENS {
            return Err(Error::Conflict(format!(
                "a cluster may have {MAX_TOKENS} tokens; revoke some"
            )));
        }
        let joins = [Role::Join, Role::Controller].contains(&role);
        let text =
            token::mint(authority.pin(), &if joins { cluster.controllers() } else { Vec::new() });
        let mut token = Token::new(&text, role);
        (token.name, token.workflow) = (name, workflow);
        token.expires_at =
            lifetime.or(joins.then_some(JOIN_LIFETIME)).map(|life| SystemTime::now() + life);
        cluster.tokens.push(token.clone());
        Ok((text, token))
    };
    handle.publish(create).await
}

/// Revokes a token on every node that is up.
pub(crate) async fn revoke(handle: &ClusterHandle, id: &str) -> Result<(), Error> {
    let revoke = |State { cluster, .. }: &mut State| {
        let index = cluster.tokens.iter().position(|token| token.id() == id);
        cluster.tokens.remove(index.ok_or_else(|| Error::UnknownToken(id.to_owned()))?);
        if !cluster
            .tokens
            .iter()
            .any(|token| token.role == Role::Admin && token.expires_at.is_none())
        {
            return Err(Error::Conflict(
                "it is the last admin token that never expires; create another first".into(),
            ));
        }
        Ok(())
    };
    handle.publish(revoke).await?;
    let (cluster, sessions) = (handle.current(), handle.sessions.borrow());
    let unsaved = |member: &Member| {
        let (node, why) = (&member.name, sessions.get(&member.id)?.report.unsaved.as_ref()?);
        Some(format!("it is revoked, but node {node} will forget that if it restarts alone: {why}"))
    };
    cluster
        .members
        .iter()
        .find_map(unsaved)
        .map_or(Ok(()), |why| Err(std::io::Error::other(why).into()))
}
