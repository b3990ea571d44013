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

/// Copies `sizes[i]` bytes from `starts[i]` in `source` to `places[i]` in `out`.
pub fn copy_runs(
    source: &[u8],
    starts: &[i64],
    sizes: &[i64],
    places: &[i64],
    out: &mut [u8],
) -> Option<()> {
    for ((&start, &size), &place) in starts.iter().zip(sizes).zip(places) {
        out.get_mut(span(place, size)?)?
            .copy_from_slice(source.get(span(start, size)?)?);
    }
    Some(())
}

/// Fills `sizes[i]` numbers from `places[i]` on with `firsts[i]`, `firsts[i] + step` and so on.
pub fn count_runs(
    firsts: &[i64],
    step: i32,
    sizes: &[i64],
    places: &[i64],
    out: &mut [i32],
) -> Option<()> {
    for ((&first, &size), &place) in firsts.iter().zip(sizes).zip(places) {
        let mut value = i32::try_from(first).ok()?;
        for number in out.get_mut(span(place, size)?)? {
            *number = value;
            value = value.wrapping_add(step);
        }
    }
    Some(())
}
