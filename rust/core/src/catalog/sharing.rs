//! Chooses the checkpoint whose files a save may share.

use super::folders::Status;
use super::{Catalog, Entry, Line, Names};
use crate::Result;
use crate::engine::{Offer, rank_and_chain};

impl Catalog {
    /// Returns that checkpoint, and what it offers each of `ranks` ranks. It is the one before last,
    /// so that damage to one file cannot take the two newest, unless the run `keeps_one`.
    pub fn offers(
        &self,
        (line, step): (Line, u64),
        rejected: &Names,
        keeps_one: bool,
        ranks: usize,
    ) -> Result<(Option<Entry>, Vec<Offer>)> {
        let mut listing = self.listing()?;
        listing.record.forks.extend(line.fork.map(|fork| (line.number, fork)));
        let is_in_history = listing.record.history(line.number);
        let (mut offers, mut is_last) = (vec![Offer::default(); ranks], !keeps_one);
        for entry in listing.entries {
            let is_earlier = entry.step < step && entry.rescue.is_none() && is_in_history(&entry);
            if !is_earlier
                || rejected.contains(&entry.name)
                || self.status(&entry)? != Status::Finished
            {
                continue;
            }
            for name in self.location(&entry).list()? {
                let offer = rank_and_chain(&name).and_then(|it| offers.get_mut(it.0 as usize));
                let Some(Offer { offered, barred }) = offer else { continue };
                if is_last { barred } else { offered }.push(name);
            }
            if !std::mem::take(&mut is_last) {
                return Ok((Some(entry), offers));
            }
        }
        Ok((None, offers))
    }
}
