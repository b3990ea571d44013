//! The entropy-coded bytes, freed of stuffing and markers so that any bit can be read at once.

use std::ops::Range;

use wide::u8x32;

use super::{Header, Refusal};
use crate::simd::scratch;

/// Bit positions must fit in 32 bits, with room to run past the end.
const MOST_BYTES: usize = 1 << 28;

#[derive(Default)]
pub struct Scan {
    buffer: Vec<u8>,
    /// The byte at which each restart interval starts, and then the one at which the last ends.
    bounds: Vec<usize>,
}

impl Scan {
    pub fn load(&mut self, header: &Header) -> Result<(), Refusal> {
        let stuffed = header.scan;
        if stuffed.len() > MOST_BYTES {
            return Err(Refusal::Unsupported);
        }
        let out = scratch(&mut self.buffer, stuffed.len() + 8);
        self.bounds.clear();
        self.bounds.push(0);
        let (mut read, mut written) = (0, 0);
        loop {
            let length =
                copy_plain(&stuffed[read..], &mut out[written..]).ok_or(Refusal::Unterminated)?;
            (read, written) = (read + length + 1, written + length);
            while stuffed.get(read) == Some(&0xFF) {
                read += 1;
            }
            match *stuffed.get(read).ok_or(Refusal::Unterminated)? {
                0 => written += 1,
                0xD9 => break,
                marker if usize::from(marker) == 0xD0 + (self.bounds.len() - 1) % 8 => {
                    self.bounds.push(written);
                }
                _ => return Err(Refusal::Unsupported),
            }
            read += 1;
        }
        self.bounds.push(written);
        out[written..written + 8].fill(0);
        let (across, down) = header.grid();
        match self.bounds.len() > (across * down).div_ceil(header.interval) {
            true => Ok(()),
            false => Err(Refusal::Short),
        }
    }

    pub fn bits(&self) -> Bits<'_> {
        Bits(&self.buffer[..self.bounds[self.bounds.len() - 1] + 8])
    }

    /// The bit positions of a restart interval.
    pub fn interval(&self, index: usize) -> Range<usize> {
        8 * self.bounds[index]..8 * self.bounds[index + 1]
    }

    pub fn memory(&self) -> usize {
        self.buffer.len() + 8 * self.bounds.capacity()
    }
}

/// Copies the bytes up to and with the first 0xFF, and perhaps some more. Returns its place.
#[inline(always)]
fn copy_plain(from: &[u8], to: &mut [u8]) -> Option<usize> {
    // Those bytes are so frequent that calls of `memchr` and `memcpy` would cost more than the work.
    let (chunks, tail) = from.as_chunks::<32>();
    for (index, (chunk, to)) in chunks.iter().zip(to.as_chunks_mut().0).enumerate() {
        *to = *chunk;
        let found = u8x32::from(*chunk).simd_eq(u8x32::splat(0xFF)).to_bitmask();
        if found != 0 {
            return Some(32 * index + found.trailing_zeros() as usize);
        }
    }
    let done = from.len() - tail.len();
    to[done..from.len()].copy_from_slice(tail);
    Some(done + tail.iter().position(|&byte| byte == 0xFF)?)
}

/// A stream of bits that goes on for ever with zeros.
#[derive(Clone, Copy)]
pub struct Bits<'a>(&'a [u8]);

impl Bits<'_> {
    /// How many of the bits that `peek` returns are always real.
    pub const PEEKED: u32 = 57;

    /// The bits from `position` on, the first one highest.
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
