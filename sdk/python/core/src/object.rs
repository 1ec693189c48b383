//! Python's objects, behind a safe interface. All of it needs the GIL, which every entry point of
//! the module holds. No type here can go to another thread.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::{NonNull, null_mut};
use core::slice;

use crate::ffi::{self, Ptr};

/// The work cannot go on. Python may have an exception set; if not, the case is one for the SDK's
/// own Python.
pub struct Stop;

pub type Done<T> = Result<T, Stop>;

/// A counted reference.
#[repr(transparent)]
pub struct Object(NonNull<ffi::PyObject>);

/// An object by its exact class. A subclass may behave differently, and so is `Other`.
pub enum Kind<'a> {
    None,
    Bool(bool),
    Text(&'a Object),
    Integer(&'a Object),
    Float(f64),
    List,
    Tuple,
    Dict,
    Other,
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: this reference was counted.
        unsafe { ffi::Py_DecRef(self.ptr()) }
    }
}

impl Clone for Object {
    fn clone(&self) -> Self {
        // SAFETY: the object is alive.
        unsafe { ffi::Py_IncRef(self.ptr()) };
        Self(self.0)
    }
}

impl Object {
    /// # Safety
    /// The pointer is null, or a new reference.
    unsafe fn owning(pointer: Ptr) -> Done<Self> {
        NonNull::new(pointer).map(Self).ok_or(Stop)
    }

    /// # Safety
    /// The pointer is null, or to an object that is alive.
    unsafe fn sharing(pointer: Ptr) -> Done<Self> {
        // SAFETY: `Py_IncRef` takes null too, and makes this a new reference.
        unsafe {
            ffi::Py_IncRef(pointer);
            Self::owning(pointer)
        }
    }

    fn ptr(&self) -> Ptr {
        self.0.as_ptr()
    }

    pub fn into_ptr(self) -> Ptr {
        core::mem::ManuallyDrop::new(self).ptr()
    }

    fn class(&self) -> Ptr {
        // SAFETY: every object begins so.
        unsafe { (*self.ptr()).class }
    }

    pub fn is_of(&self, class: &Self) -> bool {
        self.class() == class.ptr()
    }

    pub fn kind(&self) -> Kind<'_> {
        let (object, class) = (self.ptr(), self.class());
        match () {
            _ if class == &raw mut ffi::PyUnicode_Type => Kind::Text(self),
            _ if class == &raw mut ffi::PyLong_Type => Kind::Integer(self),
            _ if class == &raw mut ffi::PyDict_Type => Kind::Dict,
            _ if class == &raw mut ffi::PyList_Type => Kind::List,
            _ if class == &raw mut ffi::PyFloat_Type => {
                // SAFETY: it is a float.
                Kind::Float(unsafe { ffi::PyFloat_AsDouble(object) })
            }
            _ if object == &raw mut ffi::_Py_NoneStruct => Kind::None,
            _ if object == &raw mut ffi::_Py_TrueStruct => Kind::Bool(true),
            _ if object == &raw mut ffi::_Py_FalseStruct => Kind::Bool(false),
            _ if class == &raw mut ffi::PyTuple_Type => Kind::Tuple,
            _ => Kind::Other,
        }
    }

    pub fn none() -> Done<Self> {
        // SAFETY: it is always alive.
        unsafe { Self::sharing(&raw mut ffi::_Py_NoneStruct) }
    }

    pub fn bool(flag: bool) -> Done<Self> {
        let object =
            if flag { &raw mut ffi::_Py_TrueStruct } else { &raw mut ffi::_Py_FalseStruct };
        // SAFETY: both are always alive.
        unsafe { Self::sharing(object) }
    }

    /// Makes an integer, if it fits in 64 bits with or without a sign.
    pub fn integer(number: i128) -> Done<Self> {
        // SAFETY: both give a new reference.
        unsafe {
            Self::owning(match i64::try_from(number) {
                Ok(number) => ffi::PyLong_FromLongLong(number),
                Err(_) => ffi::PyLong_FromUnsignedLongLong(number.try_into().map_err(|_| Stop)?),
            })
        }
    }

    pub fn float(number: f64) -> Done<Self> {
        // SAFETY: it gives a new reference.
        unsafe { Self::owning(ffi::PyFloat_FromDouble(number)) }
    }

    /// Makes a string. Python checks that the bytes are UTF-8.
    pub fn text(bytes: &[u8]) -> Done<Self> {
        // SAFETY: it reads just the slice, and gives a new reference.
        unsafe { Self::owning(ffi::PyUnicode_FromStringAndSize(bytes.as_ptr(), bytes.len() as _)) }
    }

    pub fn bytes(bytes: &[u8]) -> Done<Self> {
        // SAFETY: it reads just the slice, and gives a new reference.
        unsafe { Self::owning(ffi::PyBytes_FromStringAndSize(bytes.as_ptr(), bytes.len() as _)) }
    }

    pub fn list(items: impl ExactSizeIterator<Item = Self>) -> Done<Self> {
        // SAFETY: it gives a new reference. No Python code runs before each place has been filled,
        // and `PyList_SetItem` checks its index, and takes over the item's reference.
        unsafe {
            let list = Self::owning(ffi::PyList_New(items.len() as _))?;
            for (item, index) in items.zip(0..) {
                ffi::PyList_SetItem(list.ptr(), index, item.into_ptr());
            }
            Ok(list)
        }
    }

    pub fn pair(first: &Self, second: &Self) -> Done<Self> {
        // SAFETY: two objects follow the count, and it gives a new reference.
        unsafe { Self::owning(ffi::PyTuple_Pack(2, first.ptr(), second.ptr())) }
    }

    pub fn dict() -> Done<Self> {
        // SAFETY: it gives a new reference.
        unsafe { Self::owning(ffi::PyDict_New()) }
    }

    pub fn call(&self, argument: &Self) -> Done<Self> {
        let end: Ptr = null_mut();
        // SAFETY: the arguments end with null, and it gives a new reference.
        unsafe { Self::owning(ffi::PyObject_CallFunctionObjArgs(self.ptr(), argument.ptr(), end)) }
    }

    pub fn utf8(&self) -> Done<&[u8]> {
        let mut length = 0;
        // SAFETY: it checks the class, and the bytes live as long as the string.
        unsafe {
            let start = ffi::PyUnicode_AsUTF8AndSize(self.ptr(), &mut length);
            if start.is_null() { Err(Stop) } else { Ok(slice::from_raw_parts(start, length as _)) }
        }
    }

    /// Reads an integer that fits in 64 bits with or without a sign.
    pub fn as_integer(&self) -> Done<i128> {
        if self.class() != &raw mut ffi::PyLong_Type {
            return Err(Stop);
        }
        let mut overflow = 0;
        // SAFETY: it is an integer.
        unsafe {
            let number = ffi::PyLong_AsLongLongAndOverflow(self.ptr(), &mut overflow);
            if overflow == 0 {
                return Ok(number.into());
            }
            let number = ffi::PyLong_AsUnsignedLongLong(self.ptr());
            if ffi::PyErr_Occurred().is_null() {
                return Ok(number.into());
            }
            ffi::PyErr_Clear();
        }
        Err(Stop)
    }

    pub fn as_size(&self) -> Done<usize> {
        self.as_integer()?.try_into().map_err(|_| Stop)
    }

    pub fn as_float(&self) -> Done<f64> {
        if let Kind::Float(number) = self.kind() { Ok(number) } else { Err(Stop) }
    }

    /// Returns an item of a list or a tuple, or None past its end. It is safe while that changes.
    pub fn item(&self, index: usize) -> Option<Self> {
        let (object, index) = (self.ptr(), index as isize);
        // SAFETY: the class and the index are checked, and the item is alive until it is counted.
        unsafe {
            let item = if self.class() == &raw mut ffi::PyList_Type {
                (index < ffi::PyList_Size(object)).then(|| ffi::PyList_GetItem(object, index))
            } else if self.class() == &raw mut ffi::PyTuple_Type {
                (index < ffi::PyTuple_Size(object)).then(|| ffi::PyTuple_GetItem(object, index))
            } else {
                None
            };
            Self::sharing(item?).ok()
        }
    }

    /// Lists a dictionary's entries. It is safe while that changes.
    pub fn entries(&self) -> impl Iterator<Item = (Self, Self)> {
        let mut position = 0;
        core::iter::from_fn(move || {
            let (mut key, mut value) = (null_mut(), null_mut());
            // SAFETY: it checks the class and the position, and both are alive until they are counted.
            unsafe {
                let has_next = ffi::PyDict_Next(self.ptr(), &mut position, &mut key, &mut value);
                (has_next != 0).then(|| Self::sharing(key).ok().zip(Self::sharing(value).ok()))?
            }
        })
    }

    pub fn append(&self, item: &Self) -> Done<()> {
        // SAFETY: it checks the class, and counts the item itself.
        if unsafe { ffi::PyList_Append(self.ptr(), item.ptr()) } == 0 { Ok(()) } else { Err(Stop) }
    }

    pub fn insert(&self, key: &Self, value: &Self) -> Done<()> {
        // SAFETY: it checks the class, and counts both itself.
        let status = unsafe { ffi::PyDict_SetItem(self.ptr(), key.ptr(), value.ptr()) };
        if status == 0 { Ok(()) } else { Err(Stop) }
    }

    /// Borrows an object's memory. With `ffi::BUFFER_WRITABLE` that may be written.
    pub fn memory(&self, flags: i32) -> Done<Memory<'_>> {
        let mut buffer = MaybeUninit::uninit();
        // SAFETY: it fills the buffer if it succeeds. With these flags, nothing in that points to
        // the buffer itself, so it may move.
        unsafe {
            match ffi::PyObject_GetBuffer(self.ptr(), buffer.as_mut_ptr(), flags) {
                0 => Ok(Memory(buffer.assume_init(), PhantomData)),
                _ => Err(Stop),
            }
        }
    }
}

/// An object's bytes, which stay where they are until this is dropped.
pub struct Memory<'a>(ffi::PyBuffer, PhantomData<&'a Object>);

impl Memory<'_> {
    pub fn start(&self) -> *mut u8 {
        self.0.start
    }

    pub fn length(&self) -> usize {
        self.0.length as usize
    }

    /// # Safety
    /// Nothing writes to the bytes while the slice is in use.
    pub unsafe fn as_slice(&self) -> &[u8] {
        if self.length() == 0 {
            &[]
        } else {
            // SAFETY: the buffer has that many bytes in a row.
            unsafe { slice::from_raw_parts(self.start(), self.length()) }
        }
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        // SAFETY: it was filled by `PyObject_GetBuffer`, and is released once.
        unsafe { ffi::PyBuffer_Release(&mut self.0) }
    }
}
