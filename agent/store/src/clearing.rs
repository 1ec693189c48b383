//! Zeroes a buffer that an instance has written, so that no later run sees its bytes.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::SetOnce;

use crate::buffer::Buffer;

/// The most that is zeroed on the caller's thread. It takes about as long as waking another.
const QUICK_BYTES: usize = 256 << 10;

/// Says when a buffer is clear. The default is clear already.
#[derive(Clone, Default)]
pub(crate) struct Clearing(Option<Arc<SetOnce<()>>>);

impl Clearing {
    /// Zeroes the buffer's first bytes, on another thread if they are many.
    pub fn begin(buffer: &Arc<Buffer>, length: usize) -> Self {
        let Some(tokio) = Handle::try_current().ok().filter(|_| length > QUICK_BYTES) else {
            buffer.clear(length);
            return Self::default();
        };
        let (buffer, done) = (buffer.clone(), Arc::new(SetOnce::new()));
        let clearing = Self(Some(done.clone()));
        tokio.spawn_blocking(move || {
            buffer.clear(length);
            _ = done.set(());
        });
        clearing
    }

    pub fn is_done(&self) -> bool {
        self.0.as_ref().is_none_or(|done| done.initialized())
    }

    pub async fn wait(&self) {
        if let Some(done) = &self.0 {
            done.wait().await;
        }
    }
}
