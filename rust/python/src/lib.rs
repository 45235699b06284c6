//! `dcpfast._native`. `python/dcpfast/_native.pyi` documents it.

mod checkpoint;
mod commit;
mod convert;
mod digest;
mod errors;
mod libraries;
mod live;
mod location;
mod memory;
mod names;
mod plan;
mod read;
mod run;
mod source;
mod table;
mod team;
mod tools;
mod write;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use dcpfast_core::format::DType;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::checkpoint::{Checkpoint, Wrappers};
    #[pymodule_export]
    use crate::commit::Destination;
    #[pymodule_export]
    use crate::digest::{digest_coefficients, digests, digests_of_block_sums};
    #[pymodule_export]
    use crate::location::{Context, Location, find_aside, put_aside, remove_aside};
    #[pymodule_export]
    use crate::memory::transpose;
    #[pymodule_export]
    use crate::names::{bare, without_adapter};
    #[pymodule_export]
    use crate::plan::{Replicas, plan_save};
    #[pymodule_export]
    use crate::read::{ReadSummary, Reader, StartedRead};
    #[pymodule_export]
    use crate::run::catalog::{Catalog, Line, why_no_tag};
    #[pymodule_export]
    use crate::run::deadline::{Deadline, completed_writes};
    #[pymodule_export]
    use crate::run::exit::fail_after_shutdown;
    #[pymodule_export]
    use crate::run::fingerprint::fingerprint;
    #[pymodule_export]
    use crate::run::node::{Lender, NodeFolder, scattered};
    #[pymodule_export]
    use crate::source::{Dict, Source};
    #[pymodule_export]
    use crate::table::{Overlap, Properties, Record, Row, Table, TableEntry};
    #[pymodule_export]
    use crate::tools::{
        Rewrite, average, clean, convert, copy, diff, export, inspect, latest, ls, run_command,
        verify,
    };
    #[pymodule_export]
    use crate::write::{GroupFile, WriteSummary, Writer, checksums_by_key};

    #[pymodule_export]
    const VERSION: &str = dcpfast_core::VERSION;
    #[pymodule_export]
    const DEBUG_BUILD: bool = cfg!(debug_assertions);

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        dcpfast_core::store::set_libraries(Box::new(crate::libraries::FromPython));
        crate::names::add_constants(module)?;
        module.add("DTYPES", DType::all().iter().map(|dtype| dtype.name).collect::<Vec<_>>())
    }
}
