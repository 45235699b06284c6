//! The processes that share one operation.

use crate::Result;

/// Every member makes the same calls in the same order. An error that one passes in is returned to all.
pub trait Team {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Returns what each member said to the first one, and nothing to the others.
    fn gather(&self, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>>;

    /// Returns what the first member said.
    fn broadcast(&self, own: Result<Vec<u8>>) -> Result<Vec<u8>>;
}

impl dyn Team + '_ {
    /// The first member judges what all have said, and every member gets its verdict.
    pub(super) fn decide(
        &self,
        own: Result<Vec<u8>>,
        judge: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let all = self.gather(own)?;
        self.broadcast(if self.rank() == 0 { judge(all) } else { Ok(Vec::new()) })
    }
}

/// A team of one.
pub struct Alone;

impl Team for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn gather(&self, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        own.map(|own| vec![own])
    }

    fn broadcast(&self, own: Result<Vec<u8>>) -> Result<Vec<u8>> {
        own
    }
}
