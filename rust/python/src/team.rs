//! The ranks of a process group, as a team that shares a conversion.

use std::path::Path;
use std::sync::OnceLock;

use dcpfast_core::ops::Team;
use dcpfast_core::{Error, ErrorKind, Result};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::to_python;

/// `dcpfast._io.team.Team`.
#[derive(FromPyObject)]
pub struct Collectives {
    rank: usize,
    size: usize,
    gather: Py<PyAny>,
    broadcast: Py<PyAny>,
}

pub struct Ranks {
    collectives: Collectives,
    /// What a collective raised, which every rank's call then ends with.
    failure: OnceLock<PyErr>,
}

impl Ranks {
    pub fn new(collectives: Collectives) -> Self {
        Self { collectives, failure: OnceLock::new() }
    }

    pub fn failure(self) -> Option<PyErr> {
        self.failure.into_inner()
    }

    fn call<T: for<'py> FromPyObjectOwned<'py>>(
        &self,
        collective: &Py<PyAny>,
        own: Result<Vec<u8>>,
    ) -> Result<T> {
        let own = match own {
            // A rank that has been told to stop must not wait for the others.
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            own => own,
        };
        let answer = Python::attach(|py| {
            let own = match &own {
                Ok(bytes) => PyBytes::new(py, bytes).into_any().unbind(),
                Err(error) => to_python(py, error).into_value(py).into_any(),
            };
            collective.bind(py).call1((own,))?.extract::<T>().map_err(Into::into)
        });
        answer.map_err(|raised| {
            self.failure.get_or_init(|| raised);
            Error::invalid(Path::new(""), "a rank has failed")
        })
    }
}

impl Team for Ranks {
    fn rank(&self) -> usize {
        self.collectives.rank
    }

    fn size(&self) -> usize {
        self.collectives.size
    }

    fn gather(&self, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.call(&self.collectives.gather, own)
    }

    fn broadcast(&self, own: Result<Vec<u8>>) -> Result<Vec<u8>> {
        self.call(&self.collectives.broadcast, own)
    }
}
