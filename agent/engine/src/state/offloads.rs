//! The state of calls that run on a node other than their op's.

use std::sync::Arc;

use levada_proto::NodeId;
use levada_proto::offload::OffloadId;

use crate::actions::Call;

/// A call that this node has offloaded.
pub(crate) struct Offload {
    pub id: OffloadId,
    pub helper: NodeId,
    /// The call, in case the helper gives it back.
    pub call: Arc<Call>,
    pub is_stranded: bool,
    /// False until the home has enlisted the helper.
    pub is_sent: bool,
    /// The number of the helper's latest report, or 0 until the call has reached it.
    pub heard: u32,
}

/// A call that this node runs for its owner.
pub(crate) struct Guest {
    pub owner: NodeId,
    pub id: OffloadId,
    /// The number of reports sent to the owner.
    pub reports: u32,
    pub function: usize,
    pub is_in_try: bool,
}
