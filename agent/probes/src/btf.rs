//! Just enough of BTF, the kernel's description of its own types. aya keeps members private.

use std::fs::File;
use std::io::{self, Read};

use memmap2::{Mmap, MmapMut};

use crate::Error;

const MAGIC: u16 = 0xeb9f;
/// Every type starts with three words: name, kind and count, and a size or another type.
const HEAD_BYTES: usize = 12;

const INTEGER: u32 = 1;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const PROTOTYPE: u32 = 13;

/// The kernel's BTF. It is mapped outside the allocator, so that its megabytes go back to the
/// system as soon as it is dropped.
pub struct Btf {
    bytes: Mmap,
    names_at: usize,
    /// Where each type starts, a word for each, in the order of their ids.
    starts: MmapMut,
    count: usize,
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

    /// Returns the size of what follows the type's head, or None for an unknown kind. The bare
    /// numbers are the kinds of `linux/btf.h` that are only skipped.
    fn body_bytes(self) -> Option<usize> {
        Some(match self.kind() {
            2 | 7..=12 | 16 | 18 => 0,
            INTEGER | 14 | 17 => 4,
            3 => 12,
            ENUM | PROTOTYPE => 8 * self.count(),
            STRUCT | UNION | 15 | 19 => 12 * self.count(),
            _ => return None,
        })
    }

    /// Returns where each of its members, values or parameters starts.
    fn entries(self, entry_bytes: usize) -> impl Iterator<Item = usize> {
        (0..self.count()).map(move |index| self.at as usize + HEAD_BYTES + index * entry_bytes)
    }
}

impl Btf {
    pub fn of_kernel() -> Result<Self, Error> {
        let read = || -> io::Result<Self> {
            let mut file = File::open("/sys/kernel/btf/vmlinux")?;
            let mut bytes = MmapMut::map_anon(file.metadata()?.len() as usize)?;
            file.read_exact(&mut bytes)?;
            let starts = MmapMut::map_anon(bytes.len() / HEAD_BYTES * 4)?;
            Ok(Self { bytes: bytes.make_read_only()?, names_at: 0, starts, count: 0 })
        };
        read().map_err(Error::NoBtf)?.indexed().ok_or(Error::BadBtf)
    }

    fn indexed(mut self) -> Option<Self> {
        self.bytes.starts_with(&MAGIC.to_ne_bytes()).then_some(())?;
        let header = self.word(4)?;
        self.names_at = header as usize + self.word(16)? as usize;
        let mut at = header.checked_add(self.word(8)?)?;
        let end = at.checked_add(self.word(12)?)?;
        while at < end {
            // A newer kind has an unknown size. The types before it may well be enough.
            let Some(body_bytes) = self.starting_at(at)?.body_bytes() else { break };
            *self.starts.as_chunks_mut().0.get_mut(self.count)? = at.to_ne_bytes();
            self.count += 1;
            at = at.checked_add((HEAD_BYTES + body_bytes) as u32)?;
        }
        Some(self)
    }

    /// Returns the offset of a struct's field, in bytes.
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

    /// Returns the name of the type of a tracepoint's argument, if that is an integer.
    pub fn tracepoint_integer(&self, name: &str, argument: usize) -> Option<&[u8]> {
        self.name(self.argument(name, argument).filter(|found| found.kind() == INTEGER)?)
    }

    fn argument(&self, tracepoint: &str, index: usize) -> Option<Type> {
        // The first parameter is the tracer's own.
        self.type_at(self.tracepoint(tracepoint)?.entries(8).nth(index + 1)? + 4)
    }

    fn name(&self, of: Type) -> Option<&[u8]> {
        self.name_onwards(of.at as usize)?.split(|&byte| byte == 0).next()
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
        let types = self.starts().iter().filter_map(|&at| self.starting_at(u32::from_ne_bytes(at)));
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

    /// Returns the type whose id is stored at `at`.
    fn type_at(&self, at: usize) -> Option<Type> {
        let start = self.starts().get(self.word(at)?.checked_sub(1)? as usize)?;
        self.starting_at(u32::from_ne_bytes(*start))
    }

    fn starts(&self) -> &[[u8; 4]] {
        &self.starts.as_chunks().0[..self.count]
    }

    fn starting_at(&self, at: u32) -> Option<Type> {
        Some(Type { at, info: self.word(at as usize + 4)? })
    }

    fn word(&self, at: usize) -> Option<u32> {
        self.bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
    }
}
