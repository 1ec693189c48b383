//! The probes that follow the memory of watched cgroups. `levada-probes` loads and attaches them.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod kernel;
mod layout;
mod word;

use core::sync::atomic::AtomicU64;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};
use aya_ebpf::programs::RawTracePointContext;

use crate::kernel::MemoryCgroup;
use crate::layout::{MAX_WATCHES, Record, Slot};
use crate::word::Word;

/// How often raising the peak is tried, as the verifier needs a bound. A try fails only if another
/// CPU has just moved the peak.
const PEAK_TRIES: usize = 4;
/// The kernel charges 32 or 64 pages at a time, so a sample for every page would show no more.
const PAGES_PER_SAMPLE: u64 = 8;

/// Maps a cgroup's id to its index in `SLOTS`.
#[map]
static WATCHED: HashMap<u64, u32> = HashMap::with_max_entries(MAX_WATCHES, 0);
#[map]
static SLOTS: Array<Slot> = Array::with_max_entries(MAX_WATCHES, BPF_F_MMAPABLE);
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(128 << 10, 0);
#[map]
static UNSAMPLED_PAGES: PerCpuArray<AtomicU64> = PerCpuArray::with_max_entries(1, 0);

/// Runs on `mm_page_alloc` and `mm_page_free`, whose second argument is the block's order.
#[raw_tracepoint]
fn count_pages(context: RawTracePointContext) -> i32 {
    sample_if_due(1 << (context.arg::<u32>(1) & 31));
    0
}

/// Runs on `mm_lru_insertion`, which follows the charge for a block.
#[raw_tracepoint]
fn settle(_: RawTracePointContext) -> i32 {
    sample_if_due(0);
    0
}

/// Reads no argument, so it can stand in for `count_pages` where their arguments differ.
#[raw_tracepoint]
fn sample_always(_: RawTracePointContext) -> i32 {
    sample();
    0
}

#[inline(always)]
fn sample_if_due(pages: u64) {
    let Some(unsampled) = UNSAMPLED_PAGES.get(0) else { return };
    let total = unsampled.read() + pages;
    if total < PAGES_PER_SAMPLE {
        unsampled.write(total);
    } else {
        // A large block has yet to be charged, so the next trigger is due as well.
        unsampled.write(if pages >= PAGES_PER_SAMPLE { PAGES_PER_SAMPLE } else { 0 });
        sample();
    }
}

#[inline(always)]
fn sample() -> Option<()> {
    let cgroup = MemoryCgroup::of_task(current_task())?;
    let cgroup_id = cgroup.id()?;
    let slot = slot_of(cgroup_id)?;
    let pages = cgroup.charge_pages()?;

    // Most samples find no change, and need not dirty the cache line.
    if slot.latest_pages.read() != pages {
        slot.latest_pages.write(pages);
    }
    for _ in 0..PEAK_TRIES {
        let peak = slot.peak_pages.read();
        if pages <= peak || slot.peak_pages.replace(peak, pages) {
            break;
        }
    }
    let mark = slot.warn_pages.read();
    let is_due = mark != 0 && pages >= mark && slot.warn_pages.replace(mark, 0);
    if is_due && EVENTS.output::<Record>(cgroup_id, 0).is_err() {
        // The ring is full: leave the warning to a later sample.
        slot.warn_pages.replace(0, mark);
    }
    Some(())
}

#[inline(always)]
fn slot_of(cgroup_id: u64) -> Option<&'static Slot> {
    // SAFETY: the map is preallocated, so the entry stays readable even if it is removed now.
    SLOTS.get(*unsafe { WATCHED.get(cgroup_id) }?)
}

#[inline(always)]
fn current_task() -> u64 {
    // SAFETY: the helper takes nothing, and may be called from any tracepoint.
    unsafe { bpf_get_current_task() }
}

/// The kernel lets only programs under a GPL-compatible licence read its memory.
#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 4] = *b"GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
