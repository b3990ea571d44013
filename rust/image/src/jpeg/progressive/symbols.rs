//! Reads the Huffman symbols of a progressive scan.

use crate::jpeg::cold;
use crate::jpeg::huffman::{HuffmanTable, Symbol};
use crate::jpeg::scan::BitStream;
use crate::jpeg::states::END_OF_BLOCK;

/// The number of index bits of a table. The tables of ten scans should fit in the L1 cache.
const WIDTH: u32 = 10;

/// Set in an entry's `advance` if the symbol has no coefficient.
pub const NO_VALUE: u8 = 128;
/// The `advance` of a symbol that ends the band in one or more blocks.
pub const END_OF_BAND: u8 = NO_VALUE | 64;

/// A symbol, with the sign of its coefficient.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub struct Entry {
    /// The length of the code and the bits after it, or 0 if the table is too narrow for the code.
    pub bits: u8,
    /// The number of coefficients that the symbol covers, including its run of zeros.
    pub advance: u8,
    /// Adding this to the symbol's bits, including its code, gives the value.
    bias: i16,
}

impl Entry {
    /// Builds the entry for `symbol` with the sign that it has in `window`.
    #[inline(always)]
    fn of(symbol: Symbol, window: u64) -> Self {
        let (bits, advance, value) = if symbol.advance == END_OF_BLOCK {
            // The number of blocks is a one followed by `run` bits from the stream.
            let blocks = (1 << 63 | window << symbol.length >> 1) >> (63 - symbol.run);
            let bits = symbol.length + u32::from(symbol.run);
            (bits, END_OF_BAND, blocks as i16)
        } else {
            let flag = if symbol.size == 0 { NO_VALUE } else { 0 };
            (symbol.bits(), symbol.advance | flag, symbol.value(window))
        };
        let (bits, bias) = (bits as u8, 0);
        let bias = value.wrapping_sub(
            Self {
                bits,
                advance,
                bias,
            }
            .value(window),
        );
        Self {
            bits,
            advance,
            bias,
        }
    }

    /// Returns the coefficient, or the number of blocks in which the band ends.
    #[inline(always)]
    pub fn value(self, window: u64) -> i16 {
        let bits = window.wrapping_shr(u32::from(self.bits).wrapping_neg());
        (bits as i16).wrapping_add(self.bias)
    }
}

pub struct Table {
    entries: [Entry; 1 << WIDTH],
    code: HuffmanTable,
}

impl Table {
    /// Returns `None` if the file's table is invalid.
    #[inline(always)]
    pub fn new(stored: &[u8], is_dc: bool) -> Option<Self> {
        let code = HuffmanTable::new(stored, is_dc)?;
        let mut entries = [Entry::default(); 1 << WIDTH];
        code.tabulate(
            WIDTH,
            &mut entries,
            #[inline(always)]
            |symbol, index, part| {
                // The bit after the code is the sign, so it must be part of the index.
                if symbol.length + symbol.size.min(1) <= WIDTH {
                    let entry = |index: usize| Entry::of(symbol, (index as u64) << (64 - WIDTH));
                    let (negative, positive) = part.split_at_mut(part.len() / 2);
                    negative.fill(entry(index));
                    positive.fill(entry(index + negative.len()));
                }
            },
        );
        Some(Self { entries, code })
    }

    #[cold]
    #[inline(never)]
    fn long_entry(&self, window: u64) -> Option<Entry> {
        Some(Entry::of(self.code.find(window)?, window))
    }
}

/// A position in a scan's data.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    stream: BitStream<'a>,
    pub position: usize,
    /// At least `WIDTH` bits from `position`. With them, a look-up need not wait for a load from
    /// the stream.
    ahead: u64,
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn at(stream: BitStream<'a>, position: usize) -> Self {
        Self {
            stream,
            position,
            ahead: stream.peek(position),
        }
    }

    #[inline(always)]
    pub fn window(&self) -> u64 {
        self.stream.peek(self.position)
    }

    /// Returns the next symbol, or `None` if its code is invalid. `window` must be current.
    #[inline(always)]
    pub fn look_up(&self, table: &Table, window: u64) -> Option<Entry> {
        match table.entries[(self.ahead >> (64 - WIDTH)) as usize] {
            Entry { bits: 0, .. } => table.long_entry(window),
            entry => Some(entry),
        }
    }

    /// Reads a symbol, and returns it with its value.
    #[inline(always)]
    pub fn symbol(&mut self, table: &Table) -> Option<(Entry, i16)> {
        let window = self.window();
        let entry = self.look_up(table, window)?;
        self.position += usize::from(entry.bits);
        self.ahead = window << entry.bits;
        Some((entry, entry.value(window)))
    }

    /// Skips `skipped` bits of the current `window`, and shifts the next `count` bits into `bits`.
    /// There may be up to 64 of them.
    #[inline(always)]
    pub fn append_bits(&mut self, window: u64, skipped: u32, count: u32, bits: &mut u64) {
        let total = skipped + count;
        if total <= BitStream::PEEK_BITS - WIDTH {
            *bits = *bits << count | window << skipped >> 1 >> (63 - count);
            self.position += total as usize;
            self.ahead = window << total;
        } else {
            cold();
            let start = self.position + skipped as usize;
            let next = self.stream.peek(start) >> 32 << 32 | self.stream.peek(start + 32) >> 32;
            *bits = ((u128::from(*bits) << 64 | u128::from(next)) << count >> 64) as u64;
            *self = Self::at(self.stream, start + count as usize);
        }
    }
}
