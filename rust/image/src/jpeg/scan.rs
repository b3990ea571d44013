//! The entropy-coded data, with byte stuffing and markers removed so that it allows random access.

use std::ops::Range;

use wide::u8x32;

use super::header::marker;
use super::{DecodeError, Header};
use crate::simd::scratch;

/// Bit positions must fit in 32 bits, with room to run past the end.
const MAX_SCAN_BYTES: usize = 1 << 28;

#[derive(Default)]
pub struct Scan {
    buffer: Vec<u8>,
    /// The byte offset at which each restart interval starts, followed by the end of the last one.
    bounds: Vec<usize>,
}

impl Scan {
    /// Loads the only scan of a sequential file.
    pub fn load(&mut self, header: &Header) -> Result<(), DecodeError> {
        self.clear();
        if !self.append(header.scan)?.starts_with(&[0xFF, marker::EOI]) {
            return Err(DecodeError::Unsupported);
        }
        let (across, down) = header.mcu_counts();
        match self.interval_count() >= (across * down).div_ceil(header.interval) {
            true => Ok(()),
            false => Err(DecodeError::Truncated),
        }
    }

    pub fn clear(&mut self) {
        self.bounds.clear();
        self.bounds.push(0);
    }

    /// Appends a scan without its stuffing, and records where each restart interval starts. Returns
    /// the rest of the file, from the marker that ends the scan.
    pub fn append<'a>(&mut self, stuffed: &'a [u8]) -> Result<&'a [u8], DecodeError> {
        if stuffed.len() > MAX_SCAN_BYTES {
            return Err(DecodeError::Unsupported);
        }
        let first_interval = self.interval_count();
        let (mut read, mut written) = (0, self.bounds[first_interval]);
        let out = scratch(&mut self.buffer, written + stuffed.len() + 8);
        loop {
            let length = copy_until_ff(&stuffed[read..], &mut out[written..])
                .ok_or(DecodeError::MissingEndMarker)?;
            (read, written) = (read + length + 1, written + length);
            while stuffed.get(read) == Some(&0xFF) {
                read += 1;
            }
            // After 0xFF comes a stuffed zero, the next restart marker or the end of the scan.
            match *stuffed.get(read).ok_or(DecodeError::MissingEndMarker)? {
                0 => written += 1,
                code if code
                    == marker::RST0 + (self.bounds.len() - 1 - first_interval) as u8 % 8 =>
                {
                    self.bounds.push(written);
                }
                _ => break,
            }
            read += 1;
        }
        self.bounds.push(written);
        out[written..written + 8].fill(0);
        Ok(&stuffed[read - 1..])
    }

    /// Returns the number of restart intervals in all the scans.
    pub fn interval_count(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn bits(&self) -> BitStream<'_> {
        BitStream(&self.buffer[..self.bounds[self.bounds.len() - 1] + 8])
    }

    /// Returns the range of bit positions of a restart interval.
    pub fn interval(&self, index: usize) -> Range<usize> {
        8 * self.bounds[index]..8 * self.bounds[index + 1]
    }

    pub fn memory_usage(&self) -> usize {
        self.buffer.len() + 8 * self.bounds.capacity()
    }
}

/// Copies bytes up to and including the first 0xFF, and returns its index. Some later bytes may be
/// copied too.
#[inline(always)]
fn copy_until_ff(from: &[u8], to: &mut [u8]) -> Option<usize> {
    // 0xFF is so frequent that calling `memchr` and `memcpy` would cost more than this loop.
    let (chunks, tail) = from.as_chunks::<32>();
    for (index, (chunk, to)) in chunks.iter().zip(to.as_chunks_mut().0).enumerate() {
        *to = *chunk;
        let ff_mask = u8x32::from(*chunk).simd_eq(u8x32::splat(0xFF)).to_bitmask();
        if ff_mask != 0 {
            return Some(32 * index + ff_mask.trailing_zeros() as usize);
        }
    }
    let tail_start = from.len() - tail.len();
    to[tail_start..from.len()].copy_from_slice(tail);
    Some(tail_start + tail.iter().position(|&byte| byte == 0xFF)?)
}

/// A bit stream that returns zeros past its end.
#[derive(Clone, Copy)]
pub struct BitStream<'a>(&'a [u8]);

impl BitStream<'_> {
    /// The minimum number of valid bits that `peek` returns.
    pub const PEEK_BITS: u32 = 57;

    /// Returns the bits starting at `position`, with the first in the most significant bit.
    #[inline(always)]
    pub fn peek(self, position: usize) -> u64 {
        let byte = position / 8;
        match self.0.get(byte..byte + 8) {
            Some(bytes) => u64::from_be_bytes(bytes.try_into().unwrap()) << (position % 8),
            None => {
                super::cold();
                0
            }
        }
    }
}
