//! Limits on values, which every part of Levada must agree on. `docs/limits.md` lists them.

/// JSON text and bytes up to this size travel inside messages; larger ones in shared memory.
pub const INLINE_BYTES: usize = 64 << 10;

/// The most JSON text in one value. Its bytes do not count.
pub const VALUE_TEXT_BYTES: u64 = 1 << 30;

/// How deep lists and maps may nest.
pub const VALUE_DEPTH: u32 = 100;

/// The most pieces of bytes in one value.
pub const VALUE_PARTS: usize = 1 << 20;

/// The most bytes in a run's input, files included.
pub const INPUT_BYTES: usize = 1 << 30;

/// The most JSON in a run's input. Parsed, it takes many times the memory.
pub const INPUT_JSON_BYTES: usize = 64 << 20;

pub const INPUT_FILES: usize = 100_000;

pub fn input_too_large() -> String {
    let (json, all) = (INPUT_JSON_BYTES >> 20, INPUT_BYTES >> 20);
    format!("an input may hold {json} MiB of JSON, {INPUT_FILES} files and {all} MiB in all")
}

/// Returns the room that a lowered memory limit leaves above a function's peak.
pub fn memory_margin_bytes(peak_bytes: u64) -> u64 {
    (27 << 20) + peak_bytes / 4
}
