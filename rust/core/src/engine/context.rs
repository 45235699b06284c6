//! What an operation runs with: its threads, and a way to be told to stop.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::error::IoContext;
use crate::store::Limits;
use crate::{Error, Result, interrupt, lock};

/// How often a waiting caller asks whether to stop.
pub(super) const POLL: Duration = Duration::from_millis(50);
/// All the threads of one pipeline together hold at most this much in their buffers.
const SCRATCH_BUDGET: u64 = 64 << 20;
const MAX_REQUESTS: usize = 512;

/// Runs `other` on a thread of its own, while this one runs `own`.
pub(super) fn both<A, B: Send>(
    own: impl FnOnce() -> Result<A>,
    other: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let other = thread::Builder::new().spawn_scoped(scope, other);
        let other = other.during("start a thread", Path::new(""))?;
        Ok((own()?, other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
    })
}

#[derive(Clone)]
pub struct Context {
    pub threads: usize,
    /// How many processes share this node. Each may add readers up to its share of what the store
    /// needs in flight. `None` if the user has chosen the number of threads.
    pub node_ranks: Option<usize>,
    /// A check that runs on the caller's own thread while it waits. True ends the operation.
    pub should_stop: interrupt::Check,
}

impl Context {
    pub const MAX_THREADS: usize = 64;

    /// For one of `ranks` processes that share this machine's cores and disk.
    pub fn local(ranks: usize) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // A thread that waits for a disk needs no core, and a disk needs several requests.
        let threads = (cores / ranks.max(1)).clamp(4, 16);
        Self { threads, node_ranks: Some(ranks.max(1)), should_stop: Arc::new(|| false) }
    }

    /// Gives every pipeline exactly `count` threads. `None` changes nothing.
    pub fn with_threads(self, count: Option<usize>) -> Self {
        let Some(threads) = count else { return self };
        Self { threads, node_ranks: None, ..self }
    }

    pub(super) fn thread_count(&self) -> usize {
        self.threads.clamp(1, Self::MAX_THREADS)
    }

    pub(super) fn writer_count(&self, limits: &Limits) -> usize {
        self.request_count(limits, limits.part_unit).unwrap_or(self.thread_count())
    }

    /// A thread waits for each request over a network. A user's number of threads only lowers that.
    fn request_count(&self, limits: &Limits, size: u64) -> Option<usize> {
        let most = if self.node_ranks.is_some() { MAX_REQUESTS } else { self.thread_count() };
        Some((limits.bytes_in_flight? / size).clamp(1, most as u64) as usize)
    }

    pub(super) fn reader_count(&self, limits: &Limits) -> usize {
        if let Some(count) = self.request_count(limits, limits.request_size) {
            return count;
        }
        let share = self.node_ranks.map_or(0, |ranks| limits.reads_in_flight / ranks);
        share.clamp(self.thread_count(), Self::MAX_THREADS)
    }

    /// The most bytes in one request, so that the threads' buffers stay within their budget.
    pub(super) fn request_size(&self, limits: &Limits) -> u64 {
        if limits.is_by_requests() {
            return limits.request_size;
        }
        let share = SCRATCH_BUDGET / self.reader_count(limits).next_power_of_two() as u64;
        share.min(limits.request_size)
    }

    /// Returns a context that ignores interrupts, for work that must not be left half done.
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
        let has_failed = Arc::new(AtomicBool::new(false));
        let fail = |error| {
            next.store(jobs.len(), Relaxed);
            lock(&failure).get_or_insert(error);
            has_failed.store(true, Relaxed);
        };
        let seen = has_failed.clone();
        let check: interrupt::Check = Arc::new(move || seen.load(Relaxed));
        thread::scope(|scope| {
            let (alive, all_done) = mpsc::channel::<()>();
            for worker in workers.iter_mut().take(jobs.len()) {
                let (alive, next, work, check) = (alive.clone(), &next, &work, check.clone());
                let spawned = thread::Builder::new().spawn_scoped(scope, move || {
                    let _alive = alive;
                    interrupt::heeding(check, || {
                        while let Some(job) = jobs.get(next.fetch_add(1, Relaxed)) {
                            work(worker, job).unwrap_or_else(fail);
                        }
                    });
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

    /// Like [`Self::run`], for jobs that need no per-thread state.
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
