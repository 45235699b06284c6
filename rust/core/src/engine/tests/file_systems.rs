//! File systems that misbehave as those of clusters do. `tests/plugin/test_file_systems.py` has the cases
//! that a real one can be made to show.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;

use super::pipelines::large_save;
use super::*;
use crate::store::IoMode;
use crate::store::files::MAX_OPEN_FILES;
use crate::store::files::simulated::{Fault, Op};

#[track_caller]
fn assert_round_trip(script: impl Fn(usize, Op, &Path) -> Option<Fault> + Send + Sync + 'static) {
    let job = job(&Simulated::new(Disk::default()).with_faults(script), 3);
    large_save().run(&job).unwrap();
    assert_eq!(load(&job).unwrap(), 1);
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
    let system = Simulated::new(old.clone()).with_faults(move |_, op, path| {
        fails(op, path.to_str().unwrap()).then_some(Fault::Fail(code))
    });
    let error = Save::new(2, 1).run(&job(&system, 2)).unwrap_err();
    assert_eq!(error.os_code(), Some(code.raw_os_error()));
    assert_eq!(system.disk().list(directory()), old.list(directory()));
    assert_eq!(found(&system.disk()), Found::Whole(1));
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
fn a_mount_with_no_rename_takes_a_first_save_and_refuses_an_overwrite() {
    for code in [Errno::NOSYS, Errno::NOTSUP, Errno::XDEV] {
        let no_rename = move |_, op, _: &Path| (op == Op::Rename).then_some(Fault::Fail(code));
        let system = Simulated::new(Disk::default()).with_faults(no_rename);
        Save::new(1, 1).run(&job(&system, 2)).unwrap();
        let first = system.disk().list(directory());

        let error = Save::new(2, 1).run(&job(&system, 2)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exists);
        assert!(error.to_string().contains("rename"), "{error}");
        assert_eq!(system.disk().list(directory()), first);
        assert_eq!(found(&system.disk()), Found::Whole(1));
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
        let system = Simulated::new(Save::new(1, 2).on(Disk::default())).remote();
        let system = system.with_faults(move |_, op, path| {
            let is_fresh = listed.fetch_or(op == Op::List, Relaxed);
            (!is_fresh && path.to_str().unwrap().ends_with(name))
                .then_some(Fault::Fail(Errno::NOENT))
        });
        assert_eq!(load(&job(&system, 2)).unwrap(), 1);
    }
}

#[test]
fn a_reader_waits_a_moment_for_data_files_on_a_network_only() {
    let local = Simulated::new(Save::new(1, 1).on(Disk::default()));
    let load_after = |system: &Simulated, looks: usize| {
        let seen = AtomicUsize::new(0);
        let late = system.with_faults(move |_, _, path| {
            let hidden = path.extension().is_some_and(|extension| extension == "distcp");
            (hidden && seen.fetch_add(1, Relaxed) < looks).then_some(Fault::Fail(Errno::NOENT))
        });
        load(&job(&late, 1)).map_err(|error| error.kind())
    };
    assert_eq!(load_after(&local, 1), Err(ErrorKind::Incomplete));
    assert_eq!(load_after(&local.clone().remote(), 2), Ok(1));
    assert_eq!(load_after(&local.remote(), usize::MAX), Err(ErrorKind::Incomplete));
}

#[test]
fn an_error_that_only_a_close_reports_is_fatal() {
    for name in [".distcp", ".tmp"] {
        let message =
            refusal(Errno::DQUOT, move |op, path| op == Op::Close && path.ends_with(name));
        assert!(message.contains(&format!("{name}: cannot finish writing it")), "{message}");
    }
}

/// With more files than stay open, each part has a descriptor of its own. NFS reports a failed
/// write only once, so an error that its close drops is not seen by the later sync.
#[test]
fn the_close_after_each_part_is_checked_too() {
    let last = MAX_OPEN_FILES.to_string();
    let system = Simulated::new(Disk::default()).remote().with_faults(move |_, op, path| {
        (op == Op::Close && path.ends_with(&last)).then_some(Fault::Fail(Errno::DQUOT))
    });
    let uploads = system.at(DIRECTORY).begin_uploads().unwrap();
    let write = |number: usize| {
        uploads.create(&number.to_string()).write_part(0, &[&[7; 8192]], &mut Default::default())
    };
    (0..MAX_OPEN_FILES).try_for_each(write).unwrap();
    assert_eq!(write(MAX_OPEN_FILES).unwrap_err().os_code(), Some(Errno::DQUOT.raw_os_error()));
}
