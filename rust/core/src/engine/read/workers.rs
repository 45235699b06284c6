//! The workers of one [`Reader`](super::Reader), shared by the reads that it has under way.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};

use super::fetch::Worker;
use crate::engine::Context;
use crate::{Result, lock};

/// Each job borrows a worker, so concurrent reads together hold no more buffers than one would.
pub(super) struct Workers {
    count: usize,
    reads: AtomicUsize,
    idle: Mutex<Vec<Worker>>,
    returned: Condvar,
}

/// Returns its worker even if the job panics.
struct Borrowed<'a>(&'a Workers, Option<Worker>);

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        lock(&self.0.idle).extend(self.1.take());
        self.0.returned.notify_one();
    }
}

impl Workers {
    pub fn new(workers: Vec<Worker>) -> Self {
        let (count, reads) = (workers.len(), AtomicUsize::new(0));
        Self { count, reads, idle: Mutex::new(workers), returned: Condvar::new() }
    }

    /// Like [`Context::run`]. A read starts threads only for its share of the workers, since
    /// starting one takes as long as reading a few hundred KB from memory.
    pub fn run<J: Sync>(
        &self,
        context: &Context,
        jobs: &[J],
        work: impl Fn(&mut Worker, &J) -> Result<()> + Sync,
    ) -> Result<()> {
        let share = self.count.div_ceil(self.reads.fetch_add(1, Relaxed) + 1);
        let outcome = context.run(&mut vec![(); share], jobs, |(), job| {
            let idle = self.returned.wait_while(lock(&self.idle), |idle| idle.is_empty());
            let worker = idle.unwrap_or_else(PoisonError::into_inner).pop();
            Borrowed(self, worker).1.as_mut().map_or(Ok(()), |worker| work(worker, job))
        });
        self.reads.fetch_sub(1, Relaxed);
        outcome
    }

    /// Looks at each worker, when no read is under way.
    pub fn map<T>(&self, look: impl Fn(&Worker) -> T) -> Vec<T> {
        lock(&self.idle).iter().map(look).collect()
    }
}
