//! File systems that misbehave as those of clusters do. `tests/test_file_systems.py` has the cases
//! that a real one can be made to show.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;

use super::pipelines::large_save;
use super::*;
use crate::storage::IoMode;
use crate::storage::simulated::{Fault, Op};

#[track_caller]
fn assert_round_trip(script: impl Fn(usize, Op, &Path) -> Option<Fault> + Send + Sync + 'static) {
    let context = context(&Simulated::new(Disk::default()).with_faults(script), 3);
    large_save().run(&context).unwrap();
    assert_eq!(load(&context).unwrap(), 1);
}

#[test]
fn direct_io_refused_at_open() {
    assert_round_trip(|_, op, _| {
        (op == Op::Open(IoMode::Direct)).then_some(Fault::Fail(Errno::INVAL))
    });
}

#[test]
fn direct_io_refused_at_the_first_transfer() {
    let is_direct = |op| matches!(op, Op::Read(IoMode::Direct) | Op::Write(IoMode::Direct));
    assert_round_trip(move |_, op, _| is_direct(op).then_some(Fault::Fail(Errno::INVAL)));
}

#[test]
fn short_and_interrupted_transfers() {
    assert_round_trip(|n, op, _| {
        let fault = [Fault::Short(8192), Fault::Short(100_001), Fault::Fail(Errno::INTR)][n % 3];
        matches!(op, Op::Read(_) | Op::Write(_)).then_some(fault)
    });
}

#[test]
fn a_file_system_without_sync() {
    let is_sync = |op| matches!(op, Op::SyncFile | Op::SyncDirectory);
    assert_round_trip(move |_, op, _| is_sync(op).then_some(Fault::Fail(Errno::INVAL)));
}

/// The error of a save over a checkpoint, which it must leave as it was.
#[track_caller]
fn refusal(code: Errno, fails: impl Fn(Op, &str) -> bool + Send + Sync + 'static) -> String {
    let old = Save::new(1, 1).on(Disk::default());
    let storage = Simulated::new(old.clone()).with_faults(move |_, op, path| {
        fails(op, path.to_str().unwrap()).then_some(Fault::Fail(code))
    });
    let error = Save::new(2, 1).run(&context(&storage, 2)).unwrap_err();
    assert_eq!(error.os_code(), Some(code.raw_os_error()));
    assert_eq!(storage.disk().list(directory()), old.list(directory()));
    assert_eq!(found(&storage.disk()), Found::Whole(1));
    error.to_string()
}

#[test]
fn a_sync_that_fails_is_fatal() {
    for name in [".distcp", ".tmp", DIRECTORY] {
        let is_sync = |op| matches!(op, Op::SyncFile | Op::SyncDirectory);
        let message = refusal(Errno::IO, move |op, path| is_sync(op) && path.ends_with(name));
        assert!(message.contains(&format!("{name}: cannot sync it")), "{message}");
    }
}

#[test]
fn no_space_or_quota_for_the_metadata() {
    // NFS and delayed allocation say so only at the sync.
    for step in [Op::Open(IoMode::Buffered), Op::Write(IoMode::Buffered), Op::SyncFile] {
        for code in [Errno::NOSPC, Errno::DQUOT] {
            let message = refusal(code, move |op, path| op == step && path.ends_with(".tmp"));
            assert!(message.contains(".metadata.") && message.contains("Free some"), "{message}");
        }
    }
}

#[test]
fn a_mount_with_no_rename() {
    for code in [Errno::NOSYS, Errno::NOTSUP, Errno::XDEV] {
        assert!(refusal(code, |op, _| op == Op::Publish).contains("has no atomic rename"));
    }
}

#[test]
fn a_mount_with_no_writes_at_an_offset() {
    for code in [Errno::INVAL, Errno::NOTSUP, Errno::SPIPE] {
        let message = refusal(code, |op, _| matches!(op, Op::Write(_)));
        assert!(message.contains("no writes at an offset"), "{message}");
    }
}

#[test]
fn a_reader_on_another_host_gets_past_names_that_were_cached_as_absent() {
    for name in [names::METADATA, ".distcp"] {
        let listed = AtomicBool::new(false);
        let storage = Simulated::new(Save::new(1, 2).on(Disk::default())).remote();
        let storage = storage.with_faults(move |_, op, path| {
            let is_fresh = listed.fetch_or(op == Op::List, Relaxed);
            (!is_fresh && path.to_str().unwrap().ends_with(name))
                .then_some(Fault::Fail(Errno::NOENT))
        });
        assert_eq!(load(&context(&storage, 2)).unwrap(), 1);
    }
}

#[test]
fn a_reader_waits_a_moment_for_data_files_on_a_network_only() {
    let local = Simulated::new(Save::new(1, 1).on(Disk::default()));
    let load_after = |storage: &Simulated, looks: usize| {
        let seen = AtomicUsize::new(0);
        let late = storage.with_faults(move |_, _, path| {
            let hidden = path.extension().is_some_and(|extension| extension == "distcp");
            (hidden && seen.fetch_add(1, Relaxed) < looks).then_some(Fault::Fail(Errno::NOENT))
        });
        load(&context(&late, 1)).map_err(|error| error.kind())
    };
    assert_eq!(load_after(&local, 1), Err(ErrorKind::Incomplete));
    assert_eq!(load_after(&local.clone().remote(), 2), Ok(1));
    assert_eq!(load_after(&local.remote(), usize::MAX), Err(ErrorKind::Incomplete));
}

/// With more files than stay open, each request has a handle of its own.
#[test]
fn on_a_network_no_handle_is_closed_before_its_writes_are_synced() {
    let storage = Simulated::new(Disk::default()).remote();
    let mut writer = Writer::create(&context(&storage, 1), directory(), true).unwrap();
    let files: Vec<_> =
        (0..=Context::MAX_THREADS).map(|n| writer.open_file(n.to_string())).collect();
    let (file, piece) = (files[Context::MAX_THREADS], Arc::new(vec![7; 8192]));
    writer.begin(file, Item { key: "", content: Content::Value { len: 1 << 20 } }).unwrap();
    writer.append(file, piece.clone()).unwrap();
    writer.wait_until(|| Arc::strong_count(&piece) == 1).unwrap();
    drop(writer);
    let is_write_then_sync = |ops: &[Op]| ops == [Op::Write(IoMode::Buffered), Op::SyncFile];
    assert!(storage.ops().windows(2).any(is_write_then_sync), "{:?}", storage.ops());
}
