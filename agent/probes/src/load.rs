//! Putting the embedded object into the kernel, and attaching its programs.

use aya::maps::{HashMap, Map, MapData, RingBuf};
use aya::programs::RawTracePoint;
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use rustix::thread::{CapabilitySet, capabilities};

use crate::Error;
use crate::btf::Btf;
use crate::layout::Offsets;
use crate::slots::Slots;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../probes.bpf.o");

/// When to read the charge. None of these fires on a small message through a socket.
///
/// - `mm_page_alloc` sees every kind of growth, but comes before the page's own charge.
/// - `mm_lru_insertion` comes after it, which matters when the last page is a huge one.
/// - `mm_page_free` comes after the refund. `rss_stat` comes before, and would make each peak
///   start from the one before it.
const TRIGGERS: [&str; 3] = ["mm_page_alloc", "mm_lru_insertion", "mm_page_free"];
const OPTIONAL_TRIGGER: &str = "mm_lru_insertion";

pub struct Loaded {
    pub programs: Ebpf,
    pub watched: HashMap<MapData, u64, u32>,
    pub slots: Slots,
    pub ring: RingBuf<MapData>,
}

impl Loaded {
    pub fn new() -> Result<Self, Error> {
        if !is_privileged() {
            return Err(Error::NoPrivilege);
        }
        let (offsets, triggers) = survey_kernel()?;
        let mut programs = EbpfLoader::new()
            .btf(None)
            .verifier_log_level(VerifierLogLevel::DISABLE)
            .override_global("OFFSETS", &offsets, true)
            .load(OBJECT)
            .map_err(|error| Error::refused("create the probes' maps", error))?;
        attach(&mut programs, "sample_charge", &triggers)?;
        attach(&mut programs, "note_kill", &["signal_generate"])?;
        attach(&mut programs, "report_oom_kill", &["mark_victim"])?;

        let mut take = |name| programs.take_map(name).expect("the object has this map");
        let unopened = |error| Error::refused("open the probes' maps", error);
        let watched = HashMap::try_from(take("WATCHED")).map_err(unopened)?;
        let ring = RingBuf::try_from(take("EVENTS")).map_err(unopened)?;
        let Map::Array(array) = take("SLOTS") else { unreachable!("SLOTS is an array") };
        let slots = Slots::map(array.fd());
        let slots = slots.map_err(|error| Error::refused("map the probes' slots", error))?;
        Ok(Self { programs, watched, slots, ring })
    }
}

fn is_privileged() -> bool {
    capabilities(None).is_ok_and(|sets| {
        sets.effective.contains(CapabilitySet::SYS_ADMIN)
            || sets.effective.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
    })
}

/// The offsets, and the triggers that this kernel has.
fn survey_kernel() -> Result<(Offsets, Vec<&'static str>), Error> {
    let btf = Btf::of_kernel()?;
    let offsets = Offsets::find(&btf)?;
    let mut triggers = Vec::from(TRIGGERS);
    triggers.retain(|&name| name != OPTIONAL_TRIGGER || btf.has_tracepoint(name));
    if let Some(name) = triggers.iter().chain(&["mark_victim"]).find(|n| !btf.has_tracepoint(n)) {
        return Err(Error::Lacks(format!("the tracepoint {name}")));
    }
    // The only tracepoint whose arguments are read.
    if btf.tracepoint_pointee("signal_generate", 2) != Some(b"task_struct") {
        return Err(Error::Lacks("the usual tracepoint signal_generate".into()));
    }
    Ok((offsets, triggers))
}

fn attach(programs: &mut Ebpf, name: &str, tracepoints: &[&str]) -> Result<(), Error> {
    let program = programs.program_mut(name).and_then(|program| program.try_into().ok());
    let program: &mut RawTracePoint = program.expect("the object has this raw tracepoint");
    program.load().map_err(|error| Error::refused("load a probe", error))?;
    for tracepoint in tracepoints {
        program.attach(tracepoint).map_err(|error| Error::refused("attach a probe", error))?;
    }
    Ok(())
}
