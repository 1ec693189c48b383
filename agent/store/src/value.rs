//! A stored value, which may move from memory to a slower tier while it waits for its readers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use levada_proto::Blob;
use levada_proto::value::Stored;
use parking_lot::Mutex;

use crate::allocation::Loan;
use crate::allocator::Tier;
use crate::copies;
use crate::small::SmallValues;
use crate::tiers::{Location, Tiers};

/// All the values in a store.
pub(crate) struct Values {
    pub tiers: Tiers,
    pub small: SmallValues,
    /// The live values, by their length and serial.
    by_size: Mutex<BTreeMap<(usize, u64), Weak<StoredValue>>>,
    last_serial: AtomicU64,
}

impl Values {
    pub fn new(tiers: Tiers) -> Arc<Self> {
        let (small, by_size, last_serial) = Default::default();
        Arc::new(Self { tiers, small, by_size, last_serial })
    }

    pub fn next_serial(&self) -> u64 {
        self.last_serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn add(self: &Arc<Self>, pool: u64, length: usize, location: Location) -> Blob {
        let (serial, read_from) = (self.next_serial(), location.tier());
        let state = Mutex::new(State { location, read_from, on_release: Vec::new() });
        let value = Arc::new(StoredValue { values: self.clone(), pool, serial, length, state });
        self.by_size.lock().insert((length, serial), Arc::downgrade(&value));
        Blob::Stored(value)
    }

    pub fn largest_first(&self) -> Vec<Weak<StoredValue>> {
        self.by_size.lock().values().rev().cloned().collect()
    }
}

pub struct StoredValue {
    values: Arc<Values>,
    pub(crate) pool: u64,
    serial: u64,
    length: usize,
    state: Mutex<State>,
}

struct State {
    location: Location,
    /// The tier in which its latest reader found the value.
    read_from: Tier,
    on_release: Vec<Box<dyn FnOnce(Tier) + Send>>,
}

impl StoredValue {
    /// Calls `tell` when the value is dropped, with the tier from which it was last read.
    pub fn on_release(&self, tell: impl FnOnce(Tier) + Send + 'static) {
        self.state.lock().on_release.push(Box::new(tell));
    }

    pub(crate) fn location_to_read(&self) -> Location {
        let mut state = self.state.lock();
        state.read_from = state.location.tier();
        state.location.clone()
    }

    /// Moves the value out of memory. A value on loan stays, since moving it would free nothing.
    pub(crate) async fn spill(&self) -> Result<(), String> {
        let location = self.state.lock().location.clone();
        if let Location::Local(allocation) = location
            && allocation.buffer.is_in_memory()
            && !allocation.is_lent()
        {
            let location = self.values.tiers.spill(Loan::new(allocation), self.length).await?;
            self.state.lock().location = location;
        }
        Ok(())
    }
}

impl Stored for StoredValue {
    fn length(&self) -> usize {
        self.length
    }

    fn read(&self) -> Result<Bytes, String> {
        let borrowed = match self.location_to_read() {
            Location::Local(allocation) => Loan::new(allocation).borrow(self.length),
            Location::Remote(_) => None,
        };
        borrowed.map_or_else(|| self.copy(), Ok)
    }

    fn copy(&self) -> Result<Bytes, String> {
        match self.location_to_read() {
            Location::Remote(object) => object.get_blocking(),
            Location::Local(allocation) => {
                copies::copy(&self.values.tiers.allocator, &Loan::new(allocation), self.length)
                    .map_err(|error| format!("cannot read the disk: {error}"))
            }
        }
    }
}

impl Drop for StoredValue {
    fn drop(&mut self) {
        self.values.by_size.lock().remove(&(self.length, self.serial));
        let State { read_from, on_release, .. } = self.state.get_mut();
        on_release.drain(..).for_each(|tell| tell(*read_from));
    }
}
