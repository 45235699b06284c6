//! The coordinator's plan of a save.

use dcpfast_core::engine::{GlobalPlan, Planner};
use dcpfast_core::format::metadata;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::detached;
use crate::table::{Table, invalid};

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct Replicas {
    holders: Vec<Vec<u8>>,
    first_holders: Vec<u32>,
    spared_bytes: u64,
}

#[pyfunction]
pub fn plan_save(
    py: Python<'_>,
    tables: Vec<PyBackedBytes>,
    to_lowest_rank: bool,
) -> PyResult<(Table, Vec<Vec<u8>>, Replicas)> {
    detached(py, || {
        let mut planner = Planner::default();
        for table in &tables {
            planner.add_rank(&metadata::unpack(table).map_err(invalid)?)?;
        }
        let GlobalPlan { manifest, assigned, holders, first_holders, spared_bytes } =
            planner.finish(to_lowest_rank)?;
        let as_bitmap = |rows: Vec<u32>| {
            let mut bits = vec![0u8; rows.iter().max().map_or(0, |&last| last as usize / 8 + 1)];
            rows.into_iter().for_each(|row| bits[row as usize / 8] |= 1 << (row % 8));
            bits
        };
        let as_bytes = |sets: Vec<u32>| sets.into_iter().flat_map(u32::to_ne_bytes).collect();
        let holders = holders.into_iter().map(as_bytes).collect();
        let replicas = Replicas { holders, first_holders, spared_bytes };
        Ok((Table::new(manifest), assigned.into_iter().map(as_bitmap).collect(), replicas))
    })
}
