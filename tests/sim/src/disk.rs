//! A simulated folder, which is sure to keep only what was synced.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use levada_journal::{Files, Name};
use levada_proto::Blob;
use parking_lot::Mutex;

/// The size of a sector. It is far smaller than a real one, so that even headers tear.
const SECTOR_BYTES: usize = 16;

#[derive(Clone)]
pub struct Disk(Arc<Mutex<State>>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Sound,
    /// No file can grow.
    Full,
    /// Some writes and syncs give an error, whether or not they took effect.
    Failing,
}

struct State {
    rng: fastrand::Rng,
    health: Health,
    has_been_full: bool,
    names: BTreeMap<Name, usize>,
    synced_names: BTreeMap<Name, usize>,
    files: Vec<File>,
}

#[derive(Default)]
struct File {
    cached: Vec<u8>,
    synced: Vec<u8>,
}

impl Disk {
    pub fn new(seed: u64) -> Self {
        let (rng, names) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
        let state = State {
            rng,
            health: Health::Sound,
            has_been_full: false,
            synced_names: names.clone(),
            names,
            files: Vec::new(),
        };
        Self(Arc::new(state.into()))
    }

    pub fn holding(contents: BTreeMap<Name, Vec<u8>>) -> Self {
        let disk = Self::new(0);
        let mut state = disk.0.lock();
        state.names = contents.keys().copied().zip(0..).collect();
        state.synced_names = state.names.clone();
        state.files = contents
            .into_values()
            .map(|bytes| File { cached: bytes.clone(), synced: bytes })
            .collect();
        drop(state);
        disk
    }

    pub fn contents(&self) -> BTreeMap<Name, Vec<u8>> {
        let state = self.0.lock();
        state.names.iter().map(|(name, file)| (*name, state.files[*file].cached.clone())).collect()
    }

    pub fn set_health(&self, health: Health) {
        let mut state = self.0.lock();
        state.health = health;
        state.has_been_full |= health == Health::Full;
    }

    pub fn has_been_full(&self) -> bool {
        self.0.lock().has_been_full
    }

    /// Simulates the loss of the disk, and a new one in its place.
    pub fn replace(&self) {
        let mut state = self.0.lock();
        (state.names, state.synced_names) = Default::default();
    }

    /// Simulates a power cut: each name and sector that was not synced is kept or lost by chance.
    pub fn lose_power(&self) {
        let State { rng, names, synced_names, files, .. } = &mut *self.0.lock();
        let mut all: Vec<Name> = names.keys().chain(synced_names.keys()).copied().collect();
        all.sort();
        all.dedup();
        let kept =
            |name| Some((name, *if rng.bool() { &*names } else { &*synced_names }.get(&name)?));
        *names = all.into_iter().filter_map(kept).collect();
        *synced_names = names.clone();
        for file in names.values() {
            let File { cached, synced } = &mut files[*file];
            synced.resize(if rng.bool() { cached.len() } else { synced.len() }, 0);
            let share = rng.u32(..=4);
            for (old, new) in synced.chunks_mut(SECTOR_BYTES).zip(cached.chunks(SECTOR_BYTES)) {
                if old != new && rng.u32(..4) < share {
                    old.iter_mut().zip(new).for_each(|(old, new)| *old = *new);
                }
            }
            cached.clone_from(synced);
        }
    }

    async fn take_time(&self) {
        let pause = self.0.lock().rng.choice([0, 0, 0, 0, 1, 1, 5, 80]).expect("there are some");
        tokio::time::sleep(Duration::from_millis(pause)).await;
    }

    async fn unreliably(
        &self,
        change: impl FnOnce(&mut State) -> io::Result<()>,
    ) -> io::Result<()> {
        self.take_time().await;
        let state = &mut *self.0.lock();
        let fails = state.health == Health::Failing && state.rng.u32(..4) == 0;
        if !fails || state.rng.bool() {
            change(state)?;
        }
        if fails { Err(io::Error::other("the disk failed")) } else { Ok(()) }
    }
}

impl State {
    fn named(&mut self, name: Name) -> io::Result<&mut File> {
        Ok(&mut self.files[*self.names.get(&name).ok_or(io::ErrorKind::NotFound)?])
    }
}

impl Files for Disk {
    type File = usize;

    async fn list(&self) -> io::Result<Vec<Name>> {
        Ok(self.0.lock().names.keys().copied().collect())
    }

    async fn create(&self, name: Name) -> io::Result<usize> {
        let state = &mut *self.0.lock();
        state.names.insert(name, state.files.len());
        state.files.push(File::default());
        Ok(state.files.len() - 1)
    }

    async fn write(&self, file: &usize, offset: u64, bytes: Bytes) -> io::Result<()> {
        let write = |state: &mut State| {
            let (cached, range) =
                (&mut state.files[*file].cached, offset as usize..offset as usize + bytes.len());
            if range.end > cached.len() && state.health == Health::Full {
                return Err(io::ErrorKind::StorageFull.into());
            }
            cached.resize(cached.len().max(range.end), 0);
            cached[range].copy_from_slice(&bytes);
            Ok(())
        };
        self.unreliably(write).await
    }

    async fn sync(&self, file: &usize) -> io::Result<()> {
        let sync = |state: &mut State| {
            let File { cached, synced } = &mut state.files[*file];
            synced.clone_from(cached);
            Ok(())
        };
        self.unreliably(sync).await
    }

    async fn sync_names(&self) -> io::Result<()> {
        let sync = |state: &mut State| {
            state.synced_names = state.names.clone();
            Ok(())
        };
        self.unreliably(sync).await
    }

    async fn read(&self, name: Name, offset: u64, length: u64) -> io::Result<Bytes> {
        self.take_time().await;
        let mut state = self.0.lock();
        let rest = state.named(name)?.cached.get(offset as usize..).unwrap_or_default();
        Ok(rest[..rest.len().min(length as usize)].to_vec().into())
    }

    async fn seal(&self, name: Name, length: u64) -> io::Result<()> {
        let seal = |state: &mut State| {
            let File { cached, synced } = state.named(name)?;
            cached.truncate(length as usize);
            synced.clone_from(cached);
            Ok(())
        };
        self.unreliably(seal).await
    }

    async fn remove(&self, name: Name) -> io::Result<()> {
        self.take_time().await;
        self.0.lock().names.remove(&name);
        Ok(())
    }

    async fn contents(&self, piece: Blob) -> io::Result<Bytes> {
        piece.contents().map_err(io::Error::other)
    }
}
