//! What the tools that write a destination have in common.

use serde::Serialize;

use crate::Result;
use crate::engine::{self, Content, FileId, Piece, Writer};

/// A key, a file or an attribute that the destination has no place for.
#[derive(Debug, Serialize)]
pub struct LeftOut {
    pub name: String,
    pub reason: &'static str,
}

/// Appends bytes to a file that is not made of records.
pub(super) fn write_bare(writer: &mut Writer, file: FileId, piece: Piece) -> Result<()> {
    let len = (*piece).as_ref().len() as u64;
    writer.begin(file, engine::Item { key: "", content: Content::Value { len } })?;
    writer.append(file, piece)
}
