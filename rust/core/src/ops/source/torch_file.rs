//! Opens a `torch.save` file, reading only its directory, its headers and its pickle.

use std::collections::HashMap;
use std::ops::Range;

use super::Import;
use crate::engine::{Checkpoint, Context};
use crate::format::record::{Layout, PlainRecord};
use crate::format::saved::{self, Flat, Leaf, Omitted, Outline};
use crate::format::zip::{self, Excerpt, Member};
use crate::format::{
    Body, DType, FileInfo, Parsed, Record, checksum, malformed, metadata, nesting, pickle,
    unsupported,
};
use crate::geometry::Region;
use crate::ops::some_of;
use crate::store::{Location, Object};
use crate::{Error, Result};

/// How much of the file's end is read first. It holds the zip directory of a few thousand tensors.
const FIRST_TAIL: u64 = 256 << 10;
const MAX_TAIL: u64 = 256 << 20;
/// The most bytes of tensors that an outline holds, whether they are wanted or not.
const MAX_KEPT: u64 = 16 << 20;

#[derive(Clone)]
struct Stored {
    bytes: Range<u64>,
    /// `None` if the file was saved without checksums.
    crc: Option<u32>,
}

impl Stored {
    fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    fn add_as_bytes(&self, import: &mut Import) -> Parsed<()> {
        let bytes = DType::named("uint8").ok_or_else(|| unsupported!("there is no uint8"))?;
        let layout = Layout::row_major(bytes, &[self.len()]);
        let plain = PlainRecord { layout, payload: 0..self.len(), crc: self.crc };
        import.add_tensor("a tensor".to_owned(), 0, self.bytes.start, plain)
    }

    fn read(&self, file: &dyn Object) -> Result<Vec<u8>> {
        let (Range { start, end }, crc) = (&self.bytes, self.crc);
        let bytes = file.read_vec(*start, self.len())?;
        if crc.is_some_and(|crc| crc != checksum::crc(&bytes)) {
            let problem = format!("bytes {start}..{end} fail their checksum");
            return Err(Error::corrupt(file.path(), problem));
        }
        Ok(bytes)
    }
}

/// A value that is not a plain tensor: its pickle, and the storages of the tensors within it.
pub(super) struct SavedValue {
    pickle: Vec<u8>,
    storages: Vec<Stored>,
    pub is_checked: bool,
}

impl SavedValue {
    pub fn len(&self) -> u64 {
        self.pickle.len() as u64 + self.storages.iter().map(Stored::len).sum::<u64>()
    }

    pub fn record(&self, checkpoint: &Checkpoint, row: usize) -> Result<Vec<u8>> {
        let read = |storage: &Stored| storage.read(&*checkpoint.file(0).open()?);
        let storages = self.storages.iter().map(read).collect::<Result<Vec<_>>>();
        let storages = storages.map_err(|e| e.for_key(&checkpoint.manifest.entry_of(row).key))?;
        Ok(saved::pack(&self.pickle, &storages))
    }
}

/// A zip archive that torch wrote, with its pickle read and checked.
struct Archive {
    file: Box<dyn Object>,
    info: FileInfo,
    members: HashMap<Vec<u8>, Stored>,
    pickle: Vec<u8>,
    pickled: Stored,
}

impl Archive {
    fn open(context: &Context, location: &Location, name: String) -> Result<Self> {
        let file = location.open()?;
        let blame = |cause| Error::format(file.path(), cause);
        let size = file.size()?;
        let members = read_directory(context, &*file, size)?;
        if members.contains_key(&b"constants.pkl"[..]) {
            return Err(blame(unsupported!(
                "it is a TorchScript archive. Save a state dict instead"
            )));
        }
        let byte_order = members.get(&b"byteorder"[..]).map(|it| it.read(&*file)).transpose()?;
        saved::check_byte_order(byte_order.as_deref()).map_err(blame)?;
        let pickled = members.get(&b"data.pkl"[..]).cloned();
        let pickled = pickled.ok_or_else(|| blame(unsupported!("it is a zip, but not torch's")))?;
        metadata::check_len(pickled.len()).map_err(blame)?;
        let (info, pickle) = (FileInfo { name, size: Some(size) }, pickled.read(&*file)?);
        Ok(Self { file, info, members, pickle, pickled })
    }

    fn storage(&self, name: &str, key: &str) -> Parsed<Stored> {
        let found = self.members.get(format!("data/{name}").as_bytes()).cloned();
        found.ok_or_else(|| malformed!("the bytes of {key:?} are missing"))
    }

    fn add_tensor(
        &self,
        import: &mut Import,
        key: String,
        layout: Layout,
        name: &str,
    ) -> Parsed<()> {
        let storage = self.storage(name, &key)?;
        if !layout.fits(storage.len()) {
            return Err(malformed!("{key:?} reaches past its bytes"));
        }
        let plain = PlainRecord { layout, payload: 0..storage.len(), crc: storage.crc };
        import.add_tensor(key, 0, storage.bytes.start, plain)
    }
}

/// A `torch.save` file, opened for a process that has torch.
pub struct TorchFile {
    /// A `torch.save` archive of the [outline](saved::Outline), every byte of which was checked.
    /// torch unpickles it, and the core reads the plain tensors, each only if it is wanted.
    /// `None` if the file has no outline, so that torch must unpickle the file itself.
    pub outline: Option<Vec<u8>>,
    /// An entry for each tensor that the outline omits, in the same order. With no outline, an
    /// entry for the bytes of each storage.
    pub tensors: Checkpoint,
    /// The length and the CRC of each storage. `None` if the file was saved without checksums.
    pub checksums: Option<Vec<(u64, u32)>>,
}

impl TorchFile {
    pub fn open(context: &Context, location: &Location) -> Result<Self> {
        let blame = |cause| Error::format(location.path(), cause);
        let name = location.path().file_name().unwrap_or_default();
        let archive = Archive::open(context, location, name.to_string_lossy().into())?;
        let storages = archive.members.iter().filter(|(name, _)| name.starts_with(b"data/"));
        let mut storages: Vec<_> = storages.map(|(_, stored)| stored).collect();
        storages.sort_unstable_by_key(|stored| stored.bytes.start);
        let mut import = Import::default();
        import.manifest.add_file(archive.info.clone()).map_err(blame)?;

        let pickle = pickle::parse(&archive.pickle).ok();
        let outline = pickle.as_ref().and_then(saved::outline).filter(|outline| {
            let kept = outline.storages.iter().map(|name| archive.storage(name, ""));
            kept.map(|stored| stored.map_or(0, |it| it.len())).sum::<u64>() <= MAX_KEPT
        });
        let outline = match outline {
            Some(Outline { pickle, storages, omitted }) => {
                for Omitted { key, layout, storage } in omitted {
                    archive.add_tensor(&mut import, key, layout, storage).map_err(blame)?;
                }
                let kept = context.map(&storages, |name| {
                    archive.storage(name, "a value").map_err(blame)?.read(&*archive.file)
                })?;
                Some(saved::pack(&pickle, &kept))
            }
            None => {
                storages.iter().try_for_each(|it| it.add_as_bytes(&mut import)).map_err(blame)?;
                None
            }
        };
        let sums: Vec<_> = storages.iter().map(|it| (it.len(), it.crc.unwrap_or(0))).collect();
        let crcs: Vec<_> = sums.iter().flat_map(|(_, crc)| crc.to_le_bytes()).collect();
        let mut tensors = import.checkpoint(location.parent());
        tensors.fingerprint =
            format!("file/{:08x}", checksum::crc_of_parts([&crcs, &archive.pickle[..]]));
        tensors.sole_file = name.to_str().is_none().then(|| location.clone());
        Ok(Self { outline, tensors, checksums: archive.pickled.crc.map(|_| sums) })
    }
}

pub(super) fn open(context: &Context, location: &Location, name: String) -> Result<Import> {
    let archive = Archive::open(context, location, name)?;
    import(&archive).map_err(|cause| Error::format(location.path(), cause))
}

fn read_directory(
    context: &Context,
    file: &dyn Object,
    len: u64,
) -> Result<HashMap<Vec<u8>, Stored>> {
    let blame = |cause| Error::format(file.path(), cause);
    let read_tail = |wanted: u64| file.read_vec(len - wanted.min(len), wanted.min(len));
    let lost = || blame(malformed!("its zip end records are not at its end"));
    let mut tail = read_tail(FIRST_TAIL)?;
    let directory = zip::find_directory(Excerpt { head: &[], tail: &tail, len }).map_err(blame)?;
    match len - directory.ok_or_else(lost)?.at {
        ..=FIRST_TAIL => {}
        needed @ ..=MAX_TAIL => tail = read_tail(needed)?,
        _ => {
            return Err(blame(unsupported!(
                "its zip directory is past the limit of {MAX_TAIL} bytes"
            )));
        }
    }
    let listed =
        zip::list(Excerpt { head: &[], tail: &tail, len }).map_err(blame)?.ok_or_else(lost)?;
    let mut members = context.map(&listed, |entry| {
        let (at, header_len) = entry.header();
        let header = file.read_vec(at.min(len), header_len.min(len.saturating_sub(at)))?;
        entry.member(&header, len).map_err(blame)
    })?;
    if members.iter().any(|member| member.compressed) {
        return Err(blame(unsupported!("it has been compressed. Save it again with torch")));
    }
    zip::check_distinct(&mut members).map_err(blame)?;
    let has_checksums = members.iter().any(|member| member.crc != 0);
    let stored = |Member { name, data, crc, .. }| {
        (name.to_vec(), Stored { bytes: data, crc: has_checksums.then_some(crc) })
    };
    Ok(members.into_iter().map(stored).collect())
}

fn import(archive: &Archive) -> Parsed<Import> {
    let (pickle, pickled) = (pickle::parse(&archive.pickle)?, &archive.pickled);
    let Flat { leaves, numbered, decorated } = saved::flatten(&pickle)?;
    let mut import = Import::default();
    let file = import.manifest.add_file(archive.info.clone())?;
    let paths = leaves.iter().map(|(path, _)| &path[..]);
    import.manifest.attributes = nesting::new_attributes(paths, &Default::default());
    let mut holders = Vec::new();
    for (path, leaf) in leaves {
        let key = nesting::flat_key(&path);
        match leaf {
            Leaf::Tensor { layout, storage, .. } => {
                archive.add_tensor(&mut import, key, layout, storage)?;
            }
            Leaf::Value(pickle, names) => {
                let storages: Vec<_> = names
                    .into_iter()
                    .map(|name| archive.storage(name, &key))
                    .collect::<Parsed<_>>()?;
                holders.extend((!storages.is_empty()).then(|| key.clone()));
                import.manifest.add_entry(key, None)?;
                let row = import.manifest.add_row(Region::POINT)?;
                let (offset, length) = (pickled.bytes.start, pickled.len());
                import.manifest.place(
                    row,
                    Record { file, offset, length, body: Body::Stock },
                    &[],
                )?;
                let is_checked = pickled.crc.is_some();
                import.values.insert(row, SavedValue { pickle, storages, is_checked });
            }
        }
    }
    if !import.manifest.has_unique_keys() {
        return Err(unsupported!("two of its nested keys flatten to the same one"));
    }
    for (keys, what) in [
        (numbered, "numbers that were keys of dicts are now text, in"),
        (decorated, "dicts lose their class and attributes (such as _metadata), at"),
        (holders, "tensors that are not plain, or lie in tuples or objects, stay whole, in"),
    ] {
        import.notes.extend((!keys.is_empty()).then(|| format!("{what} {}", some_of(&keys))));
    }
    Ok(import)
}
