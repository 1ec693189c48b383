//! Just enough of BTF, the kernel's description of its own types. aya keeps members private.

use std::fs::File;
use std::io::{self, Read};

use memmap2::{Mmap, MmapMut};

use crate::Error;

const MAGIC: u16 = 0xeb9f;
/// Every type starts with three words: name, kind and count, and a size or another type.
const HEAD_BYTES: usize = 12;

const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const PROTOTYPE: u32 = 13;

pub struct Btf {
    /// Megabytes, kept out of the allocator so that they go back to the system at once.
    bytes: Mmap,
    names_at: usize,
    /// In the order of their ids, which start at 1.
    types: Vec<Type>,
}

#[derive(Clone, Copy)]
struct Type {
    at: u32,
    info: u32,
}

impl Type {
    fn kind(self) -> u32 {
        (self.info >> 24) & 0x7f
    }

    fn count(self) -> usize {
        (self.info & 0xff_ffff) as usize
    }

    fn body_bytes(self) -> Option<usize> {
        Some(match self.kind() {
            POINTER | 7..=12 | 16 | 18 => 0,
            1 | 14 | 17 => 4,
            3 => 12,
            ENUM | PROTOTYPE => 8 * self.count(),
            STRUCT | UNION | 15 | 19 => 12 * self.count(),
            _ => return None,
        })
    }

    /// Where each of its members, values or parameters starts.
    fn entries(self, entry_bytes: usize) -> impl Iterator<Item = usize> {
        (0..self.count()).map(move |index| self.at as usize + HEAD_BYTES + index * entry_bytes)
    }
}

impl Btf {
    pub fn of_kernel() -> Result<Self, Error> {
        let read = || -> io::Result<Mmap> {
            let mut file = File::open("/sys/kernel/btf/vmlinux")?;
            let mut bytes = MmapMut::map_anon(file.metadata()?.len() as usize)?;
            file.read_exact(&mut bytes)?;
            bytes.make_read_only()
        };
        Self::index(read().map_err(Error::NoBtf)?).ok_or(Error::BadBtf)
    }

    fn index(bytes: Mmap) -> Option<Self> {
        bytes.starts_with(&MAGIC.to_ne_bytes()).then_some(())?;
        let mut btf = Self { bytes, names_at: 0, types: Vec::new() };
        let [header, types_at, types_bytes, names_at] =
            [4, 8, 12, 16].map(|at| btf.word(at).map(|word| word as usize));
        btf.names_at = header? + names_at?;
        let mut at = header? + types_at?;
        let end = at + types_bytes?;
        while at < end {
            let found = Type { at: at.try_into().ok()?, info: btf.word(at + 4)? };
            // A newer kind has an unknown size. The types before it may well be enough.
            let Some(body_bytes) = found.body_bytes() else { break };
            btf.types.push(found);
            at += HEAD_BYTES + body_bytes;
        }
        Some(btf)
    }

    /// In bytes.
    pub fn field_offset(&self, parent: &str, field: &str) -> Option<u64> {
        let bits = self.named(STRUCT, parent).find_map(|parent| self.offset_bits(parent, field))?;
        Some(u64::from(bits / 8))
    }

    pub fn enum_value(&self, parent: &str, name: &str) -> Option<u32> {
        let mut values = self.named(ENUM, parent).flat_map(|parent| parent.entries(8));
        self.word(values.find(|&at| self.is_named(at, name))? + 4)
    }

    pub fn has_tracepoint(&self, name: &str) -> bool {
        self.tracepoint(name).is_some()
    }

    /// The name of the type that one of a tracepoint's arguments points to.
    pub fn tracepoint_pointee(&self, name: &str, argument: usize) -> Option<&[u8]> {
        // The first parameter is the tracer's own.
        let parameter = self.tracepoint(name)?.entries(8).nth(argument + 1)?;
        let pointer = self.type_at(parameter + 4).filter(|found| found.kind() == POINTER)?;
        let mut pointee = self.target(pointer)?;
        // Past `volatile`, `const` and `restrict`.
        while matches!(pointee.kind(), 9..=11) {
            pointee = self.target(pointee)?;
        }
        self.name_onwards(pointee.at as usize)?.split(|&byte| byte == 0).next()
    }

    fn tracepoint(&self, name: &str) -> Option<Type> {
        let alias = self.named(TYPEDEF, &format!("btf_trace_{name}")).next()?;
        self.target(self.target(alias)?).filter(|found| found.kind() == PROTOTYPE)
    }

    fn offset_bits(&self, parent: Type, field: &str) -> Option<u32> {
        // With this flag, an offset's top byte is the width of a bit field.
        let mask = if parent.info >> 31 == 1 { 0xff_ffff } else { u32::MAX };
        parent.entries(12).find_map(|at| {
            let bits = self.word(at + 8)? & mask;
            if self.is_named(at, field) {
                return Some(bits);
            }
            let inner = self.type_at(at + 4)?;
            let is_inline = self.is_named(at, "") && matches!(inner.kind(), STRUCT | UNION);
            Some(bits + is_inline.then(|| self.offset_bits(inner, field))??)
        })
    }

    fn named(&self, kind: u32, name: &str) -> impl Iterator<Item = Type> {
        let types = self.types.iter().copied();
        types.filter(move |found| found.kind() == kind && self.is_named(found.at as usize, name))
    }

    fn is_named(&self, at: usize, name: &str) -> bool {
        let rest = self.name_onwards(at).and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.and_then(|rest| rest.first()) == Some(&0)
    }

    fn name_onwards(&self, at: usize) -> Option<&[u8]> {
        self.bytes.get(self.names_at + self.word(at)? as usize..)
    }

    fn target(&self, of: Type) -> Option<Type> {
        self.type_at(of.at as usize + 8)
    }

    /// The type whose id is stored at `at`.
    fn type_at(&self, at: usize) -> Option<Type> {
        self.types.get(self.word(at)?.checked_sub(1)? as usize).copied()
    }

    fn word(&self, at: usize) -> Option<u32> {
        self.bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
    }
}
