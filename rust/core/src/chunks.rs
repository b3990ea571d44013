//! Cached chunks of remote files, which are verified as they are read.
//!
//! A chunk file holds the data, followed by one checksum for each block of the data. A checksum
//! also covers the file's name and the block's number, so intact bytes in the wrong location are
//! detected too.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use crate::ranges::{Range, merge_adjacent};

pub const BLOCK: usize = 4096;
const CHECKSUM_SIZE: usize = size_of::<u64>();

fn checksum(key: u64, number: usize, block: &[u8]) -> [u8; CHECKSUM_SIZE] {
    (XxHash3_64::oneshot(block) ^ key.wrapping_add(number as u64)).to_le_bytes()
}

/// Computes the checksums of a chunk from its data, which arrives in pieces of any size.
pub struct Checksums {
    key: u64,
    block: Vec<u8>,
    checksums: Vec<u8>,
}

impl Checksums {
    pub fn new(name: &[u8]) -> Self {
        Self {
            key: XxHash3_64::oneshot(name),
            block: Vec::with_capacity(BLOCK),
            checksums: Vec::new(),
        }
    }

    pub fn update(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            let (head, rest) = data.split_at(data.len().min(BLOCK - self.block.len()));
            self.block.extend_from_slice(head);
            if self.block.len() == BLOCK {
                self.end_block();
            }
            data = rest;
        }
    }

    /// Returns the checksums, which are to be written after the data.
    pub fn finish(&mut self) -> &[u8] {
        if !self.block.is_empty() {
            self.end_block();
        }
        &self.checksums
    }

    fn end_block(&mut self) {
        let sum = checksum(self.key, self.checksums.len() / CHECKSUM_SIZE, &self.block);
        self.checksums.extend(sum);
        self.block.clear();
    }
}

/// Reads the ranges into `out`, back to back. Returns whether all of them were cached and intact.
///
/// `path_and_size` maps a file number to the chunk's path and the size of its data. Each range must
/// lie within that size. A truncated or corrupt file is deleted, so that it will be downloaded
/// again.
pub fn read(
    ranges: &[Range],
    path_and_size: impl Fn(usize) -> (PathBuf, usize),
    out: &mut [u8],
) -> bool {
    let mut runs = merge_adjacent(ranges);
    runs.sort_unstable_by_key(|(range, _)| (range.file, range.start));
    let mut valid = true;
    for runs in runs.chunk_by(|a, b| a.0.file == b.0.file) {
        let (path, size) = path_and_size(runs[0].0.file);
        let Ok(file) = File::open(&path) else {
            valid = false;
            continue;
        };
        if read_file(&file, &path, size, runs, out).is_err() {
            valid = false;
            let _ = fs::remove_file(&path);
        }
    }
    valid
}

/// Reads the runs of one file, which must be sorted by their start. Complete blocks are read
/// directly into `out`.
fn read_file(
    file: &File,
    path: &Path,
    size: usize,
    runs: &[(Range, usize)],
    out: &mut [u8],
) -> io::Result<()> {
    let key = XxHash3_64::oneshot(path.file_name().unwrap_or_default().as_bytes());
    let mut checksums = vec![0; size.div_ceil(BLOCK) * CHECKSUM_SIZE];
    file.read_exact_at(&mut checksums, size as u64)?;
    let read_blocks = |first: usize, blocks: &mut [u8]| {
        file.read_exact_at(blocks, (first * BLOCK) as u64)?;
        let valid = (first..).zip(blocks.chunks(BLOCK)).all(|(number, block)| {
            checksum(key, number, block) == checksums[number * CHECKSUM_SIZE..][..CHECKSUM_SIZE]
        });
        valid
            .then_some(())
            .ok_or(io::Error::from(ErrorKind::InvalidData))
    };
    let (mut block, mut cached_block) = ([0; BLOCK], None);
    for &(range, at) in runs {
        let (mut position, mut rest) = (range.start as usize, &mut out[at..][..range.length]);
        while !rest.is_empty() {
            let (number, offset) = (position / BLOCK, position % BLOCK);
            let mut length = rest.len() / BLOCK * BLOCK;
            if offset == 0 && length > 0 {
                read_blocks(number, &mut rest[..length])?;
            } else {
                if cached_block.replace(number) != Some(number) {
                    read_blocks(number, &mut block[..BLOCK.min(size - number * BLOCK)])?;
                }
                length = rest.len().min(BLOCK - offset);
                rest[..length].copy_from_slice(&block[offset..][..length]);
            }
            (position, rest) = (position + length, &mut rest[length..]);
        }
    }
    Ok(())
}
