//! What the instances of one version of a workflow share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use levada_memory::FunctionMemory;
use levada_store::BufferPool;
use levada_workflow::Workflow;
use levada_workflow::pack::PinnedImages;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub struct LoadedVersion {
    pub id: String,
    pub workflow: Arc<Workflow>,
    /// The instances' working directory.
    pub folder: PathBuf,
    /// False if `folder` is the user's own, as under `levada run`.
    pub is_unpacked: bool,
    pub images: PinnedImages,
    pub buffers: BufferPool,
    /// Each function's memory history, by the function's index.
    pub memory: Vec<Arc<FunctionMemory>>,
    /// Takes a function's index, and the percentage of its latest slow calls that it spent waiting.
    pub note_waiting: Box<dyn Fn(usize, i64) + Send + Sync>,
    /// For each image, the folder where the requirements are installed.
    pub packages: Mutex<BTreeMap<Option<String>, Installed>>,
}

/// The folder of installed packages, once that is known. None if there are no requirements.
type Installed = Arc<OnceCell<Option<PathBuf>>>;
