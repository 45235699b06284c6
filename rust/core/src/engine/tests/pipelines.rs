//! Bytes through the write and read pipelines.

use std::collections::HashSet;
use std::sync::Mutex;

use proptest::prelude::*;

use super::*;
use crate::format::checksum::BLOCK;
use crate::format::zip::{self, Verdict, check_whole};
use crate::memory::Scratch;
use crate::store::files::simulated::Op;
use crate::store::{IoMode, Options};

pub(super) fn large_save() -> Save {
    Save { shard_len: (5 << 20) + 123, ..Save::new(1, 1) }
}

fn in_mode(system: &Simulated, mode: IoMode, threads: usize) -> Job {
    Job::at(system.at_with(DIRECTORY, Options { mode: Some(mode), ..Options::default() }), threads)
}

/// Reads `len` bytes of `w` from `start`.
fn read_part(disk: &Disk, start: u64, len: u64) -> Result<(Vec<u8>, ReadStats)> {
    let job = job(&Simulated::new(disk.clone()), 2);
    let reader =
        Reader::new(&job.context, Arc::new(Checkpoint::open(&job.context, &job.folder, 0)?), true);
    let mut bytes = vec![0; len as usize];
    let target = Target::row_major(&mut bytes, &[len], 1).unwrap();
    reader.read(&[Request { row: 0, offsets: [start][..].into(), target }])?;
    reader.settle()?;
    Ok((bytes, reader.stats()))
}

fn flip_a_bit_of_block_3(disk: &mut Disk) {
    let name = disk.list(directory()).into_iter().find(|name| name.starts_with("__0_0")).unwrap();
    disk.contents(&directory().join(name))[(3 * BLOCK + BLOCK / 2) as usize] ^= 1;
}

#[test]
fn a_partial_read_takes_and_checks_only_its_blocks() {
    let mut disk = large_save().on(Disk::default());
    flip_a_bit_of_block_3(&mut disk);
    let (bytes, stats) = read_part(&disk, 4 * BLOCK + 10, 100).unwrap();
    assert_eq!(bytes, pattern(1, 4 * BLOCK + 110)[4 * BLOCK as usize + 10..]);
    assert!(stats.bytes_read < BLOCK + 4096);
    let error = read_part(&disk, 3 * BLOCK, 1).unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Corrupt, Some("w")));
}

#[test]
fn a_partial_read_of_a_stock_record_checks_all_of_it_once() {
    let mut disk = large_save().on(Disk::default());
    let metadata = disk.contents(&directory().join(names::METADATA));
    metadata.truncate(crate::format::pickle::parse(metadata).unwrap().len);
    let (bytes, stats) = read_part(&disk, 10, 100).unwrap();
    assert_eq!(bytes, pattern(1, 110)[10..]);
    assert_eq!(stats.bytes_read >> 20, 5);
    flip_a_bit_of_block_3(&mut disk);
    assert_eq!(read_part(&disk, 10, 100).unwrap_err().kind(), ErrorKind::Corrupt);
}

#[test]
fn one_thread_and_one_descriptor_read_a_stream_through_the_page_cache() {
    let threads = Arc::new(Mutex::new(HashSet::new()));
    let seen = threads.clone();
    let system = Simulated::new(large_save().on(Disk::default())).with_faults(move |_, op, _| {
        if matches!(op, Op::Read(_)) {
            seen.lock().unwrap().insert(std::thread::current().id());
        }
        None
    });
    let job = in_mode(&system, IoMode::Buffered, 4);
    let checkpoint = Arc::new(Checkpoint::open(&job.context, &job.folder, 0).unwrap());
    let (first, before) = (Reader::new(&job.context, checkpoint, true), system.ops().len());
    let len = 2 << 20;
    for (reader, start) in [(&first, 0), (&first.successor(), len)] {
        let mut bytes = vec![0; len as usize];
        let target = Target::row_major(&mut bytes, &[len], 1).unwrap();
        reader.read(&[Request { row: 0, offsets: [start][..].into(), target }]).unwrap();
        assert_eq!(bytes, pattern(1, start + len)[start as usize..]);
        assert_eq!(reader.stats().bytes_read, len);
    }
    let read = Op::Read(IoMode::Buffered);
    assert_eq!(system.ops()[before..], [Op::Open(IoMode::Buffered), read, read, read, read]);
    assert_eq!(threads.lock().unwrap().len(), 1);
}

#[test]
fn a_whole_record_from_another_save_is_caught() {
    let [mut disk, mut other] = [1, 2].map(|n| Save::new(n, 1).on(Disk::default()));
    let data = |disk: &Disk| directory().join(&disk.list(directory())[1]);
    *disk.contents(&data(&disk)) = other.contents(&data(&other)).clone();
    let job = job(&Simulated::new(disk), 1);
    let checkpoint = Arc::new(Checkpoint::open(&job.context, &job.folder, 0).unwrap());
    let error = Reader::new(&job.context, checkpoint, true).read_records(&[0]).unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Corrupt, Some("w")));
}

#[test]
fn a_box_outside_its_chunk_is_refused() {
    let disk = Save::new(1, 1).on(Disk::default());
    assert_eq!(read_part(&disk, 4999, 2).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(read_part(&disk, u64::MAX, 2).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn the_ranks_of_a_node_share_its_direct_readers_unless_told_how_many() {
    let limits = |mode| in_mode(&Simulated::new(Disk::default()), mode, 1).folder.limits();
    let counts = |context: Context| {
        (
            context.reader_count(&limits(IoMode::Direct)),
            context.reader_count(&limits(IoMode::Buffered)),
        )
    };
    assert_eq!(counts(Context::local(1)).0, 16);
    assert_eq!(counts(Context::local(1000)), (4, 4));
    assert_eq!(counts(Context::local(1).with_threads(Some(2))), (2, 2));
}

#[test]
fn readers_hold_64_mib_between_them_however_many_they_are() {
    let save = large_save();
    let system = Simulated::new(save.on(Disk::default()));
    for threads in [16, 32, 64] {
        let job = in_mode(&system, IoMode::Direct, threads);
        let checkpoint = Arc::new(Checkpoint::open(&job.context, &job.folder, 0).unwrap());
        let reader = Reader::new(&job.context, checkpoint, true);
        reader.audit(&[0]).unwrap();
        assert_eq!(reader.largest_buffer() * threads, 64 << 20);
    }
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    /// Records in pieces of any size, read back to any address.
    #[test]
    fn any_pieces_make_valid_records_and_any_box_reads_back(
        shapes in prop::collection::vec((0..1500u64, prop_oneof![1..9u64, 500..2000u64]), 1..5),
        piece_len in prop_oneof![3000..9000usize, 100_000..3_000_000usize],
        (skew, wait, direct) in (0..4096usize, any::<bool>(), any::<bool>()),
        corners in any::<[u64; 4]>(),
        threads in prop_oneof![1..4usize, Just(64)],
    ) {
        let system = Simulated::new(Disk::default());
        let mode = if direct { IoMode::Direct } else { IoMode::Buffered };
        let (job, options) = (in_mode(&system, mode, threads), Save::new(1, 1).options);
        let mut writer = RankWriter::create(&job.context, &job.folder, 0, None, FilePlan::PerThread, &options)?;
        let mut plan = Manifest::default();
        for (n, &(rows, columns)) in shapes.iter().enumerate() {
            let (key, region) = (n.to_string(), Region { offsets: &[0, 0], sizes: &[rows, columns] });
            writer.begin(Item { key: &key, content: Content::Dense { dtype: uint8(), region } })?;
            for bytes in pattern(n as u8, rows * columns).chunks(piece_len) {
                let piece = Arc::new(bytes.to_vec());
                writer.append(piece.clone(), None)?;
                writer.wait_until(|| !wait || Arc::strong_count(&piece) == 1)?;
            }
            plan.add_entry(key, Some(TensorInfo { properties: Properties::plain("uint8"), shape: region.sizes.into() }))?;
            plan.add_row(region)?;
        }
        job.commit(plan, &[writer.finish()?.0], &options)?;

        let checkpoint = Arc::new(Checkpoint::open(&job.context, &job.folder, 0)?);
        let (reader, mut scratch) = (Reader::new(&job.context, checkpoint.clone(), true), Scratch::default());
        for (row, &(rows, columns)) in shapes.iter().enumerate() {
            let record = checkpoint.manifest.record(row);
            let file = system.disk().contents(checkpoint.file(record.file).path()).clone();
            prop_assert_eq!(check_whole(&file[record.offset as usize..][..record.length as usize]), Ok(Verdict::Verified));

            let (top, left) = (corners[0] % (rows + 1), corners[1] % columns);
            let part = [top, left, corners[2] % (rows - top + 1), corners[3] % (columns - left + 1)];
            let whole = pattern(row as u8, rows * columns);
            for [top, left, height, width] in [[0, 0, rows, columns], [top, 0, part[2], columns], part] {
                let bytes = &mut scratch.get(skew + (height * width) as usize)?[skew..];
                let target = Target::row_major(bytes, &[height, width], 1).unwrap();
                reader.read(&[Request { row, offsets: [top, left][..].into(), target }])?;
                let line = |r| &whole[(r * columns + left) as usize..][..width as usize];
                prop_assert!(*bytes == (top..top + height).map(line).collect::<Vec<_>>().concat());
            }
        }
    }

    /// Records that are given in turn on several lanes, and read back by several threads at once.
    #[test]
    fn lanes_and_concurrent_reads_keep_records_apart(
        lens in prop::collection::vec(prop_oneof![1..9000u64, 1..6u64 << 20], 1..9),
        turns in prop::collection::vec(any::<usize>(), 1..30),
        (threads, per_record) in (1..5usize, any::<bool>()),
    ) {
        let (job, options) = (job(&Simulated::new(Disk::default()), threads), Save::new(1, 1).options);
        let files = if per_record { FilePlan::PerRecord } else { FilePlan::PerThread };
        let mut writer = RankWriter::create(&job.context, &job.folder, 0, None, files, &options)?;
        prop_assert!(writer.select(threads).is_err());
        let (mut plan, mut waiting) = (Manifest::default(), lens.iter().enumerate());
        let mut unwritten = vec![Vec::new(); writer.lane_count()];
        for lane in turns.iter().copied().chain(0..threads).cycle().map(|turn| turn % threads) {
            writer.select(lane)?;
            if unwritten[lane].is_empty() && let Some((n, &len)) = waiting.next() {
                let (key, region) = (n.to_string(), Region { offsets: &[0], sizes: &[len] });
                writer.begin(Item { key: &key, content: Content::Dense { dtype: uint8(), region } })?;
                plan.add_entry(key, Some(TensorInfo { properties: Properties::plain("uint8"), shape: region.sizes.into() }))?;
                plan.add_row(region)?;
                unwritten[lane] = pattern(n as u8, len).chunks(700_001).rev().map(<[u8]>::to_vec).collect();
            }
            unwritten[lane].pop().map(|bytes| writer.append(Arc::new(bytes), None)).transpose()?;
            if waiting.len() == 0 && unwritten.iter().all(Vec::is_empty) {
                break;
            }
        }
        let report = writer.finish()?.0;
        let most_files = if per_record { lens.len() } else { threads };
        prop_assert!(report.files().len() <= most_files);
        job.commit(plan, &[report], &options)?;

        let reader = Reader::new(&job.context, Arc::new(Checkpoint::open(&job.context, &job.folder, 0)?), true);
        let mut found: Vec<_> = lens.iter().map(|&len| vec![0; len as usize]).collect();
        std::thread::scope(|scope| {
            for (row, bytes) in found.iter_mut().enumerate() {
                let target = Target::row_major(bytes, &[lens[row]], 1).unwrap();
                let (request, reader) = (Request { row, offsets: [0][..].into(), target }, &reader);
                scope.spawn(move || reader.read_until(&[request], 1, Arc::new(|| false)).unwrap());
            }
        });
        prop_assert!(found.iter().zip(0..).all(|(bytes, n)| *bytes == pattern(n, bytes.len() as u64)));
    }

    /// The CRCs in the zip and the block checksums hold, wherever blocks and pieces end.
    #[test]
    fn any_storages_make_one_valid_record(
        records in prop::collection::vec(
            prop::collection::vec(prop_oneof![Just(0), 1..99u64, BLOCK - 300..BLOCK + 9, 0..5u64 << 20], 1..5),
            1..4,
        ),
        piece_len in prop_oneof![3000..9000usize, 100_000..3_000_000usize],
        direct in any::<bool>(),
        threads in prop_oneof![1..4usize, Just(64)],
    ) {
        let system = Simulated::new(Disk::default());
        let mode = if direct { IoMode::Direct } else { IoMode::Buffered };
        let (job, options) = (in_mode(&system, mode, threads), Save::new(1, 1).options);
        let mut writer = RankWriter::create(&job.context, &job.folder, 0, None, FilePlan::PerThread, &options)?;
        let (mut plan, region) = (Manifest::default(), Region { offsets: &[0], sizes: &[7] });
        for (n, lens) in records.iter().enumerate() {
            let content = Content::Storages { dtype: "float32", region, pickle: b"N.", lens };
            writer.begin(Item { key: &n.to_string(), content })?;
            for (number, &len) in lens.iter().enumerate() {
                for bytes in pattern(number as u8, len).chunks(piece_len) {
                    writer.append(Arc::new(bytes.to_vec()), None)?;
                }
            }
            plan.add_entry(n.to_string(), Some(TensorInfo { properties: Properties::plain("float32"), shape: region.sizes.into() }))?;
            plan.add_row(region)?;
        }
        job.commit(plan, &[writer.finish()?.0], &options)?;

        let checkpoint = Arc::new(Checkpoint::open(&job.context, &job.folder, 0)?);
        let reader = Reader::new(&job.context, checkpoint, true);
        for (row, lens) in records.iter().enumerate() {
            let record = reader.read_records(&[row])?.remove(0);
            prop_assert_eq!(check_whole(&record), Ok(Verdict::Verified));
            let listed = zip::list(zip::Excerpt::whole(&record))?.unwrap();
            let members = listed.iter().map(|it| {
                let (at, len) = it.header();
                it.member(&record[at as usize..][..len as usize], record.len() as u64).unwrap()
            });
            let storages = members.filter(|member| member.name.starts_with(b"data/"));
            let found: Vec<_> = storages.map(|it| &record[it.data.start as usize..it.data.end as usize]).collect();
            let expected: Vec<_> = lens.iter().enumerate().map(|(n, &len)| pattern(n as u8, len)).collect();
            prop_assert!(found == expected);
        }
    }
}
