//! Checksums of cached data, and the evidence that a local file is still what it was.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use twox_hash::XxHash3_64;

/// An index has one checksum for each block of this many bytes.
pub const BLOCK: usize = 4096;
/// Files are hashed in pieces of at most this many bytes.
const PIECE: u64 = 64 << 10;

/// The checksum of one block of `data`, if there is such a block. The last one may be short.
pub fn block_checksum(data: &[u8], block: usize) -> Option<u64> {
    data.chunks(BLOCK).nth(block).map(XxHash3_64::oneshot)
}

pub fn modified_ns(status: &Metadata) -> i64 {
    nanoseconds(status.mtime(), status.mtime_nsec())
}

/// The time of the last change to a file's content or attributes, which no program can set.
pub fn changed_ns(status: &Metadata) -> i64 {
    nanoseconds(status.ctime(), status.ctime_nsec())
}

fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.wrapping_mul(1_000_000_000).wrapping_add(fraction)
}

/// A hash of a file's size, times and inode number, which is never 0.
pub fn signature(status: &Metadata) -> i64 {
    let (size, inode) = (status.size() as i64, status.ino() as i64);
    let parts = [size, modified_ns(status), changed_ns(status), inode];
    XxHash3_64::oneshot(parts.map(i64::to_le_bytes).as_flattened()) as i64 | 1
}

/// A hash of a whole file or, if it has more than `most` bytes, of evenly spaced pieces that
/// take at most that many and include both ends.
pub fn hash_file(file: &File, most: u64) -> io::Result<u64> {
    let size = file.metadata()?.size();
    let whole = size <= most;
    let piece = if whole { PIECE } else { PIECE.min(most / 2) }.max(1);
    let count = if whole {
        size.div_ceil(piece)
    } else {
        (most / piece).max(2)
    };
    let mut buffer = vec![0; piece.min(size) as usize];
    let mut hash = XxHash3_64::oneshot(&size.to_le_bytes());
    for number in 0..count {
        let start = if whole {
            number * piece
        } else {
            ((size - piece) as u128 * number as u128 / (count - 1) as u128) as u64
        };
        let bytes = &mut buffer[..piece.min(size - start) as usize];
        file.read_exact_at(bytes, start)?;
        hash = XxHash3_64::oneshot_with_seed(hash, bytes);
    }
    Ok(hash)
}
