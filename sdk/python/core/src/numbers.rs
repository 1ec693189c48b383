//! Writes numbers as Python does.

use core::ffi::CStr;
use core::fmt::{self, Write};
use core::ptr::null_mut;

use crate::ffi;
use crate::object::{Done, Stop};
use crate::vector::Vector;

/// A float with more bits than this after its point has over 18 digits. So it cannot lie exactly
/// between two of its shortest forms.
const TIE_BITS: i32 = 26;

pub fn write_integer(text: &mut Vector<u8>, number: i128) -> Done<()> {
    let (mut digits, mut first, mut rest) = ([b'-'; 21], 21, number.unsigned_abs() as u64);
    loop {
        first -= 1;
        (digits[first], rest) = (b'0' + (rest % 10) as u8, rest / 10);
        if rest == 0 {
            return text.extend(&digits[first - usize::from(number < 0)..]);
        }
    }
}

pub fn write_float(text: &mut Vector<u8>, number: f64) -> Done<()> {
    let size = number.abs();
    if !number.is_finite() {
        return Err(Stop);
    }
    // In this range Rust and Python both write the shortest digits, with no exponent. They differ
    // only in how they round a tie.
    if (1e-4..1e15).contains(&size) {
        let mut shown = Short { bytes: [0; 32], length: 0 };
        write!(shown, "{number:?}").map_err(|_| Stop)?;
        if shown.length <= 16 || bits_after_point(size) > TIE_BITS {
            return text.extend(&shown.bytes[..shown.length]);
        }
    }
    // SAFETY: it gives null, or text that ends in a zero byte and is ours to free.
    unsafe {
        let shown =
            ffi::PyOS_double_to_string(number, b'r' as _, 0, ffi::DTSF_ADD_DOT_0, null_mut());
        if shown.is_null() {
            return Err(Stop);
        }
        let written = text.extend(CStr::from_ptr(shown).to_bytes());
        ffi::PyMem_Free(shown.cast());
        written
    }
}

fn bits_after_point(size: f64) -> i32 {
    let bits = size.to_bits();
    let exponent = (bits >> 52) as i32 - 1075;
    -exponent - (bits | 1 << 52).trailing_zeros() as i32
}

struct Short {
    bytes: [u8; 32],
    length: usize,
}

impl Write for Short {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.bytes.get_mut(self.length..self.length + text.len()).ok_or(fmt::Error)?;
        room.copy_from_slice(text.as_bytes());
        self.length += text.len();
        Ok(())
    }
}
