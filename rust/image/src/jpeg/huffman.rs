//! Huffman tables, and helpers that expand them into look-up tables.

use bytemuck::Zeroable;

use super::Header;
use super::states::{END_OF_BLOCK, LONG_CODE, MAX_SKIP, PAUSE};

/// A Huffman symbol, which is followed in the stream by the bits of a coefficient.
#[derive(Clone, Copy)]
pub struct Symbol {
    /// The length of the Huffman code in bits.
    pub length: u32,
    /// The number of coefficient bits after the code.
    pub size: u32,
    /// The number of coefficients that the symbol covers, including its run of zeros, or
    /// `END_OF_BLOCK`.
    pub advance: u8,
    /// The high four bits of the symbol's byte.
    pub run: u8,
}

impl Symbol {
    /// Returns the total number of bits of the code and the coefficient.
    pub fn bits(self) -> u32 {
        self.length + self.size
    }

    /// Decodes the coefficient. `bits` starts with the first bit of the symbol's code.
    #[inline(always)]
    pub fn value(self, bits: u64) -> i16 {
        let bits = bits << self.length;
        let magnitude = (bits >> 1 >> (63 - self.size)) as i32;
        let negative = !(bits as i64 >> 63) as i32;
        (magnitude + (negative & (1 - (1 << self.size)))) as i16
    }
}

/// A DC or AC table as the file stores it: 16 counts, then the symbols.
pub struct HuffmanTable {
    table: Vec<u8>,
    is_dc: bool,
}

impl HuffmanTable {
    /// Returns `None` for an invalid table, by the same rules as libjpeg.
    pub fn new(table: &[u8], is_dc: bool) -> Option<Self> {
        let counts = table[..16].iter().map(|&count| usize::from(count));
        // `code_space` counts the 16-bit patterns that the codes cover. It must be less than 2^16,
        // because the code of all ones is reserved.
        let code_space = counts
            .clone()
            .fold(0, |code_space, count| 2 * code_space + count);
        let valid = code_space < 1 << 16
            && counts.sum::<usize>() <= 256
            && !(is_dc && table[16..].iter().any(|&size| size > 15));
        valid.then(|| Self {
            table: table.to_vec(),
            is_dc,
        })
    }

    /// The symbol that is used when no code matches. Like libjpeg, it skips 17 bits and gives zero.
    #[inline(always)]
    pub fn invalid_symbol(&self) -> Symbol {
        self.symbol(17, 0)
    }

    #[inline(always)]
    fn symbol(&self, length: u32, byte: u8) -> Symbol {
        // The byte holds a run of zeros (high four bits) and the coefficient's size (low four).
        // Size 0 ends the block, except in 0xF0, which is a run of 16 zeros.
        let ends_block = !self.is_dc & (byte & 15 == 0) & (byte != 0xF0);
        Symbol {
            length,
            size: (byte & 15).into(),
            advance: if ends_block {
                END_OF_BLOCK
            } else {
                (byte >> 4) + 1
            },
            run: byte >> 4,
        }
    }

    /// Returns the symbol whose code starts `window`, without a look-up table.
    pub fn find(&self, window: u64) -> Option<Symbol> {
        // The codes of each length are consecutive numbers from `first_code`.
        let (mut first_code, mut index) = (0, 16);
        for (length, &count) in (1..=16).zip(&self.table) {
            let (rank, count) = (
                (window >> (64 - length)) as usize - first_code,
                count.into(),
            );
            if rank < count {
                return Some(self.symbol(length, self.table[index + rank]));
            }
            (first_code, index) = (2 * (first_code + count), index + count);
        }
        None
    }

    /// Fills a look-up table that is indexed by the next `width` bits of the stream.
    ///
    /// For each symbol whose code has at most `width` bits, calls `fill(symbol, first_index,
    /// entries)` with the entries that start with that code. Returns the remaining entries.
    #[inline(always)]
    pub fn tabulate<'a, T>(
        &self,
        width: u32,
        table: &'a mut [T],
        mut fill: impl FnMut(Symbol, usize, &mut [T]),
    ) -> &'a mut [T] {
        let (mut bytes, mut at) = (self.table[16..].iter(), 0);
        for length in 1..=width.min(16) {
            let count = usize::from(self.table[length as usize - 1]);
            for &byte in bytes.by_ref().take(count) {
                let part = &mut table[at..at + (1 << (width - length))];
                fill(self.symbol(length, byte), at, part);
                at += part.len();
            }
        }
        &mut table[at..1 << width]
    }
}

/// How far one or more symbols advance: stream bits in the low byte, coefficients in the high byte.
#[derive(Clone, Copy, Zeroable)]
#[repr(transparent)]
pub struct Skip(pub u16);

impl Skip {
    /// Marks a symbol that is too long for the look-up table.
    pub const LONG: Self = Self::new(0, LONG_CODE);
    pub const PAUSE: Self = Self::new(0, PAUSE);

    #[inline(always)]
    const fn new(bits: u8, advance: u8) -> Self {
        Self(bits as u16 | (advance as u16) << 8)
    }

    #[inline(always)]
    pub fn of(symbol: Symbol) -> Self {
        Self::new(symbol.bits() as u8, symbol.advance)
    }

    /// Returns the symbol's skip, or `LONG` if it takes more than `max_bits` bits.
    #[inline(always)]
    pub fn if_within(symbol: Symbol, max_bits: u32) -> Self {
        match symbol.bits() <= max_bits {
            true => Self::of(symbol),
            false => Self::LONG,
        }
    }

    #[inline(always)]
    pub const fn bits(self) -> u8 {
        self.0 as u8
    }
}

/// Fills a table that skips several symbols in one look-up. It is indexed by `width` bits, and each
/// entry covers one symbol of `code` and as many following AC symbols as fit.
///
/// `narrower` must hold the AC skip table of each smaller width w at offset `1 << w`.
#[inline(always)]
pub fn fill_skip_table(
    code: &HuffmanTable,
    width: u32,
    max_bits: u32,
    narrower: &[Skip],
    table: &mut [Skip],
) {
    code.tabulate(
        width,
        table,
        #[inline(always)]
        |symbol, _, part| {
            let first = Skip::if_within(symbol, max_bits);
            if symbol.advance == END_OF_BLOCK || symbol.bits() >= width {
                return part.fill(first);
            }
            let narrower_len = 1 << (width - symbol.bits());
            for part in part.chunks_exact_mut(narrower_len) {
                for (entry, rest) in part.iter_mut().zip(&narrower[narrower_len..]) {
                    let combined = first.0 + rest.0;
                    let fits = (combined & 0xFF <= max_bits as u16)
                        & (combined >> 8 & !u16::from(END_OF_BLOCK) <= MAX_SKIP as u16);
                    *entry = if fits { Skip(combined) } else { first };
                }
            }
        },
    )
    .fill(Skip::LONG)
}

/// Builds the skip tables of every width up to `width`. That of width w is at offset `1 << w`.
#[inline(always)]
pub fn fill_skip_tables(code: &HuffmanTable, width: u32, max_bits: u32, tables: &mut [Skip]) {
    for width in 1..=width {
        let (narrower, table) = tables.split_at_mut(1 << width);
        fill_skip_table(code, width, max_bits, narrower, table);
    }
}

/// The Huffman tables of an image.
#[derive(Default)]
pub struct HuffmanTables {
    /// The distinct pairs of a DC and an AC table.
    pub pairs: Vec<[HuffmanTable; 2]>,
    /// For each block of an MCU, its index in `pairs`.
    pub pair_of_block: Vec<usize>,
    /// Incremented whenever `pairs` changes. Look-up tables built from them are valid until then.
    pub generation: u64,
}

impl HuffmanTables {
    /// Loads the header's tables, unless they equal the current ones. Returns `None` if one is
    /// invalid.
    pub fn load(&mut self, header: &Header) -> Option<()> {
        let mut distinct = Vec::new();
        self.pair_of_block.clear();
        for component in header.block_components() {
            let tables = header.components[component].huffman_tables;
            let pair_index = distinct.iter().position(|&pair| pair == tables);
            self.pair_of_block
                .push(pair_index.unwrap_or(distinct.len()));
            distinct.extend(pair_index.is_none().then_some(tables));
        }
        let current = self.pairs.iter().map(|[dc, ac]| [&*dc.table, &*ac.table]);
        if !current.eq(distinct.iter().copied()) {
            let pair = |[dc, ac]: [&[u8]; 2]| {
                Some([HuffmanTable::new(dc, true)?, HuffmanTable::new(ac, false)?])
            };
            self.pairs = distinct.into_iter().map(pair).collect::<Option<_>>()?;
            self.generation += 1;
        }
        Some(())
    }
}
