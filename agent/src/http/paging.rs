//! The size and the cursor of a page of a list.

use levada_api::Problem;

/// Returns how many entries a page should have.
pub(super) fn page_size(limit: Option<usize>, usual: usize, most: usize) -> Result<usize, Problem> {
    let limit = Some(limit.unwrap_or(usual)).filter(|limit| (1..=most).contains(limit));
    limit.ok_or_else(|| Problem::bad_request(format!("`limit` must be from 1 to {most}")))
}

pub(super) fn not_a_cursor() -> Problem {
    Problem::bad_request("`cursor` must be the `next` of an earlier page")
}
