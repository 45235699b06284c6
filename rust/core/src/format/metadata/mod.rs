//! The `.metadata` file: a stock pickle, then (in ours) an index and a footer.

pub mod attributes;
mod index;
mod packed;
mod stock_chunks;
mod stock_read;
mod stock_write;
#[cfg(test)]
mod tests;

use super::cursor::Cursor;
use super::{Manifest, Parsed, checksum, malformed, pickle, unsupported};

pub use index::{Index, IndexEntry, IndexRow};
pub use packed::{index_in, index_of, pack, unpack};

pub const FORMAT_VERSION: u32 = 1;
pub const MAX_LEN: u64 = u32::MAX as u64;

const MAGIC: [u8; 8] = *b"DCPFAST\0";
/// The index's length, the format version, the magic and the CRC of all that comes before it.
const FOOTER_LEN: usize = 8 + 4 + MAGIC.len() + 4;

const METADATA_MODULE: &str = "torch.distributed.checkpoint.metadata";

pub fn encode(manifest: &Manifest) -> Parsed<Vec<u8>> {
    index::check_complete(manifest)?;
    let mut out = stock_write::write(manifest)?;
    let pickle_len = out.len();
    index::encode(manifest, &mut out);
    out.extend(((out.len() - pickle_len) as u64).to_le_bytes());
    out.extend(FORMAT_VERSION.to_le_bytes());
    out.extend(MAGIC);
    out.extend(checksum::crc(&out).to_le_bytes());
    check_len(out.len() as u64)?;
    Ok(out)
}

pub fn check_len(len: u64) -> Parsed<()> {
    match len {
        0..=MAX_LEN => Ok(()),
        _ => Err(unsupported!("metadata of {len} bytes is past the limit of 4 GiB")),
    }
}

/// Decodes dcpfast's or stock torch's metadata. In ours, the pickle is checksummed but not parsed.
pub fn decode(bytes: &[u8]) -> Parsed<Manifest> {
    let manifest = match find_index(bytes)? {
        Some(index) => index::decode(index)?,
        None => {
            let pickle = pickle::parse_with_flat(bytes, stock_chunks::CLASSES)?;
            if pickle.len != bytes.len() {
                return Err(malformed!("what follows its pickle is cut short or damaged"));
            }
            stock_read::read(&pickle)?
        }
    };
    if !manifest.has_unique_keys() {
        return Err(malformed!("it lists a key twice"));
    }
    Ok(manifest)
}

/// Lists the data files that a dcpfast metadata file of `len` bytes names, with a few calls of
/// `read(offset, len)`. Nothing is verified. Returns `None` for any other kind of file.
pub fn file_names(len: u64, read: impl Fn(u64, u64) -> Option<Vec<u8>>) -> Option<Vec<String>> {
    check_len(len).ok()?;
    let end = len.checked_sub(FOOTER_LEN as u64)?;
    let footer = Footer::parse(&read(end, FOOTER_LEN as u64)?)?;
    let start = end.checked_sub(footer.index_len).filter(|_| footer.version == FORMAT_VERSION)?;
    index::file_names(start..end, read)
}

struct Footer {
    index_len: u64,
    version: u32,
    crc: u32,
}

impl Footer {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut footer = Cursor::new(bytes);
        let (index_len, version) = (footer.u64().ok()?, footer.u32().ok()?);
        footer.array().ok().filter(|&magic| magic == MAGIC)?;
        Some(Self { index_len, version, crc: footer.u32().ok()? })
    }
}

fn find_index(bytes: &[u8]) -> Parsed<Option<&[u8]>> {
    let Some((body, footer)) = bytes.split_last_chunk::<FOOTER_LEN>() else { return Ok(None) };
    let Some(Footer { index_len, version, crc }) = Footer::parse(footer) else { return Ok(None) };
    if crc != checksum::crc(&bytes[..bytes.len() - 4]) {
        return Err(malformed!("it fails its checksum"));
    }
    if version != FORMAT_VERSION {
        return Err(unsupported!(
            "it has format version {version}, and this release reads up to {FORMAT_VERSION}. \
             Upgrade dcpfast"
        ));
    }
    let start = (body.len() as u64).checked_sub(index_len);
    let start = start.ok_or_else(|| malformed!("its index is longer than the file"))?;
    Ok(Some(&body[start as usize..]))
}
