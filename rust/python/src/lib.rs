//! `dcpfast._native`. `python/dcpfast/_native.pyi` documents it.

mod checkpoint;
mod commit;
mod errors;
mod memory;
mod plan;
mod read;
mod settings;
mod table;
mod tools;
mod write;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use dcpfast_core::format::DType;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::checkpoint::Checkpoint;
    #[pymodule_export]
    use crate::commit::Destination;
    #[pymodule_export]
    use crate::plan::plan_save;
    #[pymodule_export]
    use crate::read::Reader;
    #[pymodule_export]
    use crate::settings::Settings;
    #[pymodule_export]
    use crate::table::Table;
    #[pymodule_export]
    use crate::tools::{clean, convert, diff, inspect, run_command, verify};
    #[pymodule_export]
    use crate::write::Writer;

    #[pymodule_export]
    const VERSION: &str = dcpfast_core::VERSION;
    #[pymodule_export]
    const DEBUG_BUILD: bool = cfg!(debug_assertions);

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("DTYPES", DType::all().iter().map(|dtype| dtype.name).collect::<Vec<_>>())
    }
}
