//! Opens a safetensors file, or the files that an index names.

use std::collections::BTreeSet;

use super::Import;
use super::identify::is_index;
use crate::engine::Context;
use crate::format::nesting::{self, Step};
use crate::format::record::{Layout, PlainRecord};
use crate::format::safetensors::{self, Header, MAX_HEADER_LEN, Metadata, PREFIX_LEN, Tensor};
use crate::format::{FileInfo, Parsed};
use crate::store::Location;
use crate::{Error, Result};

/// torch's `HuggingFaceStorageWriter` marks files whose tensors are only shards with this.
const SHARDING_INFO: &str = "DCP_SHARDING_INFO";

pub(super) fn open(context: &Context, folder: &Location, name: String) -> Result<Import> {
    let path = folder.path().join(&name);
    let blame = |cause| Error::format(&path, cause);
    let mut weight_map = None;
    if is_index(&name) {
        let file = folder.join(&name).open()?;
        let len = file.size()?;
        safetensors::check_len(len).map_err(blame)?;
        let json = file.read_vec(0, len)?;
        weight_map = Some(safetensors::parse_index(&json).map_err(blame)?);
    }
    let names = weight_map.as_ref().map_or([&name].into(), |map| BTreeSet::from_iter(map.values()));
    let mut import = Import::default();
    // Adding a file refuses a name that leaves the directory, before anything opens it.
    for &name in &names {
        import.manifest.add_file(FileInfo { name: name.clone(), size: None }).map_err(blame)?;
    }
    let headers = context.map(import.manifest.files(), |file| {
        read_header(&folder.join(&file.name)).map_err(|error| match error {
            _ if error.is_not_found() => Error::missing(
                error,
                "this file is missing",
                "Finish copying the checkpoint, or use an earlier one",
            ),
            _ => error,
        })
    })?;

    let mut metadata = Metadata::new();
    for (file, (header, data_start)) in (0..).zip(headers) {
        metadata.extend(header.metadata);
        let add = |(tensor, bytes): (Tensor, std::ops::Range<u64>)| -> Parsed<()> {
            let layout = Layout::row_major(tensor.dtype, &tensor.shape);
            let plain = PlainRecord { layout, payload: 0..bytes.end - bytes.start, crc: None };
            import.add_tensor(tensor.key, file, data_start + bytes.start, plain)
        };
        header.tensors.into_iter().try_for_each(add).map_err(blame)?;
    }
    let manifest = &mut import.manifest;
    if !manifest.has_unique_keys() {
        return Err(Error::corrupt(&path, "a key is in two of its files"));
    }
    for (key, name) in weight_map.iter().flatten() {
        let file = manifest.find(key).map(|entry| manifest.record(entry.rows.start).file);
        if file.is_none_or(|file| manifest.files()[file as usize].name != *name) {
            let error =
                Error::incomplete(&folder.path().join(name), "the index says that it is here");
            return Err(error.for_key(key));
        }
    }
    if metadata.contains_key(SHARDING_INFO) && name.starts_with("shard-") {
        let problem = "it holds one rank's shards. Consolidate the ranks' files with torch first";
        return Err(Error::new(crate::ErrorKind::Unsupported, &path, problem));
    }
    // We add this pair to every file that we write, so it need not be carried over.
    metadata.retain(|name, value| (name.as_str(), value.as_str()) != ("format", "pt"));
    let paths: Vec<_> = manifest.entries().iter().map(|e| [Step::Name(e.key.clone())]).collect();
    manifest.attributes = nesting::new_attributes(paths.iter().map(|path| &path[..]), &metadata);
    Ok(import)
}

/// Returns the header, and the offset of the first tensor's bytes.
fn read_header(location: &Location) -> Result<(Header, u64)> {
    let (file, path) = (location.open()?, location.path());
    let (size, prefix) = (file.size()?, file.read_vec(0, PREFIX_LEN)?);
    let len = prefix.first_chunk().map_or(0, |&prefix| u64::from_le_bytes(prefix));
    if len > MAX_HEADER_LEN {
        return Err(Error::corrupt(path, "it does not start as a safetensors file does"));
    }
    let short = |needed| Error::incomplete(path, format!("it has {size} bytes of {needed}"));
    let data_start = PREFIX_LEN + len;
    if size < data_start {
        return Err(short(data_start));
    }
    let header = safetensors::parse_header(&file.read_vec(PREFIX_LEN, len)?);
    let header = header.map_err(|cause| Error::format(path, cause))?;
    match data_start.saturating_add(header.data_len) {
        needed if size < needed => Err(short(needed)),
        needed if size > needed => {
            Err(Error::corrupt(path, format!("it has {size} bytes, not {needed}")))
        }
        _ => Ok((header, data_start)),
    }
}
