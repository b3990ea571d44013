//! Checksums of cached data, and signatures and hashes that detect changes to local files.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use twox_hash::XxHash3_64;

/// An index has one checksum for each block of this many bytes.
pub const BLOCK: usize = 4096;
/// Files are hashed in pieces of at most this many bytes.
const PIECE: u64 = 64 << 10;

/// Returns the checksum of one block of `data`, or `None` if there is no such block. The last block
/// may be shorter than the others.
pub fn block_checksum(data: &[u8], block: usize) -> Option<u64> {
    data.chunks(BLOCK).nth(block).map(XxHash3_64::oneshot)
}

pub fn modified_ns(metadata: &Metadata) -> i64 {
    nanoseconds(metadata.mtime(), metadata.mtime_nsec())
}

/// Returns the time of the last change to a file's content or attributes (its `ctime`). Unlike the
/// modification time, programs cannot set it.
pub fn changed_ns(metadata: &Metadata) -> i64 {
    nanoseconds(metadata.ctime(), metadata.ctime_nsec())
}

fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.wrapping_mul(1_000_000_000).wrapping_add(fraction)
}

/// Returns a hash of a file's size, times and inode number. The hash is never 0.
pub fn signature(metadata: &Metadata) -> i64 {
    let (size, inode) = (metadata.size() as i64, metadata.ino() as i64);
    let parts = [size, modified_ns(metadata), changed_ns(metadata), inode];
    XxHash3_64::oneshot(parts.map(i64::to_le_bytes).as_flattened()) as i64 | 1
}

/// Hashes a file. If it is larger than `max_bytes`, only evenly spaced pieces are hashed. They
/// include both ends of the file and add up to at most `max_bytes`.
pub fn hash_file(file: &File, max_bytes: u64) -> io::Result<u64> {
    let size = file.metadata()?.size();
    let hash_all = size <= max_bytes;
    let piece = if hash_all {
        PIECE
    } else {
        PIECE.min(max_bytes / 2)
    }
    .max(1);
    let count = if hash_all {
        size.div_ceil(piece)
    } else {
        (max_bytes / piece).max(2)
    };
    let mut buffer = vec![0; piece.min(size) as usize];
    let mut hash = XxHash3_64::oneshot(&size.to_le_bytes());
    for number in 0..count {
        let start = if hash_all {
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
