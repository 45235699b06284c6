//! Shows a small pickled value as JSON. An object appears as the name of its class.

use serde_json::{Map, Value as Json, json};

use super::Opened;
use crate::format::DType;
use crate::format::number::Number;
use crate::format::pickle::{Value, View};
use crate::format::record::plain_tensor;

/// The most parts that a value may have, counting a shared one each time.
const MAX_PARTS: usize = 100;
const MAX_TEXT: usize = 1000;

/// `None` if the record is no `torch.save` file, or its value is not small.
pub fn summary(record: &[u8]) -> Option<Json> {
    let file = Opened::new(record).ok()?;
    Summary { file: &file, parts_left: MAX_PARTS }.of(file.pickle.root)
}

/// One element. JSON has no complex numbers, infinities or NaN, so those become text.
pub fn number_as_json(dtype: &DType, element: &[u8]) -> Option<Json> {
    Some(match Number::reader(dtype)?(element) {
        Number::Integer(flag) if dtype.name == "bool" => json!(flag != 0),
        Number::Integer(integer) => json!(integer),
        Number::Complex(re, im) if dtype.name.contains("complex") => json!(format!("{re}{im:+}j")),
        // The shortest digits that give the float32 back, and not those of its float64.
        Number::Complex(real, _) if dtype.size <= 4 => {
            float((real as f32).to_string().parse().ok()?)
        }
        Number::Complex(real, _) => float(real),
    })
}

fn float(float: f64) -> Json {
    if float.is_finite() { json!(float) } else { json!(float.to_string().to_lowercase()) }
}

struct Summary<'a> {
    file: &'a Opened<'a>,
    parts_left: usize,
}

impl Summary<'_> {
    fn of(&mut self, value: Value) -> Option<Json> {
        self.parts_left = self.parts_left.checked_sub(1)?;
        let graph = &self.file.pickle.graph;
        // These pickle as a call on their items.
        let collections = [("collections", "Counter"), ("__builtin__", "set"), ("torch", "Size")];
        if let Some(&[items]) = collections.iter().find_map(|(m, name)| graph.call(value, m, name))
        {
            return self.of(items);
        }
        if let Some(pairs) = graph.pairs(value) {
            let item = |&[key, item]: &[Value; 2]| {
                let key = self.of(key)?;
                Some((key.as_str().map_or_else(|| key.to_string(), str::to_owned), self.of(item)?))
            };
            return pairs.iter().map(item).collect::<Option<Map<_, _>>>().map(Json::Object);
        }
        Some(match graph.view(value) {
            View::None => Json::Null,
            View::Bool(flag) => json!(flag),
            View::Int(int) => json!(int),
            View::Float(number) => float(number),
            View::Text(text) if text.len() <= MAX_TEXT => json!(String::from_utf8_lossy(text)),
            View::Tuple(items) | View::List(items) | View::Set(items) | View::FrozenSet(items) => {
                Json::Array(items.iter().map(|&item| self.of(item)).collect::<Option<_>>()?)
            }
            View::Global { .. } => json!(self.name_of(value)?),
            View::Object(object) => match self.scalar(value) {
                Some(number) => number,
                None => match plain_tensor(graph, value) {
                    Some((it, _)) => json!(format!("<tensor {} {:?}>", it.dtype.name, it.shape)),
                    None => json!(format!("<{}>", self.name_of(object.callable)?)),
                },
            },
            _ => return None,
        })
    }

    fn name_of(&self, global: Value) -> Option<String> {
        self.file.pickle.graph.global(global).map(|(module, name)| format!("{module}.{name}"))
    }

    /// A tensor with no dimensions, or a NumPy scalar.
    fn scalar(&self, value: Value) -> Option<Json> {
        let graph = &self.file.pickle.graph;
        if let Some((layout, key)) = plain_tensor(graph, value) {
            let bytes = self.file.storage(key).ok()?.get(usize::try_from(layout.start).ok()?..)?;
            let is_number = layout.shape.is_empty() && !layout.signs.any();
            return number_as_json(
                layout.dtype,
                bytes.get(..layout.dtype.size as usize).filter(|_| is_number)?,
            );
        }
        let (code, digits) = graph.numpy_scalar(value)?;
        let kinds = [("f", "float"), ("i", "int"), ("u", "uint")];
        let kind = kinds.iter().find(|(letter, _)| code.starts_with(letter))?.1;
        number_as_json(DType::named(&format!("{kind}{}", 8 * digits.len()))?, &digits)
    }
}
