//! Keys as a tree, in which numbered siblings that are alike are shown once.

use std::collections::{BTreeMap, HashMap};

use crate::text::{escaped, runs};

const MAX_DEPTH: usize = 32;
const MAX_LABEL_COLUMN: usize = 56;

#[derive(Default)]
struct Node<'a> {
    description: Option<String>,
    named: BTreeMap<&'a str, Node<'a>>,
    numbered: BTreeMap<u64, Node<'a>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Line {
    depth: usize,
    label: String,
    description: String,
}

/// Renders keys and their descriptions as indented lines.
pub fn tree<'a>(keys: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut root = Node::default();
    for (key, description) in keys {
        let leaf = key.splitn(MAX_DEPTH, '.').fold(&mut root, |node, name| {
            match name.parse::<u64>().ok().filter(|number| number.to_string() == name) {
                Some(number) => node.numbered.entry(number).or_default(),
                None => node.named.entry(name).or_default(),
            }
        });
        leaf.description = Some(description);
    }
    let lines = root.children();
    let indented = |line: &Line| format!("{}{}", "  ".repeat(line.depth + 1), escaped(&line.label));
    let leaves = lines.iter().filter(|line| !line.description.is_empty());
    let widths = leaves.map(|line| indented(line).chars().count());
    let width = widths.max().unwrap_or(0).min(MAX_LABEL_COLUMN);
    let text = |line| format!("{:width$}  {}", indented(line), line.description);
    lines.iter().map(|line| text(line).trim_end().to_owned()).collect()
}

impl Node<'_> {
    fn children(&self) -> Vec<Line> {
        let mut alike = HashMap::<_, Vec<u64>>::new();
        for (&number, child) in &self.numbered {
            alike.entry(child.lines("")).or_default().push(number);
        }
        let mut alike: Vec<_> = alike.into_iter().collect();
        alike.sort_by_key(|(_, numbers)| numbers[0]);
        let folded = alike.into_iter().flat_map(|(mut lines, numbers)| {
            let label =
                if numbers.len() > 1 { format!("{{{}}}", runs(&numbers)) } else { runs(&numbers) };
            lines[0].label.insert_str(0, &label);
            lines
        });
        folded.chain(self.named.iter().flat_map(|(name, child)| child.lines(name))).collect()
    }

    /// Returns at least one line. A node with a single child shares that child's line.
    fn lines(&self, label: &str) -> Vec<Line> {
        let mut below = self.children();
        if self.description.is_none() && below.iter().filter(|line| line.depth == 0).count() == 1 {
            below[0].label.insert_str(0, &format!("{label}."));
            return below;
        }
        below.iter_mut().for_each(|line| line.depth += 1);
        let description = self.description.clone().unwrap_or_default();
        below.insert(0, Line { depth: 0, label: label.to_owned(), description });
        below
    }
}
