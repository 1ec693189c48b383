//! The functions that Python sees. `levada/_native.pyi` has their types.

use core::ffi::CStr;
use core::ptr::{null, null_mut};
use core::slice;

use crate::decode::decode;
use crate::encode::encode;
use crate::ffi::{self, FastCall, Ptr, PyMethodDef, PyModuleDef, PyObject};
use crate::object::{Done, Kind, Object, Stop};
use crate::ring::Slot;

/// Makes the definition of a function from its name, its parameters and its body.
macro_rules! function {
    ($name:literal, |$($parameter:ident),*| $body:expr) => {{
        unsafe extern "C" fn call(_: Ptr, arguments: *const Ptr, count: isize) -> Ptr {
            // SAFETY: Python passes these.
            let arguments = unsafe { borrow(arguments, count) };
            let body = || -> Done<Object> {
                let [$($parameter),*] = arguments else { return Err(Stop) };
                $body
            };
            finish(body())
        }
        define($name, call)
    }};
}

static mut FUNCTIONS: [PyMethodDef; 7] = [
    function!(c"encode", |value, stand_in, piece_class| encode(value, stand_in, piece_class)),
    function!(c"decode", |text, start, holes| {
        let text = text.memory(0)?;
        // SAFETY: the SDK passes only frames and buffers that nothing writes to any more.
        decode(unsafe { text.as_slice() }.get(start.as_size()?..).ok_or(Stop)?, holes)
    }),
    function!(c"take", |ring, slot, takes_pipelined| {
        Slot::new(ring, slot)?.take(matches!(takes_pipelined.kind(), Kind::Bool(true)))
    }),
    function!(c"answer", |ring, slot, frame, began, output| {
        Slot::new(ring, slot)?.answer(frame, began.as_float()?, output.as_integer()? as i32)
    }),
    function!(c"poll", |ring, slot, until| Slot::new(ring, slot)?.poll(until.as_float()?)),
    function!(c"is_on", |core| Object::bool(core.as_integer()? == i128::from(ffi::sched_getcpu()))),
    PyMethodDef { name: null(), function: None, flags: 0, doc: null() },
];

static mut MODULE: PyModuleDef = PyModuleDef {
    object: PyObject { references: 1, class: null_mut() },
    private: [0; 3],
    name: c"levada._native".as_ptr(),
    doc: null(),
    size: 0,
    methods: (&raw mut FUNCTIONS).cast(),
    hooks: [0; 4],
};

/// Python calls this when it imports the module.
#[unsafe(export_name = "PyInit__native")]
extern "C" fn init() -> Ptr {
    // SAFETY: the definition is static, and only Python changes it.
    unsafe { ffi::PyModule_Create2(&raw mut MODULE, ffi::ABI_VERSION) }
}

const fn define(name: &'static CStr, function: FastCall) -> PyMethodDef {
    PyMethodDef {
        name: name.as_ptr(),
        function: Some(function),
        flags: ffi::METH_FASTCALL,
        doc: null(),
    }
}

/// # Safety
/// These are a fast call's arguments, which its caller keeps alive.
unsafe fn borrow<'a>(arguments: *const Ptr, count: isize) -> &'a [Object] {
    // SAFETY: an `Object` is just such a pointer, and one behind a reference is not dropped.
    if count <= 0 { &[] } else { unsafe { slice::from_raw_parts(arguments.cast(), count as _) } }
}

fn finish(outcome: Done<Object>) -> Ptr {
    outcome.map(Object::into_ptr).unwrap_or_else(|Stop| {
        // SAFETY: the class is alive, and the message ends in a zero byte.
        unsafe {
            if ffi::PyErr_Occurred().is_null() {
                ffi::PyErr_SetString(ffi::PyExc_ValueError, c"not for the native core".as_ptr());
            }
        }
        null_mut()
    })
}
