//! NumPy arrays that native objects keep, and that any thread can read without the GIL.

use std::ops::Deref;
use std::ptr::NonNull;

use numpy::{Element, PyArray1, PyArrayMethods};
use pyo3::prelude::*;

/// A contiguous array that nothing writes to while it is held.
///
/// Unlike `PyReadonlyArray1`, it does not register a borrow. That costs more than copying a short
/// row, and a request may take rows from hundreds of buffers.
pub struct Held<T> {
    pub array: Py<PyArray1<T>>,
    items: NonNull<[T]>,
}

// SAFETY: `items` is only read, and `array` may move between threads.
unsafe impl<T: Sync> Send for Held<T> {}
// SAFETY: As above.
unsafe impl<T: Sync> Sync for Held<T> {}

impl<'py, T: Element> FromPyObject<'_, 'py> for Held<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let array = object.cast::<PyArray1<T>>()?.to_owned();
        // SAFETY: Callers pass only arrays that are finished, and never the output of the same call.
        let items = NonNull::from(unsafe { array.as_slice() }?);
        let array = array.unbind();
        Ok(Self { array, items })
    }
}

impl<T> Deref for Held<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `array` keeps the memory alive, and NumPy does not resize an array that is shared.
        unsafe { self.items.as_ref() }
    }
}
