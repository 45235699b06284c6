//! What an operation runs with: its storage, its threads, and a way to be told to stop.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use crate::error::IoContext;
use crate::storage::{IoMode, LocalStorage, Medium, Storage};
use crate::{Error, Result};

/// How often a waiting caller asks whether to stop.
pub(super) const POLL: Duration = Duration::from_millis(50);
/// All the threads of one pipeline together hold at most this much in their buffers.
const SCRATCH_BUDGET: u64 = 64 << 20;
/// Readers that keep a local disk busy, though some are checking and copying what they have read.
const DISK_READERS: usize = 16;

/// A panic on another thread fails the whole operation anyway, so poisoning adds nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
pub struct Context {
    pub storage: Arc<dyn Storage>,
    pub threads: usize,
    /// In place of `threads`, for reads that bypass the page cache and so get no read-ahead.
    pub direct_readers: usize,
    /// `None` chooses by the file system.
    pub mode: Option<IoMode>,
    /// Called on the caller's own thread while it waits. True ends the operation.
    pub should_stop: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Context {
    pub const MAX_THREADS: usize = 64;

    /// For one of `ranks` processes that share this machine's cores and disk.
    pub fn local(ranks: usize) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // A thread that waits for a disk needs no core, and a disk needs several requests.
        let threads = (cores / ranks.max(1)).clamp(4, 16);
        Self {
            storage: Arc::new(LocalStorage),
            threads,
            direct_readers: threads.max(DISK_READERS / ranks.max(1)),
            mode: None,
            should_stop: Arc::new(|| false),
        }
    }

    /// With just so many threads in every pipeline. `None` leaves them as they are.
    pub fn with_threads(self, count: Option<usize>) -> Self {
        let Some(threads) = count else { return self };
        Self { threads, direct_readers: threads, ..self }
    }

    pub(super) fn thread_count(&self) -> usize {
        self.threads.clamp(1, Self::MAX_THREADS)
    }

    pub(super) fn reader_count(&self, direct: bool) -> usize {
        if direct { self.direct_readers.clamp(1, Self::MAX_THREADS) } else { self.thread_count() }
    }

    pub(super) fn direct_flag(&self, directory: &Path) -> Arc<AtomicBool> {
        let direct = match self.mode {
            Some(mode) => mode == IoMode::Direct,
            None => self.storage.medium(directory) == Medium::LocalDisk,
        };
        Arc::new(AtomicBool::new(direct))
    }

    /// The most bytes in one request; a power of two. A device wants large ones. A copy to or from
    /// the page cache wants the bytes to be still in the CPU's cache when they are checksummed.
    pub(super) fn request_size(&self, direct: bool) -> u64 {
        let share = SCRATCH_BUDGET / self.reader_count(direct).next_power_of_two() as u64;
        share.min(if direct { 4 << 20 } else { 1 << 20 })
    }

    /// For work that must not be left half done.
    pub(crate) fn uninterruptible(&self) -> Self {
        Self { should_stop: Arc::new(|| false), ..self.clone() }
    }

    pub fn check_interrupt(&self) -> Result<()> {
        if (self.should_stop)() { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// Runs `work` on every job, in parallel and about in order, until one fails. Each thread has
    /// one of `workers` to itself.
    pub(crate) fn run<W: Send, J: Sync>(
        &self,
        workers: &mut [W],
        jobs: &[J],
        work: impl Fn(&mut W, &J) -> Result<()> + Sync,
    ) -> Result<()> {
        if let ([worker, ..], [job]) = (&mut *workers, jobs) {
            return work(worker, job);
        }
        let (next, failure) = (AtomicUsize::new(0), Mutex::new(None));
        let fail = |error| {
            next.store(jobs.len(), Relaxed);
            lock(&failure).get_or_insert(error);
        };
        thread::scope(|scope| {
            let (alive, all_done) = mpsc::channel::<()>();
            for worker in workers.iter_mut().take(jobs.len()) {
                let (alive, next, work) = (alive.clone(), &next, &work);
                let spawned = thread::Builder::new().spawn_scoped(scope, move || {
                    let _alive = alive;
                    while let Some(job) = jobs.get(next.fetch_add(1, Relaxed)) {
                        work(worker, job).unwrap_or_else(fail);
                    }
                });
                spawned.during("start a thread", Path::new("")).map(drop).unwrap_or_else(fail);
            }
            drop(alive);
            while all_done.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                self.check_interrupt().unwrap_or_else(fail);
            }
        });
        lock(&failure).take().map_or(Ok(()), Err)
    }

    /// [`Self::run`] for jobs that need no state.
    pub(crate) fn for_each<J: Sync>(
        &self,
        jobs: &[J],
        work: impl Fn(&J) -> Result<()> + Sync,
    ) -> Result<()> {
        self.run(&mut vec![(); self.thread_count()], jobs, |(), job| work(job))
    }

    /// Runs `work` on every job, and returns the results in order.
    pub fn map<J: Sync, R: Send>(
        &self,
        jobs: &[J],
        work: impl Fn(&J) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let slots: Vec<_> = jobs.iter().map(|job| (job, Mutex::new(None))).collect();
        self.for_each(&slots, |(job, slot)| work(job).map(|result| *lock(slot) = Some(result)))?;
        Ok(slots.into_iter().filter_map(|(_, slot)| lock(&slot).take()).collect())
    }
}
