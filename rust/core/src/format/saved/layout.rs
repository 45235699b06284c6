//! The layouts that `dcpfast.save` records, since flat keys lose the types of containers and of
//! dict keys, the order, and empty dicts. `python/dcpfast/training/state/trees.py` writes them.

use super::{Opened, extract};
use crate::format::Parsed;
use crate::format::pickle::opcode::*;
use crate::format::pickle::{Graph, MAX_DEPTH, Pickler, Value, View};

/// The classes of dict that `torch.load` allows by default. Any other becomes a plain dict.
const DICTS: [&str; 2] = ["OrderedDict", "Counter"];

/// How the values and tensors under one key are nested.
pub enum Shape {
    Leaf,
    List(Vec<Shape>),
    Tuple(Vec<Shape>),
    Dict { class: Option<&'static str>, items: Vec<(Key, Shape)> },
}

pub enum Key {
    Text(String),
    Int(i64),
    Float(f64),
    Bool(bool),
    None,
}

impl Key {
    /// As Python's `str` spells it in a flat key.
    fn spelled(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Int(int) => int.to_string(),
            Self::Float(float) => {
                let text = format!("{float:?}").to_lowercase();
                let parts =
                    text.split_once('e').and_then(|(m, e)| Some((m, e.parse::<i32>().ok()?)));
                parts.map_or(text.clone(), |(mantissa, exponent)| {
                    format!("{mantissa}e{exponent:+03}")
                })
            }
            Self::Bool(flag) => if *flag { "True" } else { "False" }.to_owned(),
            Self::None => "None".to_owned(),
        }
    }
}

impl Shape {
    /// Parses the record of a layout. `None` if it is none that this release knows.
    pub fn parse(record: &[u8]) -> Option<Self> {
        let pickle = Opened::new(record).ok()?.pickle;
        // Refuse what is too deep, and stop early in what repeats a shared part.
        extract(&pickle.graph, pickle.root).ok()?;
        parse(&pickle.graph, pickle.root, 0, &mut record.len().saturating_mul(4))
    }

    /// The flat keys of its leaves, in order, if it lies under `root`.
    pub fn keys(&self, root: &str) -> Vec<String> {
        let below = |step: String, shape: &Self| shape.keys(&format!("{root}.{step}"));
        match self {
            Self::Leaf => vec![root.to_owned()],
            Self::List(parts) | Self::Tuple(parts) => {
                parts.iter().enumerate().flat_map(|(at, it)| below(at.to_string(), it)).collect()
            }
            Self::Dict { items, .. } => {
                items.iter().flat_map(|(key, it)| below(key.spelled(), it)).collect()
            }
        }
    }

    /// Pickles the containers. `leaf` is called for each of [`Self::keys`] in turn.
    pub(super) fn pickle(
        &self,
        out: &mut Pickler,
        leaf: &mut dyn FnMut(&mut Pickler) -> Parsed<()>,
    ) -> Parsed<()> {
        match self {
            Self::Leaf => return leaf(out),
            Self::List(parts) => {
                out.ops(&[EMPTY_LIST]);
                for part in parts {
                    part.pickle(out, leaf)?;
                    out.ops(&[APPEND]);
                }
            }
            Self::Tuple(parts) => {
                out.ops(&[MARK]);
                parts.iter().try_for_each(|part| part.pickle(out, leaf))?;
                out.ops(&[TUPLE]);
            }
            Self::Dict { class, items } => {
                match class {
                    Some(class) => out.global("collections", class).ops(&[EMPTY_TUPLE, REDUCE]),
                    None => out.ops(&[EMPTY_DICT]),
                };
                for (key, item) in items {
                    match *key {
                        Key::Text(ref text) => out.text(text),
                        Key::Int(int) => out.int(int),
                        Key::Float(float) => out.float(float),
                        Key::Bool(flag) => out.bool(flag),
                        Key::None => out.ops(&[NONE]),
                    };
                    item.pickle(out, leaf)?;
                    out.ops(&[SETITEM]);
                }
            }
        }
        Ok(())
    }
}

fn parse(graph: &Graph, layout: Value, depth: usize, budget: &mut usize) -> Option<Shape> {
    *budget = budget.checked_sub(1).filter(|_| depth < MAX_DEPTH)?;
    let (&kind, rest) = graph.sequence(layout)?.split_first()?;
    let mut inner = |&part: &Value| parse(graph, part, depth + 1, budget);
    Some(match (graph.text(kind)?, rest) {
        ("value" | "tensor", _) => Shape::Leaf,
        ("list", &[parts]) => {
            Shape::List(graph.sequence(parts)?.iter().map(inner).collect::<Option<_>>()?)
        }
        ("tuple", &[parts]) => {
            Shape::Tuple(graph.sequence(parts)?.iter().map(inner).collect::<Option<_>>()?)
        }
        ("dict", &[class, items]) => {
            let item = |&item: &Value| {
                let [key, layout] = graph.sequence(item)? else { return None };
                Some((key_of(graph, *key)?, inner(layout)?))
            };
            let items = graph.sequence(items)?.iter().map(item).collect::<Option<_>>()?;
            Shape::Dict {
                class: DICTS.into_iter().find(|&it| graph.text(class) == Some(it)),
                items,
            }
        }
        _ => return None,
    })
}

fn key_of(graph: &Graph, key: Value) -> Option<Key> {
    Some(match graph.view(key) {
        View::None => Key::None,
        View::Bool(flag) => Key::Bool(flag),
        View::Int(int) => Key::Int(int),
        View::Float(float) => Key::Float(float),
        _ => Key::Text(graph.text(key)?.to_owned()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_spelled_as_in_python() {
        let floats = [0.5, 3.0, 1e-4, 1e-5, 1.5e16, 1e-300, f64::INFINITY, f64::NAN];
        let expected = ["0.5", "3.0", "0.0001", "1e-05", "1.5e+16", "1e-300", "inf", "nan"];
        assert_eq!(floats.map(|float| Key::Float(float).spelled()), expected);
    }
}
