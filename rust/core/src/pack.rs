//! Packing: the best-fit plan, on which saved loader states depend, and the filling of packs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

/// The pack of each piece under best fit, longest first; none if a piece is longer than a pack.
/// Packs are numbered in the order of their first pieces.
pub fn best_fit(sizes: &[i64], length: i64) -> Option<Vec<i64>> {
    if !sizes.iter().all(|size| (1..=length).contains(size)) {
        return None;
    }
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_key(|&piece| Reverse(sizes[piece]));
    let mut packs = vec![0; sizes.len()];
    let mut rooms = BTreeSet::new();
    for piece in order {
        let tightest = rooms.range((sizes[piece], 0)..).next().copied();
        let (room, pack) = tightest.unwrap_or((length, rooms.len()));
        rooms.remove(&(room, pack));
        rooms.insert((room - sizes[piece], pack));
        packs[piece] = pack;
    }
    let (mut numbers, mut count) = (vec![None; rooms.len()], 0);
    let renumber = |pack: usize| {
        *numbers[pack].get_or_insert_with(|| {
            count += 1;
            count - 1
        })
    };
    Some(packs.into_iter().map(renumber).collect())
}

fn span(start: i64, size: i64) -> Option<std::ops::Range<usize>> {
    let start = usize::try_from(start).ok()?;
    Some(start..start.checked_add(usize::try_from(size).ok()?)?)
}

/// Copies `sizes[i]` items of `width` bytes from `starts[i]` in `sources[which[i]]` to `places[i]`
/// in `out`. With no `which`, all come from the first source.
pub fn copy_runs(
    sources: &[&[u8]],
    which: Option<&[i64]>,
    [starts, sizes, places]: [&[i64]; 3],
    width: usize,
    out: &mut [u8],
) -> Option<()> {
    let bytes = |start, size| {
        let items = span(start, size)?;
        Some(items.start.checked_mul(width)?..items.end.checked_mul(width)?)
    };
    for (run, ((&start, &size), &place)) in starts.iter().zip(sizes).zip(places).enumerate() {
        let number = which.map_or(Some(0), |which| usize::try_from(*which.get(run)?).ok())?;
        out.get_mut(bytes(place, size)?)?
            .copy_from_slice(sources.get(number)?.get(bytes(start, size)?)?);
    }
    Some(())
}

/// Fills `sizes[i]` numbers from `places[i]` on with `values[i]`.
pub fn fill_runs(values: &[i64], sizes: &[i64], places: &[i64], out: &mut [i32]) -> Option<()> {
    for ((&value, &size), &place) in values.iter().zip(sizes).zip(places) {
        out.get_mut(span(place, size)?)?
            .fill(i32::try_from(value).ok()?);
    }
    Some(())
}
