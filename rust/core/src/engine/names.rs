//! The names of the files in a checkpoint's directory.

use std::path::Path;

use crate::Result;
use crate::error::IoContext;

pub const METADATA: &str = ".metadata";
const DATA_SUFFIX: &str = ".distcp";
const TOKEN_LEN: usize = 16;

/// 64 random bits, so that no two saves use the same name.
pub fn token() -> Result<String> {
    let bits = getrandom::u64().map_err(|cause| std::io::Error::other(cause.to_string()));
    Ok(format!("{:0TOKEN_LEN$x}", bits.during("get random bytes", Path::new(""))?))
}

pub fn data_file(rank: u32, number: usize, token: &str) -> String {
    format!("__{rank}_{number}.{token}{DATA_SUFFIX}")
}

/// The name that stock torch would give one of our data files.
pub(crate) fn without_token(data_file: &str) -> String {
    format!("{}{DATA_SUFFIX}", data_file.split_once('.').map_or(data_file, |(stem, _)| stem))
}

/// `rank` is set for one rank's part of a rank-local save.
pub fn metadata(rank: Option<u32>) -> String {
    rank.map_or_else(|| METADATA.to_owned(), |rank| format!("__{rank}{METADATA}"))
}

pub(crate) fn temporary_metadata(token: &str) -> String {
    format!("{METADATA}.{token}.tmp")
}

/// A directory in which a tool builds what it will publish.
pub fn stage(token: &str) -> String {
    format!(".dcpfast.{token}.tmp")
}

/// The ranks that have a metadata file among `names`, in order.
pub(crate) fn local_ranks(names: &[String]) -> Vec<u32> {
    let rank_of = |name: &String| {
        let rank = name.strip_prefix("__")?.strip_suffix(METADATA)?.parse().ok()?;
        (*name == metadata(Some(rank))).then_some(rank)
    };
    let mut ranks: Vec<_> = names.iter().filter_map(rank_of).collect();
    ranks.sort_unstable();
    ranks
}

/// Whether a replaced checkpoint that names this file may take it along.
pub(crate) fn is_data_file(name: &str) -> bool {
    name.ends_with(DATA_SUFFIX) && !name.contains('/')
}

/// Whether only dcpfast can have made a file of this name.
pub(crate) fn is_ours(name: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_token =
        |text: &str| text.len() == TOKEN_LEN && text.bytes().all(|b| b.is_ascii_hexdigit());
    match name.split('.').collect::<Vec<_>>()[..] {
        ["", "metadata" | "dcpfast", token, "tmp"] => is_token(token),
        [stem, token, "distcp"] => {
            let numbers = stem.strip_prefix("__").and_then(|numbers| numbers.split_once('_'));
            is_token(token) && numbers.is_some_and(|(rank, n)| is_number(rank) && is_number(n))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_are_ours() {
        let token = token().unwrap();
        assert!(is_ours(&data_file(12, 3, &token)) && is_ours(&temporary_metadata(&token)));
        let others =
            ["__0_0.distcp", ".metadata", ".metadata.tmp", "__0_0.backup.distcp", "meta.pt"];
        assert!(!others.into_iter().any(is_ours));
    }
}
