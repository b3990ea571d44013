//! The seek index: places inside a JPEG's Huffman stream from which decoding can start.
//!
//! A file's record is found by a hash of all its bytes, so it can serve no other file. It holds a
//! checksum and then, for each row of MCUs, the same number of points, all as little-endian `u64`.
//! Whoever stores records must give them a new version when anything here changes.

use twox_hash::{XxHash3_64, XxHash3_128};

use super::Header;
use super::blocks::Point;

/// The part of a file's size that its record and its entry in the table may take.
const SHARE: f64 = 0.0095;
/// The key and the offset in the table, and the checksum.
const OVERHEAD: usize = 24;
const MOST_PER_ROW: usize = 16;
/// A point is a bit position and three predictors.
const POSITION_BITS: u32 = 28;
const PREDICTOR_BITS: u32 = 12;

/// Records by key. Nothing in it is trusted.
#[derive(Clone, Copy)]
pub struct Index<'a> {
    /// In rising order.
    pub keys: &'a [u64],
    /// For each key, its record's first word in `words` (high 40 bits) and its length in words.
    pub places: &'a [u64],
    pub words: &'a [u64],
}

/// The two halves of a file's hash: its key, and the seed of its record's checksum.
#[derive(Clone, Copy)]
pub struct Fingerprint {
    pub key: u64,
    seed: u64,
}

impl Fingerprint {
    pub fn of(file: &[u8]) -> Self {
        let hash = XxHash3_128::oneshot(file);
        Self {
            key: hash as u64,
            seed: (hash >> 64) as u64,
        }
    }

    pub fn checksum(self, points: &[u64]) -> u64 {
        XxHash3_64::oneshot_with_seed(self.seed, bytemuck::cast_slice(points))
    }
}

/// What an index holds for a file.
pub enum Found<'a> {
    Points(&'a [u64]),
    Damaged,
    Nothing,
}

/// Looks a file up in the first of `indexes` that knows it.
pub fn find<'a>(indexes: &[Index<'a>], file: &[u8]) -> Found<'a> {
    if indexes.is_empty() {
        return Found::Nothing;
    }
    let file = Fingerprint::of(file);
    let entry = |index: &Index<'a>| Some((*index, index.keys.binary_search(&file.key).ok()?));
    let Some((index, entry)) = indexes.iter().find_map(entry) else {
        return Found::Nothing;
    };
    let record = index.places.get(entry).and_then(|place| {
        let (start, length) = (usize::try_from(place >> 24).ok()?, place % (1 << 24));
        index.words.get(start..)?.get(..length as usize)
    });
    match record {
        Some([checksum, points @ ..]) if *checksum == file.checksum(points) => {
            Found::Points(points)
        }
        _ => Found::Damaged,
    }
}

/// How many points in each row a file of `size` bytes can afford and use.
pub(super) fn per_row(header: &Header, size: usize) -> usize {
    let (across, down) = header.grid();
    if 4 * header.interval <= across {
        return 0; // Its restart markers serve as well.
    }
    let budget = ((size as f64 * SHARE) as usize).saturating_sub(OVERHEAD);
    (budget / 8 / down)
        .min(across.div_ceil(4))
        .min(MOST_PER_ROW)
}

/// The MCU of a row at which the `index`-th of its `count` points lies. They are densest at the
/// left, where most crops start.
pub(super) fn column(index: usize, count: usize, across: usize) -> usize {
    3 * across * index * (index + count) / (8 * count * count)
}

/// `None` if the point does not fit in a word.
pub(super) fn pack(point: Point) -> Option<u64> {
    let field = |word: u64, &predictor: &i16| {
        word << PREDICTOR_BITS | (predictor as u64 % (1 << PREDICTOR_BITS))
    };
    let word = point.predictors.iter().fold(point.position as u64, field);
    (unpack(word) == point).then_some(word)
}

pub(super) fn unpack(word: u64) -> Point {
    let field = |index| (word << (POSITION_BITS + index * PREDICTOR_BITS)) as i64;
    Point {
        position: (word >> (64 - POSITION_BITS)) as usize,
        predictors: [0, 1, 2].map(|index| (field(index) >> (64 - PREDICTOR_BITS)) as i16),
    }
}
