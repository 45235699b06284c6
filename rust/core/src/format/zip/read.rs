//! Finds and checks the entries of a zip, given all of it or only its two ends.

use std::ops::Range;

use super::*;
use crate::format::cursor::Cursor;
use crate::format::{Parsed, checksum, malformed};

const ENCRYPTED_OR_PATCHED: u16 = 0x2061;
const FOLDER: u32 = 0x10;

/// The first and the last bytes of something `len` bytes long.
#[derive(Clone, Copy)]
pub struct Excerpt<'a> {
    pub head: &'a [u8],
    pub tail: &'a [u8],
    pub len: u64,
}

impl<'a> Excerpt<'a> {
    pub fn whole(bytes: &'a [u8]) -> Self {
        Self { head: bytes, tail: &[], len: bytes.len() as u64 }
    }

    /// `None` if the range lies outside the excerpt.
    fn get(&self, range: Range<u64>) -> Option<&'a [u8]> {
        let within = |bytes: &'a [u8], at: u64| {
            let start = usize::try_from(range.start.checked_sub(at)?).ok()?;
            bytes.get(start..usize::try_from(range.end.checked_sub(at)?).ok()?)
        };
        within(self.head, 0)
            .or_else(|| within(self.tail, self.len.checked_sub(self.tail.len() as u64)?))
    }

    /// `Ok(None)` for a valid range that lies outside the excerpt.
    fn field(&self, at: u64, len: u64) -> Parsed<Option<Cursor<'a>>> {
        Ok(self.get(at..end_within(at, len, self.len)?).map(Cursor::new))
    }
}

pub struct Member<'a> {
    /// Without the folder that torch puts every entry in.
    pub name: &'a [u8],
    pub data: Range<u64>,
    pub crc: u32,
    pub compressed: bool,
}

/// An entry as the directory lists it. Where its bytes start, only its own header says.
pub struct Listed<'a> {
    path: &'a [u8],
    header_at: u64,
    len: u64,
    crc: u32,
    compressed: bool,
}

impl<'a> Listed<'a> {
    /// The offset and the length of what [`Self::member`] needs.
    pub fn header(&self) -> (u64, u64) {
        (self.header_at, LOCAL_HEADER_LEN + self.path.len() as u64)
    }

    /// Finds its bytes in an archive of `archive_len` bytes.
    pub fn member(&self, header: &[u8], archive_len: u64) -> Parsed<Member<'a>> {
        let (at, len) = self.header();
        let mut header = Cursor::new(header);
        expect(&mut header, LOCAL_HEADER, "entry header")?;
        header.take(22)?;
        let (name_len, padding) = (header.u16()?, header.u16()?);
        if usize::from(name_len) != self.path.len() || header.rest() != self.path {
            return Err(malformed!("its zip directory and an entry's header disagree"));
        }
        let start = at.saturating_add(len + u64::from(padding));
        Ok(Member {
            name: self.path.splitn(2, |&byte| byte == b'/').last().unwrap_or(self.path),
            data: start..end_within(start, self.len, archive_len)?,
            crc: self.crc,
            compressed: self.compressed,
        })
    }
}

/// Refuses entries that share bytes, or a name: another reader might take the other one. It leaves
/// them in the order of their names.
pub fn check_distinct(members: &mut [Member]) -> Parsed<()> {
    members.sort_unstable_by_key(|member| (member.data.start, member.data.end));
    if members.windows(2).any(|pair| pair[0].data.end > pair[1].data.start) {
        return Err(malformed!("its zip entries overlap"));
    }
    members.sort_unstable_by_key(|member| member.name);
    if members.windows(2).any(|pair| pair[0].name == pair[1].name) {
        return Err(malformed!("its zip directory lists a name twice"));
    }
    Ok(())
}

fn end_within(at: u64, len: u64, archive_len: u64) -> Parsed<u64> {
    let end = at.checked_add(len).filter(|&end| end <= archive_len);
    end.ok_or_else(|| malformed!("its zip directory points outside the record"))
}

pub struct Archive<'a> {
    source: Excerpt<'a>,
    /// In the order of their names.
    members: Vec<Member<'a>>,
}

/// Returns `Ok(None)` from the caller when the bytes wanted are not in the excerpt.
macro_rules! in_excerpt {
    ($lookup:expr) => {
        match $lookup? {
            Some(found) => found,
            None => return Ok(None),
        }
    };
}

/// The directory alone. `None` if it lies outside the excerpt.
pub fn list(source: Excerpt<'_>) -> Parsed<Option<Vec<Listed<'_>>>> {
    let Directory { count, at, len } = in_excerpt!(find_directory(source));
    let mut directory = in_excerpt!(source.field(at, len));
    let listed = (0..count).map(|_| listed(&mut directory)).collect::<Parsed<_>>()?;
    if !directory.rest().is_empty() {
        return Err(malformed!("its zip directory has more entries than it says"));
    }
    Ok(Some(listed))
}

impl<'a> Archive<'a> {
    /// `None` if the directory or a header lies outside the excerpt.
    pub fn parse(source: Excerpt<'a>) -> Parsed<Option<Self>> {
        let mut members = Vec::new();
        for entry in in_excerpt!(list(source)) {
            let (at, len) = entry.header();
            members.push(entry.member(in_excerpt!(source.field(at, len)).rest(), source.len)?);
        }
        check_distinct(&mut members)?;
        Ok(Some(Self { source, members }))
    }

    pub fn find(&self, name: &[u8]) -> Option<&Member<'a>> {
        self.members.get(self.members.binary_search_by_key(&name, |member| member.name).ok()?)
    }

    /// `None` if the entry is compressed or lies outside the excerpt.
    pub fn bytes(&self, member: &Member) -> Option<&'a [u8]> {
        self.source.get(member.data.clone()).filter(|_| !member.compressed)
    }

    pub fn is_stored(&self) -> bool {
        self.members.iter().all(|member| !member.compressed)
    }

    /// False for an archive saved under `set_crc32_options(False)`.
    pub fn has_checksums(&self) -> bool {
        self.members.iter().any(|member| member.crc != 0)
    }

    /// Checks an entry against its CRC, if its bytes are at hand.
    pub fn check(&self, member: &Member) -> Parsed<()> {
        match self.bytes(member) {
            Some(bytes) if checksum::crc(bytes) != member.crc => {
                Err(malformed!("its entry {} fails its checksum", member.name.escape_ascii()))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Verified,
    /// There is no checksum to compare with.
    Unverifiable,
}

/// Checks bytes that are usually a `torch.save` archive, though a planner may store anything.
pub fn check_whole(bytes: &[u8]) -> Parsed<Verdict> {
    let end = bytes.len().checked_sub(END_LEN as usize).map(|at| &bytes[at..]);
    let starts_as_zip = bytes.starts_with(&LOCAL_HEADER.to_le_bytes());
    if !starts_as_zip && !end.is_some_and(|end| end.starts_with(&END.to_le_bytes())) {
        return Ok(Verdict::Unverifiable);
    }
    match Archive::parse(Excerpt::whole(bytes))? {
        Some(archive) if archive.has_checksums() => {
            archive.members.iter().try_for_each(|member| archive.check(member))?;
            // torch compresses nothing, so one compressed entry among stored ones is damage.
            match archive.members.iter().filter(|member| member.compressed).count() {
                0 => Ok(Verdict::Verified),
                all if all == archive.members.len() => Ok(Verdict::Unverifiable),
                _ => Err(malformed!("one of its zip entries claims to be compressed")),
            }
        }
        _ => Ok(Verdict::Unverifiable),
    }
}

fn expect(cursor: &mut Cursor, signature: u32, what: &str) -> Parsed<()> {
    if cursor.u32()? == signature { Ok(()) } else { Err(malformed!("its zip {what} is missing")) }
}

/// What the end records say.
pub struct Directory {
    count: u64,
    pub at: u64,
    len: u64,
}

/// `None` if the end records lie outside the excerpt.
pub fn find_directory(source: Excerpt) -> Parsed<Option<Directory>> {
    let end_at = source.len.saturating_sub(END_LEN);
    let mut end = in_excerpt!(source.field(end_at, END_LEN));
    expect(&mut end, END, "end record")?;
    end.take(6)?;
    let (mut count, mut len, mut at) = (end.u16()?.into(), end.u32()?.into(), end.u32()?.into());
    if let Some(locator_at) = end_at.checked_sub(END64_LOCATOR_LEN) {
        let mut locator = in_excerpt!(source.field(locator_at, END64_LOCATOR_LEN));
        if locator.u32()? == END64_LOCATOR {
            locator.u32()?;
            let mut end = in_excerpt!(source.field(locator.u64()?, END64_LEN));
            expect(&mut end, END64, "zip64 end record")?;
            end.take(28)?;
            (count, len, at) = (end.u64()?, end.u64()?, end.u64()?);
        }
    }
    end_within(at, len, source.len)?;
    Ok(Some(Directory { count, at, len }))
}

fn listed<'a>(directory: &mut Cursor<'a>) -> Parsed<Listed<'a>> {
    expect(directory, CENTRAL_HEADER, "directory entry")?;
    directory.take(4)?;
    let flags = directory.u16()?;
    let compressed = directory.u16()? != 0;
    directory.take(4)?;
    let (crc, stored_len, full_len) = (directory.u32()?, directory.u32()?, directory.u32()?);
    let (name_len, extra_len, comment_len) = (directory.u16()?, directory.u16()?, directory.u16()?);
    let (disk, _, attributes) = (directory.u16()?, directory.u16()?, directory.u32()?);
    let header_at = directory.u32()?;
    let path = directory.take(name_len.into())?;
    // No checksum covers these, and torch reads nothing from what it takes for a folder.
    let claims_folder = attributes & FOLDER != 0 && !path.ends_with(b"/");
    if claims_folder || flags & ENCRYPTED_OR_PATCHED != 0 || disk != 0 {
        return Err(malformed!("its zip directory has impossible flags"));
    }
    let extra = directory.take(extra_len.into())?;
    directory.take(comment_len.into())?;
    let [full_len, len, header_at] = widen([full_len, stored_len, header_at], extra)?;
    if !compressed && len != full_len {
        return Err(malformed!("its zip directory gives an entry two lengths"));
    }
    Ok(Listed { path, header_at, len, crc, compressed })
}

/// Replaces each overflowed field by the next value of the zip64 extra field.
fn widen(fields: [u32; 3], extra: &[u8]) -> Parsed<[u64; 3]> {
    let mut wide = fields.map(u64::from);
    if fields.contains(&OVERFLOW) {
        let mut extra = Cursor::new(extra);
        let mut values = loop {
            let (id, len) = (extra.u16()?, extra.u16()?);
            let body = extra.take(len.into())?;
            if id == ZIP64_EXTRA {
                break Cursor::new(body);
            }
        };
        for field in wide.iter_mut().filter(|field| **field == u64::from(OVERFLOW)) {
            *field = values.u64()?;
        }
    }
    Ok(wide)
}
