//! The shuffle of packs within a window. Saved loader states depend on these exact results.

use crate::order::mix;

pub mod epoch;

/// Two packs offer each other the subsets of at most this many of their pieces.
const OFFERED_PIECES: usize = 5;

/// Yields the entries of a window that overlap `start..stop`: where the range starts in each, how
/// much it has there, and the entry's values.
///
/// An entry is `width` numbers. The first is its offset, and it ends at the next entry's offset.
/// The last entry only marks the end.
pub fn overlapping(
    window: &[i64],
    width: usize,
    start: i64,
    stop: i64,
) -> impl Iterator<Item = (i64, i64, &[i64])> {
    let offset = move |entry: usize| window[entry * width];
    let entries = window.len() / width;
    let (mut low, mut high) = (0, entries);
    while high - low > 1 {
        let middle = (low + high) / 2;
        if offset(middle) <= start {
            low = middle;
        } else {
            high = middle;
        }
    }
    (low..entries.saturating_sub(1))
        .take_while(move |&entry| offset(entry) < stop)
        .filter_map(move |entry| {
            let (first, last) = (offset(entry).max(start), offset(entry + 1).min(stop));
            let values = &window[entry * width + 1..(entry + 1) * width];
            (first < last).then_some((first - offset(entry), last - first, values))
        })
}

struct Random {
    key: u64,
    draws: u64,
}

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.draws += 1;
        ((u128::from(mix(self.key, self.draws)) * limit as u128) >> 64) as usize
    }

    fn shuffle(&mut self, items: &mut [usize]) {
        for index in 1..items.len() {
            items.swap(index, self.below(index + 1));
        }
    }
}

/// Deals the pieces of some packs anew, so that as many packs still hold them all.
///
/// Pack `i` has the next `counts[i]` of the pieces, and at most `length` tokens. First, pieces of
/// equal size change places at random. Then each pack tries to exchange some pieces with the next,
/// which also moves those whose size is unique. Returns the pieces' indices, pack after pack, and
/// the new counts; or `None` if the arguments do not describe such packs.
pub fn remix(sizes: &[i64], counts: &[i64], length: i64, key: u64) -> Option<(Vec<i64>, Vec<i64>)> {
    let total = counts.iter().try_fold(0, |sum: usize, &count| {
        sum.checked_add(usize::try_from(count).ok()?)
    })?;
    if total != sizes.len() || length > 1 << 30 || !sizes.iter().all(|s| (1..=length).contains(s)) {
        return None;
    }
    let mut random = Random { key, draws: 0 };
    let mut by_size: Vec<(i64, usize)> = sizes.iter().copied().zip(0..).collect();
    by_size.sort_unstable();
    let mut pieces: Vec<usize> = (0..total).collect();
    for equal in by_size.chunk_by(|a, b| a.0 == b.0) {
        for index in 1..equal.len() {
            pieces.swap(equal[index].1, equal[random.below(index + 1)].1);
        }
    }
    let (mut order, mut new_counts) = (Vec::with_capacity(total), Vec::new());
    let (mut pack, mut next, mut rest) = (Vec::new(), Vec::new(), &pieces[..]);
    for number in 0..=counts.len() {
        let (own, later) = rest.split_at(counts.get(number).map_or(0, |&count| count as usize));
        rest = later;
        next.extend(own);
        exchange(&mut pack, &mut next, sizes, length, &mut random);
        if number > 0 {
            random.shuffle(&mut pack);
            new_counts.push(pack.len() as i64);
            order.extend(pack.drain(..).map(|piece| piece as i64));
        }
        std::mem::swap(&mut pack, &mut next);
    }
    Some((order, new_counts))
}

/// Exchanges some pieces of two packs, if there is a way in which both still fit.
fn exchange(a: &mut Vec<usize>, b: &mut Vec<usize>, sizes: &[i64], length: i64, rng: &mut Random) {
    if a.is_empty() || b.is_empty() {
        return;
    }
    let mut offer = |pack: &mut Vec<usize>| {
        rng.shuffle(pack);
        let (mut sums, offered) = ([0; 1 << OFFERED_PIECES], pack.len().min(OFFERED_PIECES));
        for subset in 1..1_usize << offered {
            let piece = pack[subset.trailing_zeros() as usize];
            sums[subset] = sums[subset & (subset - 1)] + sizes[piece];
        }
        let free = length - pack.iter().map(|&piece| sizes[piece]).sum::<i64>();
        (sums, (1_usize << offered) - 1, free)
    };
    let ((a_sums, a_last, a_free), (b_sums, b_last, b_free)) = (offer(a), offer(b));
    // Exchanging everything would change nothing.
    let everything = ((1 << a.len().min(32)) - 1, (1 << b.len().min(32)) - 1);
    let first = rng.below(a_last);
    let found = (0..a_last).find_map(|step| {
        let given = (first + step) % a_last + 1;
        let fits = a_sums[given] - b_free..=a_sums[given] + a_free;
        (1..=b_last)
            .find(|&taken| fits.contains(&b_sums[taken]) && (given, taken) != everything)
            .map(|taken| (given, taken))
    });
    if let Some((given, taken)) = found {
        let (given, taken) = (remove_subset(a, given), remove_subset(b, taken));
        a.extend(taken);
        b.extend(given);
    }
}

fn remove_subset(pack: &mut Vec<usize>, subset: usize) -> Vec<usize> {
    let chosen = (0..OFFERED_PIECES)
        .rev()
        .filter(|index| subset >> index & 1 == 1);
    chosen.map(|index| pack.swap_remove(index)).collect()
}
