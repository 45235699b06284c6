//! Reads records for no other purpose than to check them.

use std::sync::OnceLock;

use super::Reader;
use super::plan::{Check, Payload, Task};
use crate::format::{Body, checksum};
use crate::{Result, lock};

/// With no destination to read into, one request for all of a stock record up to this size beats
/// probing its ends first.
const READ_WHOLE: u64 = 8 << 20;

/// The bytes of a dense record before or after its payload, which a load has no use for.
struct Margin {
    start: u64,
    len: u64,
    crcs: Vec<OnceLock<u32>>,
}

impl Margin {
    fn new(start: u64, end: u64) -> Self {
        let len = end - start;
        Self { start, len, crcs: vec![OnceLock::new(); checksum::block_count(len)] }
    }

    fn crc(&self) -> u32 {
        let blocks = self.crcs.iter().filter_map(|crc| crc.get().copied());
        checksum::combine_blocks(blocks, self.len)
    }
}

impl Reader {
    /// Checks one file's size, and every record in it.
    pub fn audit_file(&self, file: u32) -> Result<()> {
        let records = self.checkpoint.manifest.records().iter().enumerate();
        let own = records.filter(|(_, record)| record.file == file && record.body != Body::Absent);
        self.checkpoint.check_file(file, 0)?;
        self.audit(&Vec::from_iter(own.map(|(row, _)| row)))
    }

    /// Checks every byte of these rows that has a checksum, and stops at the first that is wrong.
    pub fn audit(&self, rows: &[usize]) -> Result<()> {
        let checkpoint = self.checkpoint.clone();
        let manifest = &checkpoint.manifest;
        rows.iter().try_for_each(|&row| self.check_row(row))?;
        let (embedded, rows): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| checkpoint.embedded.contains_key(row));
        embedded.into_iter().try_for_each(|row| self.read_records(&[row]).map(drop))?;
        self.probe(
            &self.context,
            rows.iter().copied().filter(|&row| {
                manifest.record(row).length > READ_WHOLE && manifest.entry_of(row).tensor.is_some()
            }),
        )?;
        let probed = lock(&self.notes).probed_among(rows.iter().copied());

        let (mut payloads, mut archives) = (Vec::new(), Vec::new());
        let (mut frames, mut whole) = (Vec::new(), Vec::new());
        for row in rows {
            let (entry, record) = (manifest.entry_of(row), manifest.record(row));
            match (manifest.checked_range(entry, row, record), probed.get(&row)) {
                (Some(range), _) => {
                    if let Body::Dense { frame_crc, .. } = record.body {
                        let (head, tail) = ((0, range.start), (range.end, record.length));
                        let margins = [head, tail].map(|(start, end)| Margin::new(start, end));
                        frames.push((row, frame_crc, margins));
                    }
                    let check = Check::Against(manifest.blocks(row));
                    payloads.push(Payload::new(row, record, range, check));
                }
                (_, Some(Some(probed))) if probed.has_blocks() => {
                    payloads.push(probed.unread(row, record));
                }
                // Settling reads it.
                (_, Some(Some(_))) => {}
                (_, None) if entry.dtype().is_some() => {
                    archives.push(Task::archive(row, record, &[]));
                }
                _ => whole.push(row),
            }
        }
        for (row, _, margins) in &frames {
            payloads.extend(margins.iter().map(|Margin { start, len, crcs }| {
                Payload::new(*row, manifest.record(*row), *start..start + len, Check::Learn(crcs))
            }));
        }
        let findings = self.run(&payloads, archives)?;
        for (row, expected, [head, tail]) in &frames {
            if checksum::combine(head.crc(), tail.crc(), tail.len) != *expected {
                return Err(
                    checkpoint.damage(*row, "the headers of its record fail their checksum")
                );
            }
        }
        lock(&self.notes).unverifiable.extend(findings.unverifiable);
        whole.extend(findings.foreign);
        self.read_records(&whole)?;
        self.settle()
    }
}
