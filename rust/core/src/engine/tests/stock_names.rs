//! Saves whose files must be named as stock torch names them. `crashes.rs` covers them too.

use rustix::io::Errno;

use super::*;
use crate::store::Deletion;
use crate::store::files::simulated::{Fault, Op};

const NAMES: [&str; 3] = [".metadata", "__0_0.distcp", "__1_0.distcp"];

fn stock(generation: u8) -> Save {
    Save::new(generation, 2).with_stock_names()
}

fn node_local(generation: u8) -> Save {
    let mut save = stock(generation);
    save.options.shared_filesystem = false;
    save
}

/// Data files with stock names, and no metadata.
pub(super) fn remains() -> Disk {
    let system = Simulated::new(stock(9).on(Disk::default()));
    system.at(DIRECTORY).delete(&[names::METADATA], Deletion::Durable).unwrap();
    system.disk()
}

#[test]
fn each_rank_gets_one_file_whatever_a_crashed_save_left() {
    let large = Save { shard_len: 5 << 20, ..stock(1) };
    for save in [large, Save { files: FilePlan::PerRecord, ..stock(1) }, node_local(1)] {
        for start in [Disk::default(), remains()] {
            let system = Simulated::new(start);
            save.run(&job(&system, 4)).unwrap();
            assert_eq!(system.disk().list(directory()), NAMES);
            assert!(system.disk().after_power_cut().iter().all(|d| found(d) == Found::Whole(1)));
        }
    }
}

#[test]
fn a_rank_with_nothing_to_write_gets_a_file_that_the_next_save_removes() {
    let (system, save) = (Simulated::new(Disk::default()), Save::new(1, 1).with_stock_names());
    let job = job(&system, 1);
    let idle =
        RankWriter::create(&job.context, &job.folder, 1, None, save.files, &save.options).unwrap();
    let reports = [save.write(&job, 0).unwrap(), idle.finish().unwrap().0];
    job.commit(save.plan(0..1), &reports, &save.options).unwrap();
    assert_eq!(system.disk().list(directory()), NAMES);

    let left = Save::new(2, 1).on(system.disk()).list(directory());
    assert!(left.len() == 2 && names::is_ours(&left[1]), "{left:?}");
}

#[test]
fn a_checkpoint_is_untouched_even_by_ranks_that_did_not_check_first() {
    for save in [stock(2), node_local(2)] {
        let system = Simulated::new(stock(1).on(Disk::default()));
        let job = job(&system, 1);
        let checked = check_destination(&job.context, &job.folder, &save.options);
        let committed = save.write(&job, 0).and_then(|first| {
            let reports = [first, save.write(&job, 1)?];
            job.commit(save.plan(0..2), &reports, &save.options).map(drop)
        });
        assert_eq!([checked, committed].map(|o| o.unwrap_err().kind()), [ErrorKind::Exists; 2]);
        assert_eq!(system.disk().list(directory()), NAMES);
        assert_eq!(found(&system.disk()), Found::Whole(1));
    }
}

#[test]
fn another_job_saving_at_any_moment_never_mixes_with_it() {
    let alone = Simulated::new(remains());
    stock(1).run(&job(&alone, 1)).unwrap();
    for (moment, rival) in
        (0..alone.ops().len()).flat_map(|n| [(n, stock(2)), (n, Save::new(2, 1))])
    {
        let system = Simulated::new(remains()).recording();
        let (other, won) = (job(&system, 1), Arc::new(std::sync::OnceLock::new()));
        let (rival_won, both_stock) = (won.clone(), rival.options.stock_file_names);
        let raced = system.with_faults(move |n, _, _| {
            (n == moment).then(|| rival_won.set(rival.run(&other).is_ok()));
            None
        });
        let first_won = stock(1).run(&job(&raced, 1)).is_ok();
        for disk in Disk::remains_of(&system.history()) {
            assert!(matches!(found(&disk), Found::Nothing | Found::Whole(1 | 2)), "at {moment}");
        }
        assert!(matches!(found(&system.disk()), Found::Whole(_)), "at {moment}");
        if both_stock {
            assert_eq!(won.get(), Some(&!first_won), "at {moment}");
            assert_eq!(found(&system.disk()), Found::Whole(if first_won { 1 } else { 2 }));
            assert_eq!(system.disk().list(directory()), NAMES);
        }
    }
}

/// Their ranks name their own files, so nothing keeps two such jobs apart.
#[test]
fn node_local_saves_that_race_on_one_disk_are_whole_or_refused() {
    let alone = Simulated::new(Disk::default());
    node_local(1).run(&job(&alone, 1)).unwrap();
    for moment in 0..alone.ops().len() {
        let system = Simulated::new(Disk::default());
        let other = job(&system, 1);
        let raced = system.with_faults(move |n, _, _| {
            (n == moment).then(|| node_local(2).run(&other));
            None
        });
        let _ = node_local(1).run(&job(&raced, 1));
        let left = found(&system.disk());
        assert!(matches!(left, Found::Whole(_) | Found::Broken(ErrorKind::Corrupt)), "{left:?}");
    }
}

#[test]
fn a_file_system_with_no_hard_links_gets_renames() {
    let system = Simulated::new(remains())
        .with_faults(|_, op, _| (op == Op::Link).then_some(Fault::Fail(Errno::PERM)));
    stock(1).run(&job(&system, 1)).unwrap();
    assert_eq!(system.disk().list(directory()), NAMES);
    assert_eq!(found(&system.disk()), Found::Whole(1));
}

#[test]
fn with_no_hard_links_and_no_space_the_first_names_come_back() {
    let has_moved = std::sync::atomic::AtomicBool::new(false);
    let system = Simulated::new(Disk::default()).with_faults(move |_, op, _| {
        let is_second_commit =
            has_moved.fetch_or(op == Op::Link, std::sync::atomic::Ordering::Relaxed);
        let code = if op == Op::Link { Errno::PERM } else { Errno::NOSPC };
        (op == Op::Link || is_second_commit && op == Op::SyncFile).then_some(Fault::Fail(code))
    });
    assert!(stock(1).run(&job(&system, 1)).is_err());
    assert_eq!(found(&system.disk()), Found::Whole(1));
}

#[test]
fn a_rank_local_save_cannot_have_them() {
    let job = job(&Simulated::new(Disk::default()), 1);
    assert_eq!(stock(1).run_alone(&job, 0).unwrap_err().kind(), ErrorKind::Unsupported);
}
