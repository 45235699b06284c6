//! Divides the work of a conversion among the members of a team.

use std::ops::Range;

use super::items::Item;

/// Some shards of one item. An item that is copied as records has none.
#[derive(Clone)]
pub(super) struct Portion {
    pub item: usize,
    pub shards: Range<usize>,
}

pub(super) fn whole(items: &[Item], range: Range<usize>) -> Vec<Portion> {
    range.map(|item| Portion { item, shards: 0..items[item].shards.len() }).collect()
}

/// Gives each piece of work to a member, so that each has one stretch of about the same cost. So few
/// of the source's records are read by two members.
pub(super) fn members_for(costs: &[u64], members: usize) -> Vec<usize> {
    let (mut before, total) = (0, costs.iter().map(|&cost| u128::from(cost)).sum::<u128>());
    let member = |&cost: &u64| {
        let middle = before + u128::from(cost / 2);
        before += u128::from(cost);
        (middle * members as u128 / (total + 1)) as usize
    };
    costs.iter().map(member).collect()
}

/// One member's share of the shards. Shards that lie side by side stay together, since the same
/// blocks of the source may hold them all.
pub(super) fn of_shards(items: &mut [Item], member: usize, members: usize) -> Vec<Portion> {
    if members == 1 {
        return whole(items, 0..items.len());
    }
    let (mut pieces, mut costs) = (Vec::new(), Vec::new());
    for (number, item) in items.iter_mut().enumerate() {
        let Some(dtype) = item.dtype else {
            pieces.push(Portion { item: number, shards: 0..0 });
            costs.push(item.record_len());
            continue;
        };
        item.shards.sort_by_key(|shard| shard.cuboid.offsets.first().copied());
        let mut start = 0;
        for row in item.shards.chunk_by(|a, b| a.cuboid.offsets.first() == b.cuboid.offsets.first())
        {
            pieces.push(Portion { item: number, shards: start..start + row.len() });
            costs.push(row.iter().map(|shard| shard.cuboid.volume() * dtype.size).sum());
            start += row.len();
        }
    }
    let mut share = Vec::<Portion>::new();
    for (piece, _) in
        pieces.into_iter().zip(members_for(&costs, members)).filter(|it| it.1 == member)
    {
        match share.last_mut().filter(|last| last.item == piece.item) {
            Some(last) => last.shards.end = piece.shards.end,
            None => share.push(piece),
        }
    }
    share
}
