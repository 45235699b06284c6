//! Crash tests of the catalog. After any failure, kill or power cut, a run resumes from the newest
//! step that was reported as saved, and nothing looks damaged.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use rustix::io::Errno;

use super::*;
use crate::engine::tests::{Job, Save, load};
use crate::store::files::simulated::{Disk, Fault, Op, Simulated};
use crate::store::memory::MemoryStore;

const ROOT: &str = "/run";
const MILESTONE: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    None,
    DeleteBeforeTheCommit,
    DeleteTheDataFirst,
}

/// A Checkpointer's calls, for two ranks. The generation of a checkpoint is its step.
struct Run {
    catalog: Catalog,
    mistake: Mistake,
}

impl Run {
    fn at(root: Location) -> Self {
        let context = Context::local(1).with_threads(Some(1));
        Self { catalog: Catalog::new(context, root), mistake: Mistake::None }
    }

    fn job(&self, entry: &Entry) -> Job {
        Job::at(self.catalog.location(entry), 1)
    }

    fn save(&self, step: u64, promise: &dyn Fn(u64)) -> Result<()> {
        let Self { catalog, mistake } = self;
        if *mistake == Mistake::DeleteBeforeTheCommit {
            catalog.entries()?.iter().try_for_each(|entry| catalog.delete(entry))?;
        }
        catalog.begin_save(step)?;
        Save { value_key: STEP_KEY, ..Save::new(step as u8, 2) }
            .run(&self.job(&Entry::of_step(step)))?;
        promise(step);
        let _ = catalog.end_save(step);
        if *mistake == Mistake::DeleteTheDataFirst && step == MILESTONE {
            let old = catalog.location(&Entry::of_step(2));
            old.delete(
                &Vec::from_iter(old.list()?.into_iter().filter(|it| is_from_a_save(it))),
                Deletion::Lazy,
            )?;
        }
        Retention { keep: Some(1), keep_every: Some(MILESTONE), ..Retention::default() }
            .apply(catalog, step);
        Ok(())
    }

    fn rescue(&self, step: u64, promise: &dyn Fn(u64)) -> Result<()> {
        let entry = Entry::of_rescue(step, &format!("{step:08x}"));
        let save = Save { value_key: STEP_KEY, rank_local: true, ..Save::new(step as u8, 2) };
        let saved = save.run(&self.job(&entry));
        saved
            .map(|()| promise(step))
            .or_else(|e| self.catalog.record_refusal(&entry, 0, e.problem()))
    }

    /// Runs two attempts of a job, each of which ends in a crash. Retention deletes a checkpoint
    /// and a rescue, and keeps a milestone.
    fn live(&self, promise: &dyn Fn(u64)) {
        for (saves, last) in [(&[2][..], 3), (&[4, 6], 7)] {
            let _ = saves.iter().try_for_each(|&step| self.save(step, promise));
            let _ = self.rescue(last, promise);
        }
    }

    /// The steps that a resume would try, newest first. Each must load.
    fn whole_steps(&self) -> std::result::Result<Vec<u64>, String> {
        let entries = self.catalog.entries().unwrap();
        let is_whole = |it: &&Entry| self.catalog.why_unfinished(it, &entries).unwrap().is_none();
        let loaded = |entry: &Entry| match load(&self.job(entry)) {
            Ok(generation) if u64::from(generation) == entry.step => Ok(entry.step),
            other => Err(format!("{} passes for a checkpoint: {other:?}", entry.name)),
        };
        entries.iter().filter(is_whole).map(loaded).collect()
    }

    /// Checks the invariants that must hold after any fault.
    fn check(&self, promised: &BTreeSet<u64>) -> std::result::Result<(), String> {
        let whole = self.whole_steps()?;
        if whole.first() < promised.last()
            || promised.contains(&MILESTONE) && !whole.contains(&MILESTONE)
        {
            return Err(format!("a step that was safe is lost: {whole:?} of {promised:?}"));
        }
        assert_eq!(self.catalog.has_checkpoints().unwrap(), !whole.is_empty());
        self.save(10, &|_| {}).unwrap();
        let mut left = self.catalog.root.list().unwrap();
        left.retain(|name| *name != Entry::of_step(MILESTONE).name);
        if left == ["step-000010"] { Ok(()) } else { Err(format!("a later save left {left:?}")) }
    }
}

/// Runs the job under the faults of `system`. Checks the disk that a kill or a power cut would
/// leave at each moment, or only at the last.
fn violation(system: &Simulated, mistake: Mistake, last_moment_only: bool) -> Option<String> {
    let promises = RefCell::new(HashMap::new());
    let promise = |step| promises.borrow_mut().extend([(step, system.history().len())]);
    Run { mistake, ..Run::at(system.at(ROOT)) }.live(&promise);
    let history = system.history();
    let mut moments =
        history.chunks(1).zip(1..).skip(if last_moment_only { history.len() - 1 } else { 0 });
    let mut checked = Vec::new();
    moments.find_map(|(disk, moment)| {
        let promises = promises.borrow();
        let promised: BTreeSet<_> =
            promises.iter().filter(|&(_, &at)| at <= moment).map(|(&step, _)| step).collect();
        Disk::remains_of(disk).into_iter().find_map(|left| {
            let state = (left.visible(), promised.clone());
            let is_new = !checked.contains(&state);
            checked.push(state);
            is_new.then(|| Run::at(Simulated::new(left).at(ROOT)).check(&promised).err())?
        })
    })
}

fn recorder() -> Simulated {
    Simulated::new(Disk::default()).recording()
}

#[test]
fn a_kill_or_a_power_cut_after_any_operation() {
    let system = recorder();
    assert_eq!(violation(&system, Mistake::None, false), None);
    assert_eq!(Run::at(system.at(ROOT)).whole_steps().unwrap(), [7, 6, 4]);
}

#[test]
fn a_failure_of_any_operation_and_a_power_cut_at_the_end() {
    let undisturbed = recorder();
    Run::at(undisturbed.at(ROOT)).live(&|_| {});
    for failing in 0..undisturbed.ops().len() {
        for fault in [Fault::Fail(Errno::NOSPC), Fault::FailAfter(Errno::IO)] {
            let system = recorder().with_faults(move |n, _, _| (n == failing).then_some(fault));
            assert_eq!(violation(&system, Mistake::None, true), None, "{fault:?} at {failing}");
        }
    }
}

/// Shows that the tests above can fail.
#[test]
fn the_power_cuts_show_a_mistake() {
    let found = |system: Simulated, mistake| violation(&system, mistake, false).unwrap();
    assert!(found(recorder(), Mistake::DeleteBeforeTheCommit).contains("safe is lost"));
    assert!(found(recorder(), Mistake::DeleteTheDataFirst).contains("passes for a checkpoint"));
    let no_marker_sync = recorder().with_faults(|_, op, path| {
        (op == Op::SyncDirectory && path.ends_with("step-000002")).then_some(Fault::Ignore)
    });
    assert!(found(no_marker_sync, Mistake::None).contains("passes for a checkpoint"));
}

#[test]
fn a_run_needs_no_folders_and_no_rename() {
    let run = Run::at(MemoryStore::default().at(ROOT));
    run.live(&|_| {});
    assert_eq!(run.whole_steps().unwrap(), [7, 6, 4]);
    run.check(&[MILESTONE, 7].into()).unwrap();
}

#[test]
fn a_rescue_that_failed_says_why() {
    let run = Run::at(MemoryStore::default().at(ROOT));
    let [ahead, behind] = [9, 8].map(|step| Entry::of_rescue(step, "0123abcd"));
    Save::new(9, 2).run_alone(&run.job(&ahead), 0).unwrap();
    let why = || run.catalog.why_unfinished(&ahead, &run.catalog.entries().unwrap()).unwrap();
    assert_eq!(why().unwrap(), "not every rank wrote its part");
    run.catalog.record_refusal(&behind, 1, "it was late").unwrap();
    assert_eq!(why().unwrap(), "on rank 1, it was late; the ranks were at different steps (8, 9)");
    assert_eq!([&ahead, &behind].map(|it| run.catalog.committed_parts(it).unwrap()), [1, 0]);
}
