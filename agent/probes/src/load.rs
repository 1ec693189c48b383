//! Putting the embedded object into the kernel, and attaching its programs.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use aya_obj::Object;
use rustix::thread::{CapabilitySet, capabilities};

use crate::Error;
use crate::btf::Btf;
use crate::layout::Offsets;
use crate::program::Program;
use crate::slots::Slots;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../probes.bpf.o");

type Maps = BTreeMap<String, MapData>;

/// The attached probes and their maps.
pub struct Loaded {
    pub links: Vec<OwnedFd>,
    pub watched: HashMap<MapData, u64, u32>,
    pub slots: Slots,
    pub ring: RingBuf<MapData>,
}

/// A program, and the tracepoint that runs it.
type Hook = (&'static str, &'static str);

impl Loaded {
    pub fn new() -> Result<Self, Error> {
        if !is_privileged() {
            return Err(Error::NoPrivilege);
        }
        let btf = Btf::of_kernel()?;
        let (offsets, hooks) = (Offsets::find(&btf)?, choose_hooks(&btf)?);
        drop(btf);

        let mut object = Object::parse(OBJECT).expect("the embedded object is valid");
        let unmade = |error: MapError| Error::refused("create the probes' maps", error);
        let mut maps = create_maps(&mut object).map_err(unmade)?;
        let mut take = |name| maps.remove(name).expect("the object has this map");
        // `OFFSETS` is the only global. The map must stay open until the programs hold it.
        let mut globals = Array::try_from(Map::Array(take(".rodata"))).map_err(unmade)?;
        Array::<_, Offsets>::set(&mut globals, 0, offsets, 0).map_err(unmade)?;
        let watched = HashMap::try_from(Map::HashMap(take("WATCHED"))).map_err(unmade)?;
        let ring = RingBuf::try_from(Map::RingBuf(take("EVENTS"))).map_err(unmade)?;
        let array = take("SLOTS");
        let slots = Slots::map(array.fd());
        let slots = slots.map_err(|error| Error::refused("map the probes' slots", error))?;

        let links =
            hooks.into_iter().map(|hook| attach(&object, hook)).collect::<Result<_, _>>()?;
        Ok(Self { links, watched, slots, ring })
    }
}

fn is_privileged() -> bool {
    capabilities(None).is_ok_and(|sets| {
        sets.effective.contains(CapabilitySet::SYS_ADMIN)
            || sets.effective.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
    })
}

/// Chooses the tracepoints to attach to. None of them fires on a small message through a socket.
///
/// - `mm_page_alloc` sees every kind of growth, but comes before the page's own charge.
/// - `mm_lru_insertion` comes after it, which matters only when the last page is a huge one.
/// - `mm_page_free` comes after the refund. `rss_stat` comes before, and would make each peak
///   start from the one before it.
fn choose_hooks(btf: &Btf) -> Result<Vec<Hook>, Error> {
    let mut hooks = Vec::new();
    for name in ["mm_page_alloc", "mm_page_free"] {
        let has_order = btf.tracepoint_integer(name, 1) == Some(b"unsigned int");
        hooks.push((if has_order { "count_pages" } else { "sample_always" }, name));
    }
    if let Some((_, name)) = hooks.iter().find(|(_, name)| !btf.has_tracepoint(name)) {
        return Err(Error::Lacks(format!("the tracepoint {name}")));
    }
    hooks.extend(btf.has_tracepoint("mm_lru_insertion").then_some(("settle", "mm_lru_insertion")));
    Ok(hooks)
}

/// Creates the object's maps, and points its instructions at them.
fn create_maps(object: &mut Object) -> Result<Maps, MapError> {
    let definitions: Vec<_> = object.maps.drain().collect();
    let mut maps = Maps::new();
    for (name, definition) in &definitions {
        maps.insert(name.clone(), MapData::create(definition.clone(), name, None)?);
    }
    let created = definitions
        .iter()
        .map(|(name, definition)| (name.as_str(), maps[name].fd().as_fd().as_raw_fd(), definition));
    let code = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(created, &code).expect("the object names only its own maps");
    object.relocate_calls(&code).expect("the object calls only its own functions");
    Ok(maps)
}

fn attach(object: &Object, (name, tracepoint): Hook) -> Result<OwnedFd, Error> {
    let function = &object.functions[&object.programs[name].function_key()];
    let program = Program::load(name, &function.instructions, &object.license);
    let program = program.map_err(|error| Error::refused("load a probe", error))?;
    program.attach(tracepoint).map_err(|error| Error::refused("attach a probe", error))
}
