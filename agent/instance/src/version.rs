//! What the instances of one version of a workflow share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use levada_memory::FunctionMemory;
use levada_store::BufferPool;
use levada_workflow::Workflow;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub struct LoadedVersion {
    pub id: String,
    pub workflow: Arc<Workflow>,
    /// The instances' working directory.
    pub folder: PathBuf,
    pub buffers: BufferPool,
    /// By function.
    pub memory: Vec<Arc<FunctionMemory>>,
    /// By image, where its requirements are installed.
    pub packages: Mutex<BTreeMap<Option<String>, Arc<OnceCell<PathBuf>>>>,
}
