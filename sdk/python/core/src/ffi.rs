//! The parts of Python's stable ABI, and of the C library, that the core uses.

use core::ffi::{c_char, c_int, c_ulong, c_void};

/// The start of every object.
#[repr(C)]
pub struct PyObject {
    pub references: isize,
    pub class: *mut PyObject,
}

pub type Ptr = *mut PyObject;
pub type FastCall = unsafe extern "C" fn(Ptr, *const Ptr, isize) -> Ptr;

pub const METH_FASTCALL: c_int = 0x80;
pub const ABI_VERSION: c_int = 3;
pub const BUFFER_WRITABLE: c_int = 1;
pub const DTSF_ADD_DOT_0: c_int = 2;

#[repr(C)]
pub struct PyMethodDef {
    pub name: *const c_char,
    pub function: Option<FastCall>,
    pub flags: c_int,
    pub doc: *const c_char,
}

#[repr(C)]
pub struct PyModuleDef {
    pub object: PyObject,
    pub private: [usize; 3],
    pub name: *const c_char,
    pub doc: *const c_char,
    pub size: isize,
    pub methods: *mut PyMethodDef,
    pub hooks: [usize; 4],
}

#[repr(C)]
pub struct PyBuffer {
    pub start: *mut u8,
    pub owner: Ptr,
    pub length: isize,
    pub item_size: isize,
    pub is_read_only: c_int,
    pub dimensions: c_int,
    pub layout: [usize; 5],
}

#[repr(C)]
pub struct Timespec {
    pub seconds: i64,
    pub nanoseconds: i64,
}

pub const CLOCK_MONOTONIC: c_int = 1;
pub const FIONREAD: c_ulong = 0x541B;

unsafe extern "C" {
    pub static mut _Py_NoneStruct: PyObject;
    pub static mut _Py_TrueStruct: PyObject;
    pub static mut _Py_FalseStruct: PyObject;
    pub static mut PyUnicode_Type: PyObject;
    pub static mut PyLong_Type: PyObject;
    pub static mut PyFloat_Type: PyObject;
    pub static mut PyList_Type: PyObject;
    pub static mut PyTuple_Type: PyObject;
    pub static mut PyDict_Type: PyObject;
    pub static PyExc_ValueError: Ptr;

    pub fn Py_IncRef(object: Ptr);
    pub fn Py_DecRef(object: Ptr);
    #[cfg(all(panic = "abort", not(test)))]
    pub fn Py_FatalError(message: *const c_char) -> !;
    pub fn PyModule_Create2(definition: *mut PyModuleDef, version: c_int) -> Ptr;
    pub fn PyErr_Occurred() -> Ptr;
    pub fn PyErr_Clear();
    pub fn PyErr_NoMemory() -> Ptr;
    pub fn PyErr_SetString(class: Ptr, message: *const c_char);
    pub fn PyEval_SaveThread() -> *mut c_void;
    pub fn PyEval_RestoreThread(state: *mut c_void);
    pub fn PyMem_Realloc(memory: *mut u8, length: usize) -> *mut u8;
    pub fn PyMem_Free(memory: *mut u8);
    pub fn PyObject_CallFunctionObjArgs(function: Ptr, ...) -> Ptr;
    pub fn PyObject_GetBuffer(object: Ptr, buffer: *mut PyBuffer, flags: c_int) -> c_int;
    pub fn PyBuffer_Release(buffer: *mut PyBuffer);
    pub fn PyBytes_FromStringAndSize(start: *const u8, length: isize) -> Ptr;
    pub fn PyUnicode_AsUTF8AndSize(text: Ptr, length: *mut isize) -> *const u8;
    pub fn PyUnicode_FromStringAndSize(start: *const u8, length: isize) -> Ptr;
    pub fn PyLong_AsLongLongAndOverflow(number: Ptr, overflow: *mut c_int) -> i64;
    pub fn PyLong_AsUnsignedLongLong(number: Ptr) -> u64;
    pub fn PyLong_FromLongLong(number: i64) -> Ptr;
    pub fn PyLong_FromUnsignedLongLong(number: u64) -> Ptr;
    pub fn PyFloat_AsDouble(number: Ptr) -> f64;
    pub fn PyFloat_FromDouble(number: f64) -> Ptr;
    pub fn PyOS_double_to_string(
        number: f64,
        format: c_char,
        precision: c_int,
        flags: c_int,
        kind: *mut c_int,
    ) -> *mut c_char;
    pub fn PyList_New(length: isize) -> Ptr;
    pub fn PyList_Size(list: Ptr) -> isize;
    pub fn PyList_GetItem(list: Ptr, index: isize) -> Ptr;
    pub fn PyList_SetItem(list: Ptr, index: isize, item: Ptr) -> c_int;
    pub fn PyList_Append(list: Ptr, item: Ptr) -> c_int;
    pub fn PyTuple_Size(tuple: Ptr) -> isize;
    pub fn PyTuple_GetItem(tuple: Ptr, index: isize) -> Ptr;
    pub fn PyTuple_Pack(length: isize, ...) -> Ptr;
    pub fn PyDict_New() -> Ptr;
    pub fn PyDict_Next(dict: Ptr, position: *mut isize, key: *mut Ptr, value: *mut Ptr) -> c_int;
    pub fn PyDict_SetItem(dict: Ptr, key: Ptr, value: Ptr) -> c_int;

    pub safe fn sched_getcpu() -> c_int;
    pub safe fn sched_yield() -> c_int;
    pub fn clock_gettime(clock: c_int, time: *mut Timespec) -> c_int;
    pub fn ioctl(file: c_int, request: c_ulong, ...) -> c_int;
}
