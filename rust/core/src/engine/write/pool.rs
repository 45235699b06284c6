//! The workers of one [`Writer`](super::Writer), and their queue.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::segment::Segment;
use crate::engine::context::{Context, POLL, lock};
use crate::error::IoContext;
use crate::memory::Scratch;
use crate::storage::{Access, DataFile, Medium, Storage};
use crate::{Error, Result};

/// A file that the first worker to need it creates, and the last one syncs and closes.
pub(super) struct Output {
    path: PathBuf,
    /// If not, each job opens it anew.
    stays_open: bool,
    /// The file if it is open, and how to open it if not.
    file: Mutex<(Option<Arc<DataFile>>, Access)>,
}

impl Output {
    pub fn new(path: PathBuf, stays_open: bool) -> Self {
        Self { path, stays_open, file: Mutex::new((None, Access::Create)) }
    }
}

pub(super) struct Job {
    pub output: Arc<Output>,
    pub segment: Segment,
}

/// The work on one file.
#[derive(Default)]
struct Lane {
    waiting: VecDeque<Job>,
    running: usize,
}

#[derive(Default)]
struct Queue {
    lanes: BTreeMap<usize, Lane>,
    unfinished: usize,
    stopped: bool,
    failure: Option<Error>,
}

impl Queue {
    /// From the file with the fewest workers, since buffered writes to one file take turns.
    fn take(&mut self) -> Option<(usize, Job)> {
        let ready = || self.lanes.iter().filter(|(_, lane)| !lane.waiting.is_empty());
        let idle = ready().find(|(_, lane)| lane.running == 0);
        let (&file, _) = idle.or_else(|| ready().min_by_key(|(_, lane)| lane.running))?;
        let lane = self.lanes.get_mut(&file)?;
        lane.running += 1;
        Some((file, lane.waiting.pop_front()?))
    }

    fn done(&mut self, file: usize) {
        self.unfinished -= 1;
        if let Some(lane) = self.lanes.get_mut(&file) {
            lane.running -= 1;
            if lane.running == 0 && lane.waiting.is_empty() {
                self.lanes.remove(&file);
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        match self.failure.take() {
            Some(error) => Err(error),
            None if self.stopped => {
                Err(Error::invalid(Path::new(""), "this save has already failed"))
            }
            None => Ok(()),
        }
    }
}

struct Shared {
    queue: Mutex<Queue>,
    submitted: Condvar,
    finished: Condvar,
    storage: Arc<dyn Storage>,
    use_direct: Arc<AtomicBool>,
    sync: bool,
    /// NFS reports a failed write once, and if no sync comes first, to a `close` that nobody hears.
    close_loses_errors: bool,
    sync_supported: AtomicBool,
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    last_poll: Instant,
}

impl Pool {
    pub fn start(
        context: &Context,
        directory: &Path,
        use_direct: &Arc<AtomicBool>,
        sync: bool,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            submitted: Condvar::new(),
            finished: Condvar::new(),
            storage: context.storage.clone(),
            use_direct: use_direct.clone(),
            sync,
            close_loses_errors: context.storage.medium(directory) == Medium::Remote,
            sync_supported: AtomicBool::new(true),
        });
        let mut pool = Self { shared, workers: Vec::new(), last_poll: Instant::now() };
        for _ in 0..context.thread_count() {
            let shared = pool.shared.clone();
            let worker = thread::Builder::new().spawn(move || shared.work());
            pool.workers.push(worker.during("start a thread", Path::new(""))?);
        }
        Ok(pool)
    }

    /// Never blocks: the caller bounds what is in flight, through the pieces that it hands out.
    pub fn submit(&self, file: usize, job: Job) -> Result<()> {
        let mut queue = lock(&self.shared.queue);
        queue.check()?;
        queue.unfinished += 1;
        queue.lanes.entry(file).or_default().waiting.push_back(job);
        self.shared.submitted.notify_one();
        Ok(())
    }

    /// Waits for `ready`, which is given the number of unfinished jobs.
    pub fn wait(&mut self, context: &Context, ready: impl Fn(usize) -> bool) -> Result<()> {
        loop {
            if self.last_poll.elapsed() >= POLL {
                context.check_interrupt()?;
                self.last_poll = Instant::now();
            }
            let mut queue = lock(&self.shared.queue);
            queue.check()?;
            if ready(queue.unfinished) {
                return Ok(());
            }
            drop(self.shared.finished.wait_timeout(queue, POLL));
        }
    }

    pub fn sync_supported(&self) -> bool {
        self.shared.sync_supported.load(Relaxed)
    }

    /// Drops what is waiting, and returns once no worker holds a piece.
    pub fn stop(&mut self) {
        lock(&self.shared.queue).stopped = true;
        self.shared.submitted.notify_all();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
        lock(&self.shared.queue).lanes.clear();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn work(&self) {
        let mut scratch = Scratch::default();
        let mut queue = lock(&self.queue);
        while !queue.stopped {
            let Some((file, job)) = queue.take() else {
                queue = self.submitted.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(queue);
            // A bug must fail the save, not leave its caller waiting.
            let outcome = catch_unwind(AssertUnwindSafe(|| self.run(job, &mut scratch)))
                .unwrap_or_else(|_| Err(Error::invalid(Path::new(""), "a writer thread panicked")));
            queue = lock(&self.queue);
            queue.done(file);
            if let Err(error) = outcome {
                queue.stopped = true;
                queue.failure.get_or_insert(error);
            }
            self.finished.notify_all();
        }
    }

    fn run(&self, Job { output, segment }: Job, scratch: &mut Scratch) -> Result<()> {
        segment.checksum();
        let file = self.open(&output)?;
        segment.write(&file, scratch)?;
        drop(segment);
        let must_ask_now = !output.stays_open && self.close_loses_errors;
        let is_last = Arc::into_inner(output).is_some();
        if (is_last || must_ask_now) && self.sync && !file.sync()? {
            self.sync_supported.store(false, Relaxed);
        }
        Ok(())
    }

    fn open(&self, output: &Output) -> Result<Arc<DataFile>> {
        let mut slot = lock(&output.file);
        if let Some(file) = &slot.0 {
            return Ok(file.clone());
        }
        let file =
            Arc::new(DataFile::open(&*self.storage, &output.path, slot.1, &self.use_direct)?);
        *slot = (output.stays_open.then(|| file.clone()), Access::Write);
        Ok(file)
    }
}
