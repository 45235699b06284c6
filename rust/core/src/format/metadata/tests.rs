use proptest::prelude::*;

use super::*;
use crate::format::{Body, FileInfo, FormatError, Origin, Properties, Record, TensorInfo};
use crate::geometry::Region;

fn sample() -> Manifest {
    let mut manifest = Manifest::default();
    let (writer, save_id) = ("0.1.0".to_owned(), "id".to_owned());
    manifest.origin = Some(Origin { writer, save_id, world_size: 2, rank: Some(1) });
    manifest.add_file(FileInfo { name: "a.distcp".to_owned(), size: Some(1 << 40) }).unwrap();
    let properties = Properties { requires_grad: true, ..Properties::plain("bfloat16") };
    let tensor = TensorInfo { properties, shape: [4, 3][..].into() };
    manifest.add_entry("größe".to_owned(), Some(tensor)).unwrap();
    for half in 0..2 {
        let row = manifest.add_row(Region { offsets: &[2 * half, 0], sizes: &[2, 3] }).unwrap();
        let body = Body::Dense { payload_at: 64, frame_crc: 5 };
        let record = Record { file: 0, offset: half << 33, length: 100, body };
        manifest.place(row, record, &[half as u32]).unwrap();
    }
    manifest.add_entry("step".to_owned(), None).unwrap();
    let row = manifest.add_row(Region::POINT).unwrap();
    let record = Record { file: 0, offset: 100, length: 9, body: Body::Opaque };
    manifest.place(row, record, &[9]).unwrap();
    manifest
}

fn with_fresh_crc(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 4);
    bytes.extend(checksum::crc(&bytes).to_le_bytes());
    bytes
}

#[test]
fn the_index_gives_back_the_manifest() {
    let (saved, loaded) = (sample(), decode(&encode(&sample()).unwrap()).unwrap());
    assert_eq!(loaded.origin, saved.origin);
    assert_eq!(loaded.files(), saved.files());
    assert_eq!(loaded.entries(), saved.entries());
    assert_eq!(loaded.coordinates(), saved.coordinates());
    assert_eq!(loaded.records(), saved.records());
    assert_eq!([0, 1, 2].map(|row| loaded.blocks(row)), [[0], [1], [9]]);
}

#[test]
fn the_pickle_alone_is_a_stock_file_that_says_the_same() {
    let (saved, loaded) = (sample(), decode(&stock_write::write(&sample()).unwrap()).unwrap());
    assert_eq!(loaded.origin, None);
    assert_eq!(loaded.entries(), saved.entries());
    assert_eq!(loaded.coordinates(), saved.coordinates());
    let as_stock = saved.records().iter().map(|&record| Record { body: Body::Stock, ..record });
    assert_eq!(loaded.records(), as_stock.collect::<Vec<_>>());
}

#[test]
fn every_flipped_bit_is_malformed() {
    let good = encode(&sample()).unwrap();
    for bit in 0..8 * good.len() {
        let mut bytes = good.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(matches!(decode(&bytes), Err(FormatError::Malformed(_))), "bit {bit}");
    }
}

#[test]
fn every_cut_is_malformed_but_the_one_that_leaves_the_pickle() {
    let good = encode(&sample()).unwrap();
    let readable: Vec<_> = (0..good.len()).filter(|&len| decode(&good[..len]).is_ok()).collect();
    assert_eq!(readable, [stock_write::write(&sample()).unwrap().len()]);
}

#[test]
fn file_names_come_from_the_head_of_the_index_and_no_damage_reads_past_the_file() {
    let names = |bytes: &[u8]| {
        file_names(bytes.len() as u64, |at, len| Some(bytes[at as usize..][..len as usize].into()))
    };
    let good = encode(&sample()).unwrap();
    let expected: Vec<_> = sample().files().iter().map(|file| file.name.clone()).collect();
    assert_eq!(names(&good).as_ref(), Some(&expected));
    assert_eq!(names(&stock_write::write(&sample()).unwrap()), None);
    for bit in 0..8 * good.len() {
        let mut bytes = good.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(names(&bytes).is_none_or(|found| found.len() == expected.len()), "bit {bit}");
    }
}

#[test]
fn a_later_format_asks_for_an_upgrade() {
    let mut bytes = encode(&sample()).unwrap();
    let version_at = bytes.len() - 16;
    bytes[version_at] = 2;
    let error = decode(&with_fresh_crc(bytes)).unwrap_err();
    assert!(matches!(error, FormatError::Unsupported(text) if text.contains("Upgrade dcpfast")));
}

#[test]
fn file_names_stay_inside_the_directory() {
    let accepts = |name: &str| {
        Manifest::default().add_file(FileInfo { name: name.to_owned(), size: None }).is_ok()
    };
    assert!(["", "/a", "..", "../a", "a/../../b", "a\0"].iter().all(|name| !accepts(name)));
    assert!(["a", "rank 0/a..b"].iter().all(|name| accepts(name)));
}

proptest! {
    #![proptest_config(crate::seeded(5_000))]

    /// Covers what a checksum cannot catch: a file that was made wrong on purpose.
    #[test]
    fn whatever_decodes_can_be_walked(
        stock: bool,
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = if stock { stock_write::write(&sample()) } else { encode(&sample()) }.unwrap();
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        let Ok(manifest) = decode(&if stock { bytes } else { with_fresh_crc(bytes) }) else {
            return Ok(());
        };
        for entry in manifest.entries() {
            manifest.coverage(entry);
            for (row, region) in manifest.regions(entry) {
                prop_assert_eq!(region.sizes.len(), entry.shape().len());
                let record = manifest.record(row);
                let checked = manifest.checked_range(entry, row, record).unwrap_or_default();
                let blocks = checksum::block_count(checked.end - checked.start);
                prop_assert_eq!(manifest.blocks(row).len(), blocks);
            }
        }
    }
}

#[test]
fn rows_are_taken_from_another_manifest_only_if_they_fit() {
    let copy_as = |shape: &[u64]| {
        let (source, mut copy) = (sample(), Manifest::default());
        let tensor = TensorInfo { properties: Properties::plain("int8"), shape: shape.into() };
        copy.add_entry("w".to_owned(), Some(tensor)).unwrap();
        copy.add_rows_of(&source, &source.entries()[0]).ok()?;
        assert_eq!(copy.records(), [Record::default(); 2]);
        assert_eq!(copy.entries()[0].rows, 0..2);
        Some(copy.coordinates() == source.coordinates())
    };
    assert_eq!([&[4, 3][..], &[8, 3], &[12]].map(copy_as), [Some(true), Some(true), None]);
}
