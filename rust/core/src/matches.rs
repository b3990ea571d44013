//! Finds long runs of decoded bytes in the file that they were decoded from.
//!
//! Compressors copy bytes that they cannot shorten, such as most of a JPEG image. The search
//! compares bytes, so it needs no knowledge of the file's format or codec.

/// The original is indexed at every multiple of this many bytes.
const STRIDE: usize = 1024;
/// A shorter match is not worth a read of its own.
const MIN_LENGTH: usize = 2 * STRIDE;
/// After searching `MIN_LENGTH` positions in vain, the search skips this many bytes.
const SKIP: usize = 14 * STRIDE;

/// The `length` bytes at `start` in the searched data equal those at `source` in the original.
#[derive(Debug, PartialEq)]
pub struct Match {
    pub start: usize,
    pub source: usize,
    pub length: usize,
}

/// A hash table of the eight bytes at each multiple of `STRIDE` in an original.
pub struct MatchIndex {
    /// Each slot has 32 bits of the hash, and the number of the stride.
    slots: Vec<(u32, u32)>,
}

impl MatchIndex {
    pub fn new(original: &[u8]) -> Self {
        let mut slots = vec![(0, 0); (2 * original.len() / STRIDE).next_power_of_two()];
        for (number, stride) in (0..=u32::MAX).zip(original.chunks(STRIDE)) {
            if let Some((slot, tag)) = hash(stride, slots.len()) {
                slots[slot] = (tag, number);
            }
        }
        Self { slots }
    }

    /// Returns an early match between `data` and the `original` that was indexed.
    ///
    /// `hint` is where the previous match ended in the original. The next one usually starts there.
    pub fn find(&self, original: &[u8], data: &[u8], hint: usize) -> Option<Match> {
        if data.len().min(original.len()) < MIN_LENGTH {
            return None;
        }
        let probe = &data[STRIDE..][..8];
        let mut nearby = original.get(hint..)?.windows(8).take(MIN_LENGTH);
        let near = nearby.position(|window| window == probe);
        near.and_then(|offset| extend(original, hint + offset, data, STRIDE))
            .or_else(|| self.search(original, data))
    }

    fn search(&self, original: &[u8], data: &[u8]) -> Option<Match> {
        for first in (0..data.len()).step_by(MIN_LENGTH + SKIP) {
            for at in first..first + MIN_LENGTH {
                let (slot, tag) = hash(data.get(at..)?, self.slots.len())?;
                let (stored_tag, number) = self.slots[slot];
                if stored_tag == tag
                    && let Some(found) = extend(original, number as usize * STRIDE, data, at)
                {
                    return Some(found);
                }
            }
        }
        None
    }
}

/// Returns the run of equal bytes around `original[source]` and `data[at]`, if it is long enough.
fn extend(original: &[u8], source: usize, data: &[u8], at: usize) -> Option<Match> {
    let (before, after) = original.split_at_checked(source)?;
    let ahead = common_prefix(&data[at..], after);
    let pairs = data[..at].iter().rev().zip(before.iter().rev());
    let behind = pairs.take_while(|(a, b)| a == b).count();
    (behind + ahead >= MIN_LENGTH).then(|| Match {
        start: at - behind,
        source: source - behind,
        length: behind + ahead,
    })
}

/// Returns a slot and a tag for the first eight bytes. `slots` is a power of two.
fn hash(data: &[u8], slots: usize) -> Option<(usize, u32)> {
    let hash = u64::from_le_bytes(*data.first_chunk()?).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Some(((hash >> 40) as usize & (slots - 1), (hash >> 8) as u32))
}

fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    const STEP: usize = 512;
    let steps = a.chunks_exact(STEP).zip(b.chunks_exact(STEP));
    let whole = STEP * steps.take_while(|(a, b)| a == b).count();
    let rest = a[whole..].iter().zip(&b[whole..]);
    whole + rest.take_while(|(a, b)| a == b).count()
}
