//! Reads the Huffman symbols of a progressive scan.

use crate::jpeg::cold;
use crate::jpeg::huffman::{HuffmanTable, Symbol};
use crate::jpeg::scan::BitStream;
use crate::jpeg::states::END_OF_BLOCK;

/// The number of index bits of a table. The tables of ten scans should fit in the cache.
const WIDTH: u32 = 10;
/// The number of bits that can be read after a refill, such that an index is left.
const MAX_USED: u32 = BitStream::PEEK_BITS - WIDTH;
/// The number of symbols that can be read after a refill.
pub const STEPS: u32 = 3;

/// A symbol, with the sign of its coefficient.
#[derive(Clone, Copy)]
pub struct Entry {
    /// The length of the code and the bits after it.
    pub bits: u32,
    /// The number of coefficients that the symbol covers, including its run of zeros. It is
    /// `END_OF_BLOCK` if the symbol ends the band in one or more blocks.
    pub advance: u32,
    /// The sign of the coefficient, or 0 if there is none.
    pub sign: i64,
    /// Adding this to the symbol's bits, including its code, gives the value.
    bias: i16,
}

impl Entry {
    /// Builds the entry for `symbol` with the sign that it has in `window`.
    #[inline(always)]
    fn of(symbol: Symbol, window: u64) -> Self {
        let (bits, value) = if symbol.advance == END_OF_BLOCK {
            // The number of blocks is a one followed by `run` bits from the stream.
            let blocks = (1 << 63 | window << symbol.length >> 1) >> (63 - symbol.run);
            (symbol.length + u32::from(symbol.run), blocks as i16)
        } else {
            (symbol.bits(), symbol.value(window))
        };
        Self {
            bits,
            advance: symbol.advance.into(),
            sign: if symbol.size > 0 {
                value.signum().into()
            } else {
                0
            },
            bias: value.wrapping_sub((window >> (64 - bits)) as i16),
        }
    }

    /// Returns the coefficient, or the number of blocks in which the band ends.
    #[inline(always)]
    fn value(self, window: u64) -> i16 {
        (window.wrapping_shr(self.bits.wrapping_neg()) as i16).wrapping_add(self.bias)
    }
}

/// The entries, by the next `WIDTH` bits of the stream. Each field has its own array, because a
/// load takes less time than a load and a shift.
pub struct Table {
    /// This is 0 for a symbol that is too long for the table.
    bits: [u8; 1 << WIDTH],
    advances: [u8; 1 << WIDTH],
    signs: [i8; 1 << WIDTH],
    biases: [i16; 1 << WIDTH],
    code: HuffmanTable,
}

impl Table {
    /// Returns `None` if the file's table is invalid.
    pub fn new(stored: &[u8], is_dc: bool) -> Option<Self> {
        let mut table = Self {
            bits: [0; _],
            advances: [0; _],
            signs: [0; _],
            biases: [0; _],
            code: HuffmanTable::new(stored, is_dc)?,
        };
        let fill = |symbol: Symbol, start: usize, bits: &mut [u8]| {
            let entry_at = |index: usize| Entry::of(symbol, (index as u64) << (64 - WIDTH));
            let (entry, middle) = (entry_at(start), start + bits.len() / 2);
            // The bit after the code is the sign, so it must be part of the index.
            if symbol.length + symbol.size.min(1) <= WIDTH && entry.bits <= MAX_USED / STEPS {
                let end = start + bits.len();
                bits.fill(entry.bits as u8);
                table.advances[start..end].fill(symbol.advance);
                for half in [start..middle, middle..end] {
                    let entry = entry_at(half.start);
                    table.signs[half.clone()].fill(entry.sign as i8);
                    table.biases[half].fill(entry.bias);
                }
            }
        };
        table.code.tabulate(WIDTH, &mut table.bits, fill);
        Some(table)
    }
}

/// A position in a scan's data.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    stream: BitStream<'a>,
    /// The position of the last refill, and the number of bits that have been read since.
    start: usize,
    used: u32,
    /// The next bits.
    window: u64,
    /// The window as it was before the last refill, so that a look-up need not wait for the load.
    ahead: u64,
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn at(stream: BitStream<'a>, start: usize) -> Self {
        let window = stream.peek(start);
        Self {
            stream,
            start,
            used: 0,
            window,
            ahead: window,
        }
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        self.start + self.used as usize
    }

    #[inline(always)]
    pub fn refill(&mut self) {
        (self.start, self.used) = (self.position(), 0);
        self.window = self.stream.peek(self.start);
    }

    /// Returns the next symbol and its value, or `None` if its code is invalid. The caller must
    /// skip the entry's bits, which are 0 for a long symbol because that is skipped here.
    #[inline(always)]
    pub fn look_up(&mut self, table: &Table) -> Option<(Entry, i16)> {
        let index = (self.ahead >> (64 - WIDTH)) as usize;
        let entry = Entry {
            bits: table.bits[index].into(),
            advance: table.advances[index].into(),
            sign: table.signs[index].into(),
            bias: table.biases[index],
        };
        if entry.bits > 0 {
            return Some((entry, entry.value(self.window)));
        }
        cold();
        let window = self.stream.peek(self.position());
        let entry = Entry::of(table.code.find(window)?, window);
        *self = Self::at(self.stream, self.position() + entry.bits as usize);
        Some((Entry { bits: 0, ..entry }, entry.value(window)))
    }

    /// Reads a symbol, as one of at most `STEPS` since the last refill.
    #[inline(always)]
    pub fn symbol(&mut self, table: &Table) -> Option<(Entry, i16)> {
        let (entry, value) = self.look_up(table)?;
        self.skip(entry.bits);
        Some((entry, value))
    }

    #[inline(always)]
    fn skip(&mut self, bits: u32) {
        self.used += bits;
        self.window <<= bits;
        self.ahead = self.window;
    }

    /// Skips `skipped` bits, and shifts the next `count` bits into `bits`. There may be up to 64 of
    /// them. Afterwards, one symbol can be looked up without a refill.
    #[inline(always)]
    pub fn append_bits(&mut self, skipped: u32, count: u32, bits: &mut u64) {
        let shift_in = |next: u64, count: u32| {
            ((u128::from(*bits) << 64 | u128::from(next)) << count >> 64) as u64
        };
        if self.used + skipped + count <= BitStream::PEEK_BITS - MAX_USED / STEPS {
            *bits = shift_in(self.window << skipped, count % 64);
            self.skip(skipped + count);
        } else {
            cold();
            let start = self.position() + skipped as usize;
            let next = self.stream.peek(start) >> 32 << 32 | self.stream.peek(start + 32) >> 32;
            *bits = shift_in(next, count);
            *self = Self::at(self.stream, start + count as usize);
        }
    }
}
