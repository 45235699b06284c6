//! Fails the process from one of Python's exit handlers, which cannot set the status themselves.

#![allow(unsafe_code)]

use pyo3::ffi;
use pyo3::prelude::*;

extern "C" fn fail() {
    std::process::exit(1);
}

/// The process will exit with status 1, once the interpreter has finished shutting down. Returns
/// false if the interpreter has no room for another such function.
#[pyfunction]
pub fn fail_after_shutdown() -> bool {
    // SAFETY: the caller is attached to the interpreter, and `fail` uses no Python API.
    unsafe { ffi::Py_AtExit(Some(fail)) == 0 }
}
