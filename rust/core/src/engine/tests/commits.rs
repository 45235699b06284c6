//! What a commit refuses, waits for and removes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;

use super::*;
use crate::store::files::simulated::{Fault, Op};
use crate::store::{IoMode, PutMode};

fn fresh() -> (Simulated, Job) {
    let system = Simulated::new(Disk::default());
    let job = job(&system, 2);
    (system, job)
}

#[test]
fn a_planned_chunk_that_no_rank_wrote_is_refused() {
    let ((system, job), save) = (fresh(), Save::new(1, 2));
    let report = save.write(&job, 0).unwrap();
    let error = job.commit(save.plan(0..2), &[report], &save.options).unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Incomplete, Some("w")));
    assert_eq!(system.disk().list(directory()), [""; 0]);
}

#[test]
fn a_plan_with_a_hole_is_refused() {
    let ((_, job), save) = (fresh(), Save::new(1, 2));
    let report = save.write(&job, 0).unwrap();
    let error = job.commit(save.plan(0..1), &[report], &save.options).unwrap_err();
    assert!(error.to_string().contains("5000 of the 10000 elements"), "{error}");
}

/// Storage on which rank 1's file cannot be opened for reading the first `looks` times.
fn hiding_rank_1(system: &Simulated, looks: usize) -> Simulated {
    let seen = AtomicUsize::new(0);
    system.with_faults(move |_, op, path| {
        let hidden = op == Op::Open(IoMode::Buffered) && path.to_str().unwrap().contains("__1_");
        (hidden && seen.fetch_add(1, Relaxed) < looks).then_some(Fault::Fail(Errno::NOENT))
    })
}

#[test]
fn files_are_waited_for_unless_they_are_meant_to_be_elsewhere() {
    let commit_with = |looks, seconds, shared_filesystem| {
        let ((system, writing), mut save) = (fresh(), Save::new(1, 2));
        save.options.visibility_timeout = Some(Duration::from_secs(seconds));
        save.options.shared_filesystem = shared_filesystem;
        let reports = [0, 1].map(|rank| save.write(&writing, rank).unwrap());
        let coordinator = job(&hiding_rank_1(&system, looks), 1);
        let outcome = coordinator.commit(save.plan(0..2), &reports, &save.options);
        (outcome.err().map(|error| error.kind()), found(&system.disk()))
    };
    assert_eq!(commit_with(3, 600, true), (None, Found::Whole(1)));
    assert_eq!(commit_with(usize::MAX, 0, true), (Some(ErrorKind::Incomplete), Found::Nothing));
    assert_eq!(commit_with(usize::MAX, 0, false), (None, Found::Whole(1)));
}

#[test]
fn saves_that_cannot_replace_atomically_refuse_to() {
    let system = Simulated::new(Save::new(1, 1).on(Disk::default()));
    let job = job(&system, 1);
    let [mut keeping, mut node_local] = [2, 3].map(|generation| Save::new(generation, 1));
    keeping.options.overwrite = false;
    node_local.options.shared_filesystem = false;
    let outcomes = [keeping.run(&job), node_local.run(&job), Save::new(4, 1).run_alone(&job, 0)];
    assert_eq!(outcomes.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Exists; 3]);
    assert_eq!(found(&system.disk()), Found::Whole(1));
}

#[test]
fn of_two_racing_saves_that_may_not_overwrite_one_loses() {
    let ((system, other), mut save) = (fresh(), Save::new(1, 1));
    save.options.overwrite = false;
    let overtaken = system.with_faults(move |_, op, _| {
        (op == Op::Rename).then(|| Save::new(2, 1).run(&other).unwrap());
        None
    });
    assert_eq!(save.run(&job(&overtaken, 1)).unwrap_err().kind(), ErrorKind::Exists);
    assert_eq!(found(&system.disk()), Found::Whole(2));
    assert_eq!(system.disk().list(directory()).len(), 2);
}

#[test]
fn a_rank_cannot_complete_the_remains_of_another_rank_local_save() {
    let (_, job) = fresh();
    Save::new(1, 2).run_alone(&job, 0).unwrap();
    assert_eq!(Save::new(2, 2).run_alone(&job, 1).unwrap_err().kind(), ErrorKind::Exists);
}

#[test]
fn parts_of_two_rank_local_saves_do_not_load() {
    let (system, other) = fresh();
    let racing = system.with_faults(move |_, op, _| {
        (op == Op::Rename).then(|| Save::new(2, 2).run_alone(&other, 1).unwrap());
        None
    });
    Save::new(1, 2).run_alone(&job(&racing, 1), 0).unwrap();
    assert_eq!(found(&system.disk()), Found::Broken(ErrorKind::Corrupt));
}

#[test]
fn strays_go_when_a_day_old_and_other_files_stay() {
    let (system, writing) = fresh();
    let stray = Save::new(1, 1).write(&writing, 0).unwrap().files()[0].name.clone();
    for name in ["meta.pt", "__0_0.distcp"] {
        writing.folder.join(name).put(&[], PutMode::Create).unwrap();
    }
    let mut disk = system.disk();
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
    let system = Simulated::new(old.clone());
    let mut job = job(&system, 2);
    job.context.should_stop = Arc::new(|| true);
    assert_eq!(Save::new(2, 1).run(&job).unwrap_err().kind(), ErrorKind::Interrupted);
    assert_eq!(system.disk().list(directory()), old.list(directory()));
}

#[test]
fn the_files_of_a_save_that_lost_a_rank_are_found_by_its_token() {
    let ((system, job), token) = (fresh(), "0123456789abcdef");
    Save::new(1, 2).run(&job).unwrap();
    Save::new(2, 1).write(&job, 0).unwrap();
    let before = system.disk().list(directory());
    for rank in [0, 2] {
        Save::new(3, 3).write_with_token(&job, rank, Some(token)).unwrap();
    }
    discard_by_token(&job.context, &job.folder, token);
    assert_eq!(system.disk().list(directory()), before);
}

#[test]
fn the_reports_of_many_ranks_are_taken_in_any_order_and_a_damaged_one_is_refused() {
    let commit_with = |edit: fn(&mut Vec<u8>)| {
        let ((system, job), save) = (fresh(), Save::new(1, 40));
        let pack = |rank| crate::format::metadata::pack(&save.write(&job, rank).unwrap()).unwrap();
        let mut packed: Vec<_> = (0..40).rev().map(pack).collect();
        edit(&mut packed[35]);
        let reports: Vec<_> = packed.iter().map(Vec::as_slice).collect();
        let outcome = commit(&job.context, &job.folder, save.plan(0..40), &reports, &save.options);
        (outcome.is_ok(), found(&system.disk()))
    };
    assert_eq!(commit_with(|_| ()), (true, Found::Whole(1)));
    assert_eq!(commit_with(|report| _ = report.pop()), (false, Found::Nothing));
}
