//! Ends the process when it makes no progress after a stop signal.
//!
//! Its thread needs no GIL, no disk and no network. It hears of signals through Python's wakeup
//! descriptor, which the interpreter's own C handler writes to.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dcpfast_core::engine;
use pyo3::prelude::*;

const POLL: Duration = Duration::from_millis(20);
/// How long the last message may take. Standard error can be a file on the disk that hangs.
const MESSAGE_TIMEOUT: Duration = Duration::from_millis(200);
/// Signals beyond this many are dropped until Python takes them, as in a full pipe.
const MAX_PENDING: usize = 4096;

#[derive(Default)]
struct Shared {
    has_heard: AtomicBool,
    is_running: AtomicBool,
    extensions: AtomicU64,
    pending: Mutex<Vec<u8>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Watch {
    shared: Arc<Shared>,
    reader: UnixStream,
    /// Keeps the socket open, so that only `close` ends the watch and not the interpreter's exit.
    _writer: Arc<UnixStream>,
    signals: Vec<u8>,
    patience: Duration,
    status: i32,
}

impl Watch {
    fn run(mut self) {
        let (mut last_progress, mut since) = (None, Instant::now());
        while self.receive() {
            let shared = &self.shared;
            let progress = (shared.is_running.load(SeqCst))
                .then(|| (engine::completed_writes(), shared.extensions.load(SeqCst)));
            if progress.is_none() || progress != last_progress {
                (last_progress, since) = (progress, Instant::now());
            } else if since.elapsed() >= self.patience {
                self.exit();
            }
        }
    }

    /// Waits briefly for signals. Returns false once the deadline has been closed.
    fn receive(&mut self) -> bool {
        let mut buffer = [0; 256];
        let numbers = match self.reader.read(&mut buffer) {
            Ok(0) => return false,
            Ok(count) => &buffer[..count],
            Err(error) => {
                use ErrorKind::{Interrupted, TimedOut, WouldBlock};
                return matches!(error.kind(), Interrupted | TimedOut | WouldBlock);
            }
        };
        if numbers.iter().any(|number| self.signals.contains(number)) {
            self.shared.has_heard.store(true, SeqCst);
            self.shared.is_running.store(true, SeqCst);
        }
        let mut pending = lock(&self.shared.pending);
        pending.extend(numbers);
        pending.truncate(MAX_PENDING);
        true
    }

    fn exit(&self) -> ! {
        let message = format!(
            "dcpfast: exiting on a stop signal: no step was completed and no byte was written \
             for {} seconds\n",
            self.patience.as_secs_f64()
        );
        let (written, wait) = mpsc::channel();
        let write = move || written.send(std::io::stderr().write_all(message.as_bytes()));
        drop(thread::Builder::new().spawn(write));
        drop(wait.recv_timeout(MESSAGE_TIMEOUT));
        signal_hook::low_level::exit(self.status)
    }
}

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Deadline {
    shared: Arc<Shared>,
    /// Python's wakeup descriptor, and the thread. Both go when the deadline is closed.
    open: Mutex<Option<(Arc<UnixStream>, JoinHandle<()>)>>,
    #[pyo3(get)]
    wakeup_fd: RawFd,
}

#[pymethods]
impl Deadline {
    #[new]
    #[pyo3(signature = (patience, *, signals, status))]
    fn new(patience: Duration, signals: Vec<u8>, status: i32) -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_read_timeout(Some(POLL))?;
        writer.set_nonblocking(true)?;
        let (shared, writer) = (Arc::<Shared>::default(), Arc::new(writer));
        let watch = Watch {
            shared: shared.clone(),
            reader,
            _writer: writer.clone(),
            signals,
            patience,
            status,
        };
        let thread =
            thread::Builder::new().name("dcpfast-deadline".into()).spawn(|| watch.run())?;
        Ok(Self { shared, wakeup_fd: writer.as_raw_fd(), open: Mutex::new(Some((writer, thread))) })
    }

    #[getter]
    fn has_heard(&self) -> bool {
        self.shared.has_heard.load(SeqCst)
    }

    fn start(&self) {
        self.shared.is_running.store(true, SeqCst);
    }

    fn extend(&self) {
        self.shared.extensions.fetch_add(1, SeqCst);
    }

    fn take_signals(&self) -> Vec<u8> {
        std::mem::take(&mut lock(&self.shared.pending))
    }

    fn close(&self) -> PyResult<()> {
        if let Some((writer, thread)) = lock(&self.open).take() {
            writer.shutdown(Shutdown::Write)?;
            drop(thread.join());
        }
        Ok(())
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        // In a forked child the thread does not exist, and so cannot be detached.
        std::mem::forget(lock(&self.open).take());
    }
}

#[pyfunction]
pub fn completed_writes() -> u64 {
    engine::completed_writes()
}
