//! Composer's overwrite: the old checkpoint is put aside, the new one saved, and the old removed.

use rustix::io::Errno;

use super::*;
use crate::engine::aside::{current, put_aside, remove_aside};
use crate::store::files::simulated::{Fault, Op};
use crate::store::memory::MemoryStore;

fn composers(generation: u8) -> Save {
    let mut save = Save::new(generation, 2).with_stock_names();
    save.options.shared_filesystem = false;
    save
}

fn overwrite(job: &Job, generation: u8) -> Result<()> {
    put_aside(&job.folder)?;
    composers(generation).run(job)?;
    remove_aside(&job.folder)
}

fn resumed(job: Job) -> Option<u8> {
    let folder = current(&job.folder).unwrap().unwrap_or(job.folder);
    load(&Job { folder, ..job }).ok()
}

fn outcomes(disks: &[Disk]) -> Vec<Option<u8>> {
    Disk::remains_of(disks).into_iter().map(|disk| resumed(job(&Simulated::new(disk), 1))).collect()
}

#[test]
fn whatever_fails_and_whenever_the_power_goes_the_old_or_the_new_is_whole() {
    let old = composers(1).on(Disk::default());
    let undisturbed = Simulated::new(old.clone());
    overwrite(&job(&undisturbed, 1), 2).unwrap();
    assert!(outcomes(&[undisturbed.disk()]).iter().all(|&found| found == Some(2)));
    assert_eq!(undisturbed.disk().list(directory()), old.list(directory()));

    for failing in 0..=undisturbed.ops().len() {
        for fault in [Fault::Fail(Errno::NOSPC), Fault::FailAfter(Errno::IO)] {
            let system = Simulated::new(old.clone()).recording();
            let _ = overwrite(
                &job(&system.with_faults(move |n, _, _| (n == failing).then_some(fault)), 1),
                2,
            );
            let found = outcomes(&system.history());
            assert!(found.iter().all(|it| matches!(it, Some(1 | 2))), "{fault:?} at {failing}");
            overwrite(&job(&system, 1), 3).unwrap();
            assert_eq!(resumed(job(&system, 1)), Some(3), "after {fault:?} at {failing}");
        }
    }
}

/// Shows that the test above can fail.
#[test]
fn with_no_syncs_both_can_be_lost() {
    let system = Simulated::new(composers(1).on(Disk::default())).recording();
    let careless =
        system.with_faults(|_, op, _| (op == Op::SyncDirectory).then_some(Fault::Ignore));
    put_aside(&careless.at(DIRECTORY)).unwrap();
    assert!(outcomes(&system.history()).contains(&None));
}

#[test]
fn with_no_hard_links_the_checkpoint_stays_and_the_save_is_refused() {
    let old = composers(1).on(Disk::default());
    let system = Simulated::new(old.clone())
        .with_faults(|_, op, _| (op == Op::Link).then_some(Fault::Fail(Errno::PERM)));
    assert_eq!(overwrite(&job(&system, 1), 2).unwrap_err().kind(), ErrorKind::Exists);
    assert_eq!(system.disk().list(directory()), old.list(directory()));
}

#[test]
fn it_needs_no_folders_and_no_rename() {
    let job = Job::at(MemoryStore::default().at(DIRECTORY), 1);
    overwrite(&job, 1).and_then(|()| put_aside(&job.folder)).unwrap();
    assert_eq!(resumed(job.clone()), Some(1));
    overwrite(&job, 2).unwrap();
    assert_eq!((job.folder.list().unwrap().len(), resumed(job)), (3, Some(2)));
}
