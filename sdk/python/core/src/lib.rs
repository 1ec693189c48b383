//! The native core of the Python SDK: JSON, and the slots of the call ring.
//!
//! It does only the usual cases. For anything else, and for every mistake, it raises `ValueError`,
//! and the SDK's Python does the work again. So the two cannot differ in their errors.
//!
//! It uses no other crate and links to no library, so that `rustc` alone builds it, and any CPython
//! from 3.9 on loads it, whatever the C library.
//!
//! This crate is internal to Levada and promises no stable API.

#![no_std]
#![allow(unsafe_code)]

mod decode;
mod encode;
mod ffi;

mod module;
mod numbers;
mod object;

mod ring;
mod vector;

/// Only a bug leads here.
#[cfg(all(panic = "abort", not(test)))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the message ends in a zero byte.
    unsafe { ffi::Py_FatalError(c"levada: the SDK's native core has panicked".as_ptr()) }
}
