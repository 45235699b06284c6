//! One rank's side of a load.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use dcpfast_core::engine;
use dcpfast_core::geometry::Dims;
use dcpfast_core::{Error, Result, interrupt};
use pyo3::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::convert::{dims, mode_name};
use crate::errors::{detached, signal_raised};
use crate::memory::{Destination, with_targets};

const POLL: Duration = Duration::from_millis(50);
/// The ring has at least this many reads under way.
const READS_AHEAD: usize = 4;

/// `dcpfast._io.native.Request`.
struct Request {
    row: usize,
    offsets: Dims,
    address: u64,
    sizes: Dims,
    strides: Dims,
    itemsize: u64,
}

impl FromPyObject<'_, '_> for Request {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (row, offsets, address, sizes, strides, itemsize) = given.extract()?;
        let (offsets, sizes, strides) = (dims(&offsets)?, dims(&sizes)?, dims(&strides)?);
        Ok(Self { row, offsets, address, sizes, strides, itemsize })
    }
}

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct ReadSummary {
    io_mode: &'static str,
    bytes_read: u64,
    unverifiable: usize,
}

#[derive(Clone)]
#[pyclass(frozen, module = "dcpfast._native")]
pub struct Reader {
    reader: Arc<engine::Reader>,
    checkpoint: Arc<engine::Checkpoint>,
    /// Its successors share it. A signal reaches only the main thread's reads.
    is_cancelled: Arc<AtomicBool>,
}

#[pymethods]
impl Reader {
    #[new]
    fn new(checkpoint: &Checkpoint, verify: bool) -> Self {
        let is_cancelled = Arc::<AtomicBool>::default();
        let should_stop = until(&is_cancelled, Arc::new(signal_raised));
        let context = engine::Context { should_stop, ..checkpoint.context.clone() };
        let reader = Arc::new(engine::Reader::new(&context, checkpoint.inner.clone(), verify));
        Self { reader, checkpoint: checkpoint.inner.clone(), is_cancelled }
    }

    fn successor(&self) -> Self {
        Self { reader: Arc::new(self.reader.successor()), ..self.clone() }
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    fn announce(&self, rows: Vec<usize>) {
        self.reader.announce(&rows);
    }

    fn read(&self, py: Python<'_>, requests: Vec<Request>) -> PyResult<Vec<usize>> {
        self.detached(py, || self.fill(&requests, engine::Reader::read))
    }

    #[getter]
    fn bytes_in_flight(&self) -> Option<u64> {
        self.reader.bytes_in_flight()
    }

    fn start(&self, requests: Vec<Request>, owner: Py<PyAny>) -> PyResult<StartedRead> {
        let (this, is_cancelled) = (self.clone(), Arc::new(AtomicBool::new(false)));
        let should_stop = until(&is_cancelled, until(&self.is_cancelled, Arc::new(|| false)));
        let (ended, has_ended) = mpsc::channel();
        let read = move || {
            let _ended: mpsc::Sender<()> = ended;
            this.fill(&requests, |reader, batch| {
                reader.read_until(batch, READS_AHEAD, should_stop.clone())
            })
        };
        let thread = Some(thread::Builder::new().spawn(read)?);
        Ok(StartedRead {
            thread,
            has_ended: has_ended.into(),
            is_cancelled,
            _owner: owner,
            process: std::process::id(),
        })
    }

    fn read_records(&self, py: Python<'_>, rows: Vec<usize>) -> PyResult<Vec<Vec<u8>>> {
        self.detached(py, || self.reader.read_records(&rows))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<ReadSummary> {
        self.detached(py, || self.reader.settle())?;
        let engine::ReadStats { mode, bytes_read, unverifiable } = self.reader.stats();
        Ok(ReadSummary { io_mode: mode_name(mode), bytes_read, unverifiable })
    }
}

fn until(is_cancelled: &Arc<AtomicBool>, other: interrupt::Check) -> interrupt::Check {
    let is_cancelled = is_cancelled.clone();
    Arc::new(move || is_cancelled.load(Relaxed) || other())
}

impl Reader {
    fn detached<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> PyResult<T> {
        let should_stop = until(&self.is_cancelled, Arc::new(signal_raised));
        detached(py, || interrupt::heeding(should_stop, work))
    }

    fn fill(
        &self,
        requests: &[Request],
        read: impl Fn(&engine::Reader, &[engine::Request]) -> Result<Vec<usize>>,
    ) -> Result<Vec<usize>> {
        let engine::Checkpoint { manifest, folder, .. } = &*self.checkpoint;
        let destination = |request: &Request| Destination {
            address: request.address,
            sizes: request.sizes.clone(),
            strides: request.strides.iter().map(|it| it.saturating_mul(request.itemsize)).collect(),
            element: request.itemsize,
            group: manifest.entries().partition_point(|entry| entry.rows.end <= request.row),
        };
        let overlapping = || Error::invalid(folder.path(), "a tensor's elements share memory");
        let mut foreign = Vec::new();
        with_targets(&Vec::from_iter(requests.iter().map(destination)), |targets| {
            let batch = targets.into_iter().map(|(index, target)| {
                let (row, offsets) = (requests[index].row, requests[index].offsets.clone());
                Ok(engine::Request { row, offsets, target: target.ok_or_else(overlapping)? })
            });
            read(&self.reader, &batch.collect::<Result<Vec<_>>>()?).map(|rows| foreign.extend(rows))
        })?;
        Ok(foreign)
    }
}

/// A read on a thread of its own. It holds the owner of its destinations until that has ended.
#[pyclass(module = "dcpfast._native")]
pub struct StartedRead {
    thread: Option<JoinHandle<Result<Vec<usize>>>>,
    has_ended: Mutex<mpsc::Receiver<()>>,
    is_cancelled: Arc<AtomicBool>,
    _owner: Py<PyAny>,
    process: u32,
}

#[pymethods]
impl StartedRead {
    fn wait(&mut self, py: Python<'_>) -> PyResult<Vec<usize>> {
        let (thread, is_cancelled) = (self.thread.take(), &self.is_cancelled);
        let has_ended = self.has_ended.get_mut().unwrap_or_else(PoisonError::into_inner);
        let lost = || Error::invalid(Path::new(""), "a read has no result");
        detached(py, move || {
            while has_ended.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                is_cancelled.fetch_or(signal_raised(), Relaxed);
            }
            thread.and_then(|thread| thread.join().ok()).ok_or_else(lost)?
        })
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }
}

impl Drop for StartedRead {
    fn drop(&mut self) {
        self.cancel();
        match self.thread.take() {
            // The thread may be asking Python for keys.
            Some(thread) if self.process == std::process::id() => {
                Python::attach(|py| py.detach(|| drop(thread.join())));
            }
            // A forked child has no such thread.
            thread => std::mem::forget(thread),
        }
    }
}
