//! The handle by which a graph, its memo and its flat objects refer to a value.

/// [`super::Graph::view`] says what it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    None,
    Bool(bool),
    Int(i32),
    Node(u32),
    /// An object that starts here in the input. Only [`super::Graph::flat`] and `Copier` know it.
    Flat(u32),
}
