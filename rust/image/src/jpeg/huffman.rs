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
}

impl Symbol {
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
    dc: bool,
}

impl HuffmanTable {
    /// Returns `None` for an invalid table, by the same rules as libjpeg.
    fn new(table: &[u8], dc: bool) -> Option<Self> {
        let counts = table[..16].iter().map(|&count| usize::from(count));
        // The code of all ones is reserved.
        let code_space = counts
            .clone()
            .fold(0, |code_space, count| 2 * code_space + count);
        let valid = code_space < 1 << 16
            && counts.sum::<usize>() <= 256
            && !(dc && table[16..].iter().any(|&size| size > 15));
        valid.then(|| Self {
            table: table.to_vec(),
            dc,
        })
    }

    /// The symbol that is used when no code matches. Like libjpeg, it skips 17 bits and gives zero.
    #[inline(always)]
    pub fn invalid_symbol(&self) -> Symbol {
        self.symbol(17, 0)
    }

    #[inline(always)]
    fn symbol(&self, length: u32, byte: u8) -> Symbol {
        let ends = !self.dc & (byte & 15 == 0) & (byte != 0xF0);
        Symbol {
            length,
            size: (byte & 15).into(),
            advance: if ends { END_OF_BLOCK } else { (byte >> 4) + 1 },
        }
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
            let left = 1 << (width - symbol.bits());
            for part in part.chunks_exact_mut(left) {
                for (entry, rest) in part.iter_mut().zip(&narrower[left..]) {
                    let both = first.0 + rest.0;
                    let fits = (both & 0xFF <= max_bits as u16)
                        & (both >> 8 & !u16::from(END_OF_BLOCK) <= MAX_SKIP as u16);
                    *entry = if fits { Skip(both) } else { first };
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
    pub fn load(&mut self, header: &Header) -> Option<()> {
        let mut distinct = Vec::new();
        self.pair_of_block.clear();
        for component in header.blocks() {
            let tables = header.components[component].tables;
            let known = distinct.iter().position(|&known| known == tables);
            self.pair_of_block.push(known.unwrap_or(distinct.len()));
            distinct.extend(known.is_none().then_some(tables));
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
