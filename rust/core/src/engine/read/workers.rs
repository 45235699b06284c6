//! The workers of one [`Reader`](super::Reader), shared by the reads that it has under way.

use std::sync::{Condvar, Mutex, PoisonError};

use super::fetch::Worker;
use crate::engine::Context;
use crate::{Result, lock};

/// Each job borrows a worker, so concurrent reads together hold no more buffers than one would.
pub(super) struct Workers {
    count: usize,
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
        Self { count: workers.len(), idle: Mutex::new(workers), returned: Condvar::new() }
    }

    /// How many workers each of so many `reads` at once starts threads for.
    pub fn share(&self, reads: usize) -> usize {
        self.count.div_ceil(reads)
    }

    /// Like [`Context::run`], as one of `reads` at once.
    pub fn run<J: Sync>(
        &self,
        context: &Context,
        reads: usize,
        jobs: &[J],
        work: impl Fn(&mut Worker, &J) -> Result<()> + Sync,
    ) -> Result<()> {
        context.run(&mut vec![(); self.share(reads)], jobs, |(), job| {
            let idle = self.returned.wait_while(lock(&self.idle), |idle| idle.is_empty());
            let worker = idle.unwrap_or_else(PoisonError::into_inner).pop();
            Borrowed(self, worker).1.as_mut().map_or(Ok(()), |worker| work(worker, job))
        })
    }

    /// Looks at each worker, when no read is under way.
    #[cfg(test)]
    pub fn map<T>(&self, look: impl Fn(&Worker) -> T) -> Vec<T> {
        lock(&self.idle).iter().map(look).collect()
    }
}
