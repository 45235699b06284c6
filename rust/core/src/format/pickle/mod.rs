//! Python's pickle format (protocols 2 to 5) as data. No class is looked up and nothing is called:
//! an object is kept as the recipe that would build it, and can be written back as it came.

mod copy;
mod flat;
mod graph;
pub(crate) mod opcode;
mod parse;
mod pickler;
mod slots;
#[cfg(test)]
mod tests;
mod value;

pub use copy::{Copier, MAX_DEPTH};
pub use flat::Field;
pub use graph::{Construction, Graph, Object, View};
pub use parse::{Pickle, parse, parse_with_flat};
pub use pickler::{Memo, Pickler};
pub use slots::Slot;
pub use value::Value;
