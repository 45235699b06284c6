//! The files that other tools keep beside a checkpoint: `meta.pt`, `config.json` and the like.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use super::output::{LeftOut, write_bare};
use crate::Result;
use crate::engine::{Context, Writer, names};
use crate::ops::source::Source;
use crate::ops::stage::files_under;
use crate::store::Location;

const PIECE: u64 = 1 << 20;
const PIECES_IN_FLIGHT: usize = 4;

/// Lists the side files, by their paths within the source's folder. Of the names in that folder
/// itself, it looks only at those that are `wanted`.
pub(super) fn find(
    context: &Context,
    source: &Source,
    wanted: impl Fn(&str) -> bool,
    left_out: &mut Vec<LeftOut>,
) -> Result<Vec<String>> {
    if !source.is_folder {
        return Ok(Vec::new());
    }
    let root = &source.location;
    let present = root.list()?;
    let parts = names::local_ranks(&present).into_iter().map(Some).chain([None]);
    let mut own: HashSet<_> = parts.map(names::metadata).chain(source.index.clone()).collect();
    own.extend(source.manifest().files().iter().map(|file| file.name.clone()));
    let mut found = Vec::new();
    for name in present.into_iter().filter(|name| !names::is_ours(name) && wanted(name)) {
        found.extend(files_under(context, root, name)?);
    }
    found.sort_unstable();
    let mut files = Vec::new();
    for name in found.into_iter().filter(|name| !own.contains(name)) {
        let reason = match root.join(&name).open() {
            _ if names::is_data_file(&name) => "no metadata names this data file",
            Err(error) if error.is_not_found() && name.contains(char::REPLACEMENT_CHARACTER) => {
                "its name is not UTF-8"
            }
            Err(error) if error.is_dangling_link() => "it is a dangling link",
            Err(error) if error.is_not_found() || error.is_not_an_object() => {
                "it is no regular file"
            }
            opened => {
                files.push(opened.map(|_| name)?);
                continue;
            }
        };
        left_out.push(LeftOut { name, reason });
    }
    Ok(files)
}

/// Copies side files, and makes the copies durable.
pub(super) fn copy(
    context: &Context,
    from: &Location,
    files: &[String],
    to: &Location,
) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let mut writer = Writer::create(context, to)?;
    let mut in_flight = VecDeque::new();
    for name in files {
        let original = from.join(name).open()?;
        let (size, file) = (original.size()?, writer.open_file(name.clone()));
        for at in (0..size).step_by(PIECE as usize) {
            let piece = Arc::new(original.read_vec(at, PIECE.min(size - at))?);
            in_flight.push_back(Arc::downgrade(&piece));
            write_bare(&mut writer, file, piece)?;
            if in_flight.len() > PIECES_IN_FLIGHT {
                let oldest = in_flight.pop_front().unwrap_or_default();
                writer.wait_until(|| oldest.strong_count() == 0)?;
            }
        }
        writer.close_file(file)?;
    }
    writer.finish(true).map(drop)
}
