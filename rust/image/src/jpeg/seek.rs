//! The seek index, which stores positions in a JPEG's Huffman stream from which decoding can start.
//!
//! A file's record is keyed by a hash of all its bytes, so it cannot be applied to another file.
//! The record holds a checksum and then the same number of points for each row of MCUs, all as
//! little-endian `u64`. Any change to this format needs a new version number in
//! `stoker.features.image.seek`.

use twox_hash::{XxHash3_64, XxHash3_128};

use super::Header;
use super::runs::SeekPoint;

/// The maximum size of a file's record and table entry, as a fraction of the file's size.
const MAX_SIZE_FRACTION: f64 = 0.0095;
/// The bytes per file for the key, the offset and the checksum.
const OVERHEAD: usize = 24;
const MAX_POINTS_PER_ROW: usize = 16;
/// A packed point holds a bit position and three DC predictors.
const POSITION_BITS: u32 = 28;
const PREDICTOR_BITS: u32 = 12;

/// A table of records by key. Its contents are untrusted, and are checked on look-up.
#[derive(Clone, Copy)]
pub struct Index<'a> {
    /// Sorted in ascending order.
    pub keys: &'a [u64],
    /// For each key, its record's offset in `words` (high 40 bits) and length (low 24 bits).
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

/// The result of looking a file up.
pub enum Lookup<'a> {
    Points(&'a [u64]),
    Damaged,
    Missing,
}

/// Looks a file up in the first of `indexes` that has its key.
pub fn find<'a>(indexes: &[Index<'a>], file: &[u8]) -> Lookup<'a> {
    if indexes.is_empty() {
        return Lookup::Missing;
    }
    let file = Fingerprint::of(file);
    let entry = |index: &Index<'a>| Some((*index, index.keys.binary_search(&file.key).ok()?));
    let Some((index, entry)) = indexes.iter().find_map(entry) else {
        return Lookup::Missing;
    };
    let record = index.places.get(entry).and_then(|place| {
        let (start, length) = (usize::try_from(place >> 24).ok()?, place % (1 << 24));
        index.words.get(start..)?.get(..length as usize)
    });
    match record {
        Some([checksum, points @ ..]) if *checksum == file.checksum(points) => {
            Lookup::Points(points)
        }
        _ => Lookup::Damaged,
    }
}

/// Returns the number of points to store for each row of MCUs, for a file of `file_size` bytes.
pub(super) fn points_per_row(header: &Header, file_size: usize) -> usize {
    let (across, down) = header.mcu_counts();
    if 4 * header.interval <= across {
        return 0; // Restart markers this frequent already serve as seek points.
    }
    let budget = ((file_size as f64 * MAX_SIZE_FRACTION) as usize).saturating_sub(OVERHEAD);
    (budget / 8 / down)
        .min(across.div_ceil(4))
        .min(MAX_POINTS_PER_ROW)
}

/// Returns the MCU column of point `index` out of a row's `count` points. The points are densest at
/// the left, where most crops start.
pub(super) fn column(index: usize, count: usize, across: usize) -> usize {
    // With t = index / count, this is 3/8 * t * (t + 1) of the width, which approaches 3/4.
    3 * across * index * (index + count) / (8 * count * count)
}

/// Packs a point into one word, or returns `None` if it does not fit.
pub(super) fn pack(point: SeekPoint) -> Option<u64> {
    let field = |word: u64, &predictor: &i16| {
        word << PREDICTOR_BITS | (predictor as u64 % (1 << PREDICTOR_BITS))
    };
    let word = point.predictors.iter().fold(point.position as u64, field);
    (unpack(word) == point).then_some(word)
}

pub(super) fn unpack(word: u64) -> SeekPoint {
    let field = |index| (word << (POSITION_BITS + index * PREDICTOR_BITS)) as i64;
    SeekPoint {
        position: (word >> (64 - POSITION_BITS)) as usize,
        predictors: [0, 1, 2].map(|index| (field(index) >> (64 - PREDICTOR_BITS)) as i16),
    }
}
