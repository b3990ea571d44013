//! Downloaded chunks on disk, which are checked as they are read.
//!
//! A chunk's file holds its data and then a checksum for each block of the data. A checksum also
//! depends on the file's name and the block's place, so sound bytes in a wrong place fail too.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use crate::ranges::Range;

pub const BLOCK: usize = 4096;
const SUM: usize = size_of::<u64>();

fn checksum(key: u64, number: usize, block: &[u8]) -> [u8; SUM] {
    (XxHash3_64::oneshot(block) ^ key.wrapping_add(number as u64)).to_le_bytes()
}

/// Computes the checksums of a chunk from its data, which arrives in pieces of any size.
pub struct Checksums {
    key: u64,
    block: Vec<u8>,
    sums: Vec<u8>,
}

impl Checksums {
    pub fn new(name: &[u8]) -> Self {
        Self {
            key: XxHash3_64::oneshot(name),
            block: Vec::with_capacity(BLOCK),
            sums: Vec::new(),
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

    /// The bytes that follow the data in the file.
    pub fn finish(&mut self) -> &[u8] {
        if !self.block.is_empty() {
            self.end_block();
        }
        &self.sums
    }

    fn end_block(&mut self) {
        let sum = checksum(self.key, self.sums.len() / SUM, &self.block);
        self.sums.extend(sum);
        self.block.clear();
    }
}

/// Fills `out` with the ranges, back to back, and returns whether all were there and sound.
///
/// `chunk` gives the path of a range's file and the size of its data, within which the range must
/// lie. A file that is cut or damaged is removed, so that it will be downloaded again.
pub fn read(ranges: &[Range], chunk: impl Fn(usize) -> (PathBuf, usize), out: &mut [u8]) -> bool {
    let mut placed: Vec<(Range, usize)> = Vec::with_capacity(ranges.len());
    let mut at = 0;
    for &range in ranges.iter().filter(|range| range.length > 0) {
        match placed.last_mut() {
            Some((run, _))
                if run.file == range.file && run.start + run.length as u64 == range.start =>
            {
                run.length += range.length
            }
            _ => placed.push((range, at)),
        }
        at += range.length;
    }
    placed.sort_unstable_by_key(|(range, _)| (range.file, range.start));
    let mut sound = true;
    for placed in placed.chunk_by(|a, b| a.0.file == b.0.file) {
        let (path, size) = chunk(placed[0].0.file);
        let Ok(file) = File::open(&path) else {
            sound = false;
            continue;
        };
        if read_file(&file, &path, size, placed, out).is_err() {
            sound = false;
            let _ = fs::remove_file(&path);
        }
    }
    sound
}

/// Reads ranges that are sorted by their start. Whole blocks go straight into `out`.
fn read_file(
    file: &File,
    path: &Path,
    size: usize,
    placed: &[(Range, usize)],
    out: &mut [u8],
) -> io::Result<()> {
    let key = XxHash3_64::oneshot(path.file_name().unwrap_or_default().as_bytes());
    let mut sums = vec![0; size.div_ceil(BLOCK) * SUM];
    file.read_exact_at(&mut sums, size as u64)?;
    let read_blocks = |first: usize, blocks: &mut [u8]| {
        file.read_exact_at(blocks, (first * BLOCK) as u64)?;
        let sound = (first..)
            .zip(blocks.chunks(BLOCK))
            .all(|(number, block)| checksum(key, number, block) == sums[number * SUM..][..SUM]);
        sound
            .then_some(())
            .ok_or(io::Error::from(ErrorKind::InvalidData))
    };
    let (mut block, mut held) = ([0; BLOCK], None);
    for &(range, at) in placed {
        let (mut position, mut rest) = (range.start as usize, &mut out[at..][..range.length]);
        while !rest.is_empty() {
            let (number, offset) = (position / BLOCK, position % BLOCK);
            let mut length = rest.len() / BLOCK * BLOCK;
            if offset == 0 && length > 0 {
                read_blocks(number, &mut rest[..length])?;
            } else {
                if held.replace(number) != Some(number) {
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
