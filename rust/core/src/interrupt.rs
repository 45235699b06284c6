//! Lets a store give up a request that waits on the network, when its thread's work is to stop.

use std::cell::RefCell;
use std::sync::Arc;

/// True ends the operation.
pub type Check = Arc<dyn Fn() -> bool + Send + Sync>;

thread_local! {
    static CHECK: RefCell<Option<Check>> = const { RefCell::new(None) };
}

struct Restore(Option<Check>);

impl Drop for Restore {
    fn drop(&mut self) {
        CHECK.set(self.0.take());
    }
}

/// Runs `work`, during which this thread's long waits ask `check` whether to stop.
pub fn heeding<T>(check: Check, work: impl FnOnce() -> T) -> T {
    let _restore = Restore(CHECK.replace(Some(check)));
    work()
}

/// This thread's check, for threads that it starts to help with its work.
pub(crate) fn current() -> Check {
    CHECK.with_borrow(Clone::clone).unwrap_or_else(|| Arc::new(|| false))
}

pub(crate) fn is_requested() -> bool {
    // The check may run a signal handler, which may call back into this crate.
    CHECK.with_borrow(Clone::clone).is_some_and(|check| check())
}
