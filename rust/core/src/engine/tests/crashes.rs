//! The proof of the commit: whatever fails, and whenever the process dies or the power goes, the
//! path holds the whole old or the whole new checkpoint, and a save that returned is durable.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;

use super::*;
use crate::store::files::simulated::{Fault, Op};

const OLD: u8 = 1;
const NEW: u8 = 2;

/// The save under test, and the disk that it starts on.
fn scenarios() -> Vec<(Save, Disk)> {
    let saves = [
        Save::new(NEW, 1),
        Save::new(NEW, 2),
        Save { files: FilePlan::PerRecord, ..Save::new(NEW, 1) },
    ];
    let rank_local = Save { rank_local: true, ..Save::new(OLD, 2) }.on(Disk::default());
    let mut all = vec![(Save::new(NEW, 1), rank_local)];
    let stock = Save::new(NEW, 2).with_stock_names();
    all.push((Save::new(NEW, 1), Save::new(OLD, 2).with_stock_names().on(Disk::default())));
    all.push((stock.clone(), super::stock_names::remains()));
    all.push((stock, Disk::default()));
    all.push((Save { rank_local: true, ..Save::new(NEW, 2) }, Disk::default()));
    for save in saves {
        all.push((save.clone(), Disk::default()));
        all.push((save, Save::new(OLD, 2).on(Disk::default())));
    }
    all
}

/// Runs the save, and returns each broken promise.
fn violations(save: &Save, start: &Disk, system: &Simulated) -> Vec<String> {
    let before = found(start);
    let returned = save.run(&job(system, 1)).is_ok();
    let mut broken = Vec::new();
    let mut check = |moment: &str, disks: &[Disk], allowed: &[Found]| {
        for left in Disk::remains_of(disks).iter().map(found) {
            if !allowed.contains(&left) {
                broken.push(format!("{moment}: {left:?}, not one of {allowed:?}"));
            }
        }
    };
    let midway = if save.rank_local { Found::SomeRanks } else { before };
    check("midway", &system.history(), &[before, midway, Found::Whole(NEW)]);
    if returned {
        check("after the save returned", &[system.disk()], &[Found::Whole(NEW)]);
    }
    broken
}

fn recorder(disk: &Disk) -> Simulated {
    Simulated::new(disk.clone()).recording()
}

fn ops_of(save: &Save, disk: &Disk) -> Vec<Op> {
    let system = Simulated::new(disk.clone());
    save.run(&job(&system, 1)).unwrap();
    system.ops()
}

#[test]
fn a_kill_or_a_power_cut_after_any_step_leaves_old_or_new() {
    for (save, disk) in scenarios() {
        let system = recorder(&disk);
        assert_eq!(violations(&save, &disk, &system), [""; 0]);
        assert_eq!(found(&system.disk()), Found::Whole(NEW));
    }
}

#[test]
fn so_does_a_failure_of_any_step_followed_by_either() {
    for (save, disk) in scenarios() {
        for failing in 0..ops_of(&save, &disk).len() {
            for fault in [Fault::Fail(Errno::NOSPC), Fault::FailAfter(Errno::IO)] {
                let system =
                    recorder(&disk).with_faults(move |n, _, _| (n == failing).then_some(fault));
                assert_eq!(violations(&save, &disk, &system), [""; 0], "{fault:?} at {failing}");
            }
        }
    }
}

#[test]
fn so_does_a_disk_that_stays_full() {
    for (save, disk) in scenarios() {
        for from in 0..ops_of(&save, &disk).len() {
            let is_full =
                move |n, op| n >= from && matches!(op, Op::Write(_) | Op::SyncFile | Op::Rename);
            let system = recorder(&disk)
                .with_faults(move |n, op, _| is_full(n, op).then_some(Fault::Fail(Errno::NOSPC)));
            assert_eq!(violations(&save, &disk, &system), [""; 0], "full from {from}");
        }
    }
}

/// Shows that the test above can fail, and that no sync is there for nothing. With several ranks
/// on one simulated host, a later rank's sync of the directory would stand in for an earlier one's.
#[test]
fn leaving_out_any_one_sync_breaks_the_promise() {
    let is_sync = |op| matches!(op, Op::SyncFile | Op::SyncDirectory);
    let old = Save::new(OLD, 2).on(Disk::default());
    let save = Save { files: FilePlan::PerRecord, ..Save::new(NEW, 1) };
    // Two data files, the directory, the metadata, the directory again; at first, three ancestors.
    for (disk, syncs) in [(Disk::default(), 8), (old, 5)] {
        assert_eq!(ops_of(&save, &disk).into_iter().filter(|&op| is_sync(op)).count(), syncs);
        for skipped in 0..syncs {
            let seen = AtomicUsize::new(0);
            let system = recorder(&disk).with_faults(move |_, op, _| {
                (is_sync(op) && seen.fetch_add(1, Relaxed) == skipped).then_some(Fault::Ignore)
            });
            assert_ne!(violations(&save, &disk, &system), [""; 0], "sync {skipped} is needless");
        }
    }
}

#[test]
fn a_retry_is_durable_whatever_the_failed_save_left() {
    let save = Save::new(NEW, 1);
    for failing in 0..ops_of(&save, &Disk::default()).len() {
        let system = Simulated::new(Disk::default());
        let dying =
            system.with_faults(move |n, _, _| (n >= failing).then_some(Fault::Fail(Errno::IO)));
        let _ = Save::new(OLD, 1).run(&job(&dying, 1));
        save.run(&job(&system, 1)).unwrap();
        for disk in system.disk().after_power_cut() {
            assert_eq!(found(&disk), Found::Whole(NEW), "after a failure at {failing}");
        }
    }
}

#[test]
fn a_failed_save_leaves_none_of_its_files() {
    let (save, disk) = (Save::new(NEW, 1), Save::new(OLD, 2).on(Disk::default()));
    let ops = ops_of(&save, &disk);
    for failing in 0..=ops.iter().position(|&op| op == Op::Rename).unwrap() {
        let system = Simulated::new(disk.clone());
        let system =
            system.with_faults(move |n, _, _| (n == failing).then_some(Fault::Fail(Errno::NOSPC)));
        if let Err(error) = save.run(&job(&system, 1)) {
            assert_eq!(error.os_code(), Some(Errno::NOSPC.raw_os_error()));
            assert_eq!(system.disk().list(directory()), disk.list(directory()), "at {failing}");
        }
    }
}

#[test]
fn another_job_saving_at_any_moment_leaves_one_whole_checkpoint() {
    const OTHER: u8 = 3;
    let (save, disk) = (Save::new(NEW, 1), Save::new(OLD, 1).on(Disk::default()));
    for moment in 0..ops_of(&save, &disk).len() {
        let system = recorder(&disk);
        let other = job(&system, 1);
        let interrupted = system.with_faults(move |n, _, _| {
            (n == moment).then(|| Save::new(OTHER, 1).run(&other).unwrap());
            None
        });
        save.run(&job(&interrupted, 1)).unwrap();
        for disk in Disk::remains_of(&system.history()) {
            assert!(matches!(found(&disk), Found::Whole(_)), "other job at {moment}");
        }
        for disk in system.disk().after_power_cut() {
            assert!(matches!(found(&disk), Found::Whole(NEW | OTHER)), "other job at {moment}");
        }
    }
}
