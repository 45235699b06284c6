//! Runs a Python function on the main thread, between two of its bytecodes, with no signal.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;

extern "C" fn call(function: *mut c_void) -> c_int {
    Python::attach(|py| {
        // SAFETY: `call_on_main_thread` passed on its own reference, and this runs once for it.
        let function = unsafe { Bound::from_owned_ptr(py, function.cast()) };
        function.call0().map_err(|error| error.restore(py)).map_or(-1, |_| 0)
    })
}

#[pyfunction]
pub fn call_on_main_thread(function: Bound<'_, PyAny>) -> PyResult<()> {
    // SAFETY: any thread may queue a call, and the reference stays alive until `call` takes it.
    match unsafe { ffi::Py_AddPendingCall(Some(call), function.into_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(PyRuntimeError::new_err("the interpreter's queue of pending calls is full")),
    }
}
