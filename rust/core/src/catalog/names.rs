//! The names of a run's folders, and of the catalog's own files in them.

pub(super) const MARKER: &str = ".dcpfast-unfinished";
/// The most bytes of a refusal that are shown.
pub(super) const MAX_REFUSAL_LEN: u64 = 64 << 10;
const STEP_DIGITS: usize = 6;
const RESCUE_ID_LEN: usize = 8;

/// One folder of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub step: u64,
    /// The id that all folders of one rescue share, even if they are of different steps. `None`
    /// for a periodic checkpoint.
    pub rescue: Option<String>,
}

impl Entry {
    pub fn of_step(step: u64) -> Self {
        Self { name: format!("step-{step:0STEP_DIGITS$}"), step, rescue: None }
    }

    /// `id` has eight hex digits.
    pub fn of_rescue(step: u64, id: &str) -> Self {
        Self {
            name: format!("rescue-{step:0STEP_DIGITS$}-{id}"),
            step,
            rescue: Some(id.to_owned()),
        }
    }

    /// `None` for a name that is not one of the catalog's.
    pub fn parse(name: String) -> Option<Self> {
        let is_id = |id: &str| {
            id.len() == RESCUE_ID_LEN && id.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
        };
        let (digits, rescue) = match name.split('-').collect::<Vec<_>>()[..] {
            ["step", digits] => (digits, None),
            ["rescue", digits, id] if is_id(id) => (digits, Some(id.to_owned())),
            _ => return None,
        };
        let step = number(digits).filter(|_| digits.len() >= STEP_DIGITS)?;
        Some(Self { name, step, rescue })
    }
}

pub(super) fn refusal(rank: u32) -> String {
    format!("__{rank}.refused")
}

pub(super) fn refusing_rank(name: &str) -> Option<u32> {
    let rank = name.strip_prefix("__")?.strip_suffix(".refused")?.parse().ok()?;
    (name == refusal(rank)).then_some(rank)
}

fn number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_back() {
        let entries = [Entry::of_step(7), Entry::of_step(1 << 40), Entry::of_rescue(0, "0123abcd")];
        assert_eq!(entries[2].name, "rescue-000000-0123abcd");
        for entry in entries {
            assert_eq!(Entry::parse(entry.name.clone()), Some(entry));
        }
    }

    #[test]
    fn other_names_are_no_entries() {
        let too_large = format!("step-{}", "9".repeat(30));
        let others = ["best", "step-7", "step-+00007", "step-000007-old", "rescue-000007-0123ABCD"];
        for name in others.into_iter().chain([&*too_large]) {
            assert_eq!(Entry::parse(name.to_owned()), None, "{name}");
        }
    }
}
