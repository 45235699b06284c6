//! Lets a read stop within a block, and the next one go on from there with the CRC so far.
//!
//! A band of rows takes a thin piece from each column shard. Without this, each piece would cost the
//! whole block around it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use super::plan::{Check, Payload};
use super::stock::mismatch;
use crate::engine::Checkpoint;
use crate::format::checksum::BLOCK;
use crate::{Result, lock};

/// A longer read takes whole blocks, which costs it little. Only a block that one request has read
/// can be asked for again if the network has damaged it.
const LONG_READ: u64 = 16 * BLOCK;

/// A file, the start of a payload in it, and an offset in that payload.
type Place = (u32, u64, u64);

/// For each place at which a read has stopped, a row of that payload and its block's CRC so far.
#[derive(Default)]
pub(super) struct Pauses(Mutex<HashMap<Place, (usize, u32)>>);

impl Pauses {
    /// Decides where each payload's read starts and stops.
    pub fn plan(&self, payloads: &mut [Payload]) {
        let mut paused = lock(&self.0);
        for payload in payloads.iter_mut().filter(|it| !matches!(it.check, Check::Skip)) {
            let std::ops::Range { start, end } = payload.wanted();
            let earlier = paused.remove(&(payload.file, payload.start, start));
            payload.resume = earlier.map(|(_, crc)| (start, crc));
            if end - start < LONG_READ && end < payload.len && !end.is_multiple_of(BLOCK) {
                payload.pause = Some((end, 0.into()));
            }
        }
    }

    /// Notes where the payloads' reads have stopped.
    pub fn keep(&self, checkpoint: &Checkpoint, payloads: &[Payload]) -> Result<()> {
        let mut paused = lock(&self.0);
        for &Payload { row, file, start, ref pause, .. } in payloads {
            let Some((at, crc)) = pause.as_ref().map(|(at, crc)| (*at, crc.load(Relaxed))) else {
                continue;
            };
            // Two reads of the same bytes are checked as one, so they must have seen the same.
            if paused.entry((file, start, at)).or_insert((row, crc)).1 != crc {
                return Err(mismatch(checkpoint, row, start + at - at % BLOCK..start + at));
            }
        }
        Ok(())
    }

    /// Each block that has not been read to its end: its row, and where to resume.
    pub fn take(&self) -> Vec<(usize, (u64, u32))> {
        lock(&self.0).drain().map(|((.., at), (row, crc))| (row, (at, crc))).collect()
    }
}
