//! What a commit refuses, waits for and removes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;

use super::*;
use crate::storage::simulated::{Fault, Op};
use crate::storage::{Access, IoMode, Storage};

fn fresh() -> (Simulated, Context) {
    let storage = Simulated::new(Disk::default());
    let context = context(&storage, 2);
    (storage, context)
}

#[test]
fn a_planned_chunk_that_no_rank_wrote_is_refused() {
    let ((storage, context), save) = (fresh(), Save::new(1, 2));
    let report = save.write(&context, 0).unwrap();
    let error =
        commit(&context, directory(), save.plan(0..2), &[report], &save.options).unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Incomplete, Some("w")));
    assert_eq!(storage.disk().list(directory()), [""; 0]);
}

#[test]
fn a_plan_with_a_hole_is_refused() {
    let ((_, context), save) = (fresh(), Save::new(1, 2));
    let report = save.write(&context, 0).unwrap();
    let error =
        commit(&context, directory(), save.plan(0..1), &[report], &save.options).unwrap_err();
    assert!(error.to_string().contains("5000 of the 10000 elements"), "{error}");
}

/// Storage on which rank 1's file cannot be opened for reading the first `looks` times.
fn hiding_rank_1(storage: &Simulated, looks: usize) -> Simulated {
    let seen = AtomicUsize::new(0);
    storage.with_faults(move |_, op, path| {
        let hidden = op == Op::Open(IoMode::Buffered) && path.to_str().unwrap().contains("__1_");
        (hidden && seen.fetch_add(1, Relaxed) < looks).then_some(Fault::Fail(Errno::NOENT))
    })
}

#[test]
fn files_are_waited_for_unless_they_are_meant_to_be_elsewhere() {
    let commit_with = |looks, seconds, shared_filesystem| {
        let ((storage, writing), mut save) = (fresh(), Save::new(1, 2));
        save.options.visibility_timeout = Some(Duration::from_secs(seconds));
        save.options.shared_filesystem = shared_filesystem;
        let reports = [0, 1].map(|rank| save.write(&writing, rank).unwrap());
        let coordinator = context(&hiding_rank_1(&storage, looks), 1);
        let outcome = commit(&coordinator, directory(), save.plan(0..2), &reports, &save.options);
        (outcome.err().map(|error| error.kind()), found(&storage.disk()))
    };
    assert_eq!(commit_with(3, 600, true), (None, Found::Whole(1)));
    assert_eq!(commit_with(usize::MAX, 0, true), (Some(ErrorKind::Incomplete), Found::Nothing));
    assert_eq!(commit_with(usize::MAX, 0, false), (None, Found::Whole(1)));
}

#[test]
fn saves_that_cannot_replace_atomically_refuse_to() {
    let storage = Simulated::new(Save::new(1, 1).on(Disk::default()));
    let context = context(&storage, 1);
    let [mut keeping, mut node_local] = [2, 3].map(|generation| Save::new(generation, 1));
    keeping.options.overwrite = false;
    node_local.options.shared_filesystem = false;
    let outcomes =
        [keeping.run(&context), node_local.run(&context), Save::new(4, 1).run_alone(&context, 0)];
    assert_eq!(outcomes.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Exists; 3]);
    assert_eq!(found(&storage.disk()), Found::Whole(1));
}

#[test]
fn of_two_racing_saves_that_may_not_overwrite_one_loses() {
    let ((storage, other), mut save) = (fresh(), Save::new(1, 1));
    save.options.overwrite = false;
    let overtaken = storage.with_faults(move |_, op, _| {
        (op == Op::Publish).then(|| Save::new(2, 1).run(&other).unwrap());
        None
    });
    assert_eq!(save.run(&context(&overtaken, 1)).unwrap_err().kind(), ErrorKind::Exists);
    assert_eq!(found(&storage.disk()), Found::Whole(2));
    assert_eq!(storage.disk().list(directory()).len(), 2);
}

#[test]
fn a_rank_cannot_complete_the_remains_of_another_rank_local_save() {
    let (_, context) = fresh();
    Save::new(1, 2).run_alone(&context, 0).unwrap();
    assert_eq!(Save::new(2, 2).run_alone(&context, 1).unwrap_err().kind(), ErrorKind::Exists);
}

#[test]
fn parts_of_two_rank_local_saves_do_not_load() {
    let (storage, other) = fresh();
    let racing = storage.with_faults(move |_, op, _| {
        (op == Op::Publish).then(|| Save::new(2, 2).run_alone(&other, 1).unwrap());
        None
    });
    Save::new(1, 2).run_alone(&context(&racing, 1), 0).unwrap();
    assert_eq!(found(&storage.disk()), Found::Broken(ErrorKind::Corrupt));
}

#[test]
fn strays_go_when_a_day_old_and_other_files_stay() {
    let (storage, writing) = fresh();
    let stray = Save::new(1, 1).write(&writing, 0).unwrap().files()[0].name.clone();
    for name in ["meta.pt", "__0_0.distcp"] {
        storage.open(&directory().join(name), Access::Create, IoMode::Buffered).unwrap();
    }
    let mut disk = storage.disk();
    for (hours, stays) in [(23, true), (25, false)] {
        disk.uptime = Duration::from_secs(hours * 3600);
        disk = Save::new(2, 1).on(disk);
        let names = disk.list(directory());
        assert_eq!(names.contains(&stray), stays);
        assert_eq!(names.len(), 4 + usize::from(stays), "{names:?}");
    }
}

#[test]
fn a_damaged_checkpoint_can_be_overwritten() {
    let mut disk = Save::new(1, 1).on(Disk::default());
    disk.contents(&directory().join(names::METADATA)).truncate(9);
    assert_eq!(found(&Save::new(2, 1).on(disk)), Found::Whole(2));
}

#[test]
fn an_interrupt_before_the_rename_keeps_the_old_checkpoint() {
    let old = Save::new(1, 1).on(Disk::default());
    let storage = Simulated::new(old.clone());
    let context = Context { should_stop: Arc::new(|| true), ..context(&storage, 2) };
    assert_eq!(Save::new(2, 1).run(&context).unwrap_err().kind(), ErrorKind::Interrupted);
    assert_eq!(storage.disk().list(directory()), old.list(directory()));
}
