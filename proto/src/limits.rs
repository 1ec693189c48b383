//! Limits on values, which every part of Levada must agree on. `docs/limits.md` lists them.

/// JSON text and bytes up to this size travel inside messages; larger ones in shared memory.
pub const INLINE_BYTES: usize = 64 << 10;

/// The most JSON text in one value. Its bytes do not count.
pub const VALUE_TEXT_BYTES: u64 = 1 << 30;

/// How deep lists and maps may nest.
pub const VALUE_DEPTH: u32 = 100;

/// The most pieces of bytes in one value.
pub const VALUE_PARTS: usize = 1 << 20;
