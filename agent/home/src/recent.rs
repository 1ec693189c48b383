//! A short-lived cache of large results.

use std::collections::VecDeque;
use std::sync::Arc;

use levada_proto::RunId;

use crate::end::End;
use crate::record::Micros;

const RECENT_LIFETIME: Micros = 5_000_000;

/// Large ends that were read lately, since a client asks for their blobs one by one.
#[derive(Default)]
pub(crate) struct Recent(pub VecDeque<((RunId, u32), Arc<End>, Micros)>);

impl Recent {
    pub fn expire(&mut self, now: Micros) {
        self.0.retain(|(_, _, used_at)| now.abs_diff(*used_at) < RECENT_LIFETIME);
    }
}
