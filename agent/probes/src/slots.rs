//! The probes' array of slots, mapped so that using one takes no system call.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use memmap2::{MmapOptions, MmapRaw};

use crate::layout::{MAX_WATCHES, Slot};

pub struct Slots(MmapRaw);

impl Slots {
    pub fn map(array: impl AsFd) -> io::Result<Self> {
        let bytes = size_of::<[Slot; MAX_WATCHES as usize]>();
        MmapOptions::new().len(bytes).map_raw(array.as_fd().as_raw_fd()).map(Self)
    }

    #[expect(unsafe_code)]
    pub fn get(&self, index: u32) -> &Slot {
        // SAFETY: the mapping is page-aligned, has this size and lives as long as `self`. A slot
        // holds only atomics, so any bytes are valid, and the kernel may write them meanwhile.
        let slots = unsafe { &*self.0.as_ptr().cast::<[Slot; MAX_WATCHES as usize]>() };
        &slots[index as usize]
    }
}
