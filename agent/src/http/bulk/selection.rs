//! Finds the runs that a bulk cancel or redrive acts on.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use levada_api::Problem;
use levada_home::Status;

use crate::http::describe::RunSummary;
use crate::http::filters::Filters;
use crate::http::list::{Lister, MAX_PAGE, Runs, place_of};

/// How many pages of runs are looked through for each status.
const MAX_PAGES: usize = 100;

#[derive(Default)]
pub(super) struct Selection {
    /// Newest first.
    pub runs: Vec<RunSummary>,
    /// How many of the matching runs are left to their parents.
    pub children: usize,
    pub more: bool,
    pub missing_nodes: BTreeSet<String>,
}

/// Selects the newest runs that pass the filters and have one of the statuses.
///
/// A parent cancels and redrives its children itself. So a child is selected only if the filters
/// name a workflow or a parent, and its own parent is not selected.
pub(super) async fn select(
    lister: Lister<'_>,
    filters: Filters,
    statuses: &[Status],
    limit: usize,
) -> Result<Selection, Problem> {
    let takes_children = filters.workflow.is_some() || filters.parent.is_some();
    let mut selection = Selection::default();
    for status in statuses {
        let (filters, mut cursor) = (Filters { status: Some(*status), ..filters.clone() }, None);
        let enough = selection.runs.len() + limit;
        for _ in 0..MAX_PAGES {
            let Runs { runs, next, missing_nodes } =
                lister.page(&filters, cursor, MAX_PAGE).await?;
            cursor = next.and(runs.last()).and_then(place_of);
            selection.missing_nodes.extend(missing_nodes);
            for run in runs {
                match run.parent.is_none() || takes_children {
                    true => selection.runs.push(run),
                    false => selection.children += 1,
                }
            }
            if cursor.is_none() || selection.runs.len() > enough {
                break;
            }
        }
        selection.more |= cursor.is_some();
    }
    let runs = &mut selection.runs;
    runs.sort_by_cached_key(|run| Reverse(place_of(run)));
    // A run may have moved from one status to the next while they were listed.
    runs.dedup_by(|one, other| one.id == other.id);
    let ids: BTreeSet<String> = runs.iter().map(|run| run.id.clone()).collect();
    runs.retain(|run| run.parent.as_ref().is_none_or(|parent| !ids.contains(parent)));
    selection.children += ids.len() - runs.len();
    selection.more |= runs.len() > limit;
    runs.truncate(limit);
    Ok(selection)
}
