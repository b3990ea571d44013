//! Sequence packing: plans best-fit packs and fills them. Saved loader states depend on the plan.

use std::cmp::Reverse;
use std::collections::BTreeSet;

pub mod fill;

/// Assigns each sequence to a pack of `length` items by best-fit decreasing, and returns the pack
/// numbers. Returns `None` if a sequence is empty or longer than a pack.
///
/// Packs are numbered in the order in which their first sequences appear in `sizes`.
pub fn best_fit(sizes: &[i64], length: i64) -> Option<Vec<i64>> {
    if !sizes.iter().all(|size| (1..=length).contains(size)) {
        return None;
    }
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_key(|&sequence| Reverse(sizes[sequence]));
    let mut packs = vec![0; sizes.len()];
    let mut free_space = BTreeSet::new();
    for sequence in order {
        let tightest = free_space.range((sizes[sequence], 0)..).next().copied();
        let (free, pack) = tightest.unwrap_or((length, free_space.len()));
        free_space.remove(&(free, pack));
        free_space.insert((free - sizes[sequence], pack));
        packs[sequence] = pack;
    }
    let (mut new_numbers, mut count) = (vec![None; free_space.len()], 0);
    let renumber = |pack: usize| {
        *new_numbers[pack].get_or_insert_with(|| {
            count += 1;
            count - 1
        })
    };
    Some(packs.into_iter().map(renumber).collect())
}

/// Places pieces one after another in packs of `length` items. The pack in `slots[i]` has the next
/// `counts[i]` pieces. Returns each piece's slot, its number in the pack from 1, and its destination.
pub fn place_pieces(
    slots: &[i64],
    counts: &[i64],
    sizes: &[i64],
    length: i64,
) -> Option<[Vec<i64>; 3]> {
    let [mut packs, mut segments, mut targets] = [(); 3].map(|()| Vec::with_capacity(sizes.len()));
    let mut sizes = sizes.iter();
    for (&slot, &count) in slots.iter().zip(counts) {
        let mut target = slot.checked_mul(length)?;
        for segment in 1..=count {
            packs.push(slot);
            segments.push(segment);
            targets.push(target);
            target = target.checked_add(*sizes.next()?)?;
        }
    }
    sizes.next().is_none().then_some([packs, segments, targets])
}

fn span(start: i64, size: i64) -> Option<std::ops::Range<usize>> {
    let start = usize::try_from(start).ok()?;
    Some(start..start.checked_add(usize::try_from(size).ok()?)?)
}

/// Copies `sizes[i]` items of `width` bytes from `starts[i]` in `sources[which[i]]` to
/// `destinations[i]` in `out`. Without `which`, every run comes from the first source.
pub fn copy_runs(
    sources: &[&[u8]],
    which: Option<&[i64]>,
    [starts, sizes, destinations]: [&[i64]; 3],
    width: usize,
    out: &mut [u8],
) -> Option<()> {
    let bytes = |start, size| {
        let items = span(start, size)?;
        Some(items.start.checked_mul(width)?..items.end.checked_mul(width)?)
    };
    for (run, ((&start, &size), &destination)) in
        starts.iter().zip(sizes).zip(destinations).enumerate()
    {
        let number = which.map_or(Some(0), |which| usize::try_from(*which.get(run)?).ok())?;
        out.get_mut(bytes(destination, size)?)?
            .copy_from_slice(sources.get(number)?.get(bytes(start, size)?)?);
    }
    Some(())
}
