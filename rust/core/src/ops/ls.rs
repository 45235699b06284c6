//! Lists a run's checkpoints.

use serde::Serialize;

use crate::Result;
use crate::catalog::{Catalog, Overview};
use crate::engine::Context;
use crate::store::Location;

#[derive(Debug, Serialize)]
pub struct RunListing {
    pub path: String,
    #[serde(flatten)]
    pub overview: Overview,
}

pub fn ls(context: &Context, root: &Location) -> Result<RunListing> {
    // To a run that is yet to start, a root that does not exist is an empty one. Here it is a mistake.
    root.list()?;
    Ok(RunListing {
        path: root.to_string(),
        overview: Catalog::new(context.clone(), root.clone()).overview()?,
    })
}
