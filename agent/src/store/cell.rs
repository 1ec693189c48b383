//! One stored value, which may move from memory to a slower tier while it waits for its readers.

use std::sync::Arc;

use bytes::Bytes;
use levada_proto::Blob;
use levada_proto::value::Stored;
use parking_lot::Mutex;

use super::remote::Object;
use super::{Lease, Loan, Store, Tier};
use crate::disk::read_blocking;

#[derive(Clone)]
pub(super) enum Place {
    Here(Arc<Lease>),
    Remote(Arc<Object>),
}

impl Place {
    fn tier(&self) -> Tier {
        match self {
            Self::Here(lease) => lease.tier(),
            Self::Remote(_) => Tier::Remote,
        }
    }
}

pub(crate) struct Cell {
    store: Arc<Store>,
    pub(super) pool: u64,
    serial: u64,
    length: usize,
    state: Mutex<State>,
}

struct State {
    place: Place,
    /// Where its latest reader found it.
    read_from: Tier,
    on_release: Vec<Box<dyn FnOnce(Tier) + Send>>,
}

impl Cell {
    pub(super) fn blob(store: &Arc<Store>, pool: u64, length: usize, place: Place) -> Blob {
        let state = Mutex::new(State { read_from: place.tier(), place, on_release: Vec::new() });
        Blob::Stored(Arc::new_cyclic(|cell| {
            let serial = store.remember(length, cell.clone());
            Self { store: store.clone(), pool, serial, length, state }
        }))
    }

    /// Tells, once nobody will read it again, the tier from which it was last read.
    pub fn on_release(&self, tell: impl FnOnce(Tier) + Send + 'static) {
        self.state.lock().on_release.push(Box::new(tell));
    }

    pub(super) fn place_to_read(&self) -> Place {
        let mut state = self.state.lock();
        state.read_from = state.place.tier();
        state.place.clone()
    }

    /// Its buffer, if spilling it now would free memory.
    pub(super) fn spillable(&self) -> Option<Arc<Lease>> {
        match &self.state.lock().place {
            Place::Here(lease) if lease.buffer.is_in_memory() && !lease.is_lent() => {
                Some(lease.clone())
            }
            _ => None,
        }
    }

    pub(super) async fn spill(&self) -> Result<(), String> {
        if let Some(Ok(bytes)) =
            self.spillable().map(|lease| Loan::new(lease).into_bytes(self.length))
        {
            let place = self.store.put_beyond_memory(bytes).await?;
            self.state.lock().place = place;
        }
        Ok(())
    }
}

impl Stored for Cell {
    fn length(&self) -> usize {
        self.length
    }

    fn read(&self) -> Result<Bytes, String> {
        match self.place_to_read() {
            Place::Remote(object) => object.get_blocking(),
            Place::Here(lease) => Loan::new(lease).into_bytes(self.length).or_else(|on_disk| {
                let read = read_blocking(&on_disk.buffer().file, self.length, 0);
                read.map(Bytes::from).map_err(|error| format!("cannot read the disk: {error}"))
            }),
        }
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.store.forget(self.length, self.serial);
        let State { read_from, on_release, .. } = self.state.get_mut();
        on_release.drain(..).for_each(|tell| tell(*read_from));
    }
}
