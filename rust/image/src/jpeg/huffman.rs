//! Huffman codes, and the look-up tables made from them.

use bytemuck::Zeroable;

use super::Header;
use super::states::{END, PAUSE, STRIDE, STUCK};

#[derive(Clone, Copy)]
pub struct Symbol {
    /// The bits of the code, and of the value that follows it.
    pub length: u32,
    pub size: u32,
    pub advance: u8,
}

impl Symbol {
    pub fn bits(self) -> u32 {
        self.length + self.size
    }

    /// The coefficient, given the bits from the symbol's first on.
    #[inline(always)]
    pub fn value(self, bits: u64) -> i16 {
        let bits = bits << self.length;
        let magnitude = (bits >> 1 >> (63 - self.size)) as i32;
        let negative = !(bits as i64 >> 63) as i32;
        (magnitude + (negative & (1 - (1 << self.size)))) as i16
    }
}

pub struct Code {
    table: Vec<u8>,
    dc: bool,
}

impl Code {
    /// `None` for a table that libjpeg refuses too.
    fn new(table: &[u8], dc: bool) -> Option<Self> {
        let counts = table[..16].iter().map(|&count| usize::from(count));
        // The code of all ones is reserved.
        let taken = counts.clone().fold(0, |taken, count| 2 * taken + count);
        let sound = taken < 1 << 16
            && counts.sum::<usize>() <= 256
            && !(dc && table[16..].iter().any(|&size| size > 15));
        sound.then(|| Self {
            table: table.to_vec(),
            dc,
        })
    }

    /// What is read where no code matches: libjpeg drops 17 bits and takes a zero.
    #[inline(always)]
    pub fn unmatched(&self) -> Symbol {
        self.symbol(17, 0)
    }

    #[inline(always)]
    fn symbol(&self, length: u32, byte: u8) -> Symbol {
        let ends = !self.dc & (byte & 15 == 0) & (byte != 0xF0);
        Symbol {
            length,
            size: (byte & 15).into(),
            advance: if ends { END } else { (byte >> 4) + 1 },
        }
    }

    /// Gives `fill` each symbol of at most `width` code bits with its part of `table`, which is
    /// indexed by that many bits, and that part's first index. Returns the part that is left.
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

/// The bits (low byte) and the advance (high byte) of one or more symbols.
#[derive(Clone, Copy, Zeroable)]
#[repr(transparent)]
pub struct Skip(pub u16);

impl Skip {
    /// Stands for a symbol that is too long for the table.
    pub const LONG: Self = Self::new(0, STUCK);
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
    pub fn within(symbol: Symbol, most_bits: u32) -> Self {
        match symbol.bits() <= most_bits {
            true => Self::of(symbol),
            false => Self::LONG,
        }
    }

    #[inline(always)]
    pub const fn bits(self) -> u8 {
        self.0 as u8
    }
}

/// Fills `table`, indexed by `width` bits, with as many symbols as each index holds: one of `code`,
/// then AC symbols. `narrower` holds the AC table of each smaller width w at `1 << w`.
#[inline(always)]
pub fn chain(code: &Code, width: u32, most_bits: u32, narrower: &[Skip], table: &mut [Skip]) {
    code.tabulate(
        width,
        table,
        #[inline(always)]
        |symbol, _, part| {
            let first = Skip::within(symbol, most_bits);
            if symbol.advance == END || symbol.bits() >= width {
                return part.fill(first);
            }
            let left = 1 << (width - symbol.bits());
            for part in part.chunks_exact_mut(left) {
                for (entry, rest) in part.iter_mut().zip(&narrower[left..]) {
                    let both = first.0 + rest.0;
                    let fits = (both & 0xFF <= most_bits as u16)
                        & (both >> 8 & !u16::from(END) <= STRIDE as u16);
                    *entry = if fits { Skip(both) } else { first };
                }
            }
        },
    )
    .fill(Skip::LONG)
}

/// The tables of `chain` for every width up to `width`, that of width w at `1 << w`.
#[inline(always)]
pub fn chains(code: &Code, width: u32, most_bits: u32, tables: &mut [Skip]) {
    for width in 1..=width {
        let (narrower, table) = tables.split_at_mut(1 << width);
        chain(code, width, most_bits, narrower, table);
    }
}

/// The Huffman codes of a picture.
#[derive(Default)]
pub struct Codes {
    /// The distinct pairs of a DC and an AC code.
    pub pairs: Vec<[Code; 2]>,
    /// The pair of each block of an MCU.
    pub of_block: Vec<usize>,
    /// Changes whenever `pairs` does, so that tables made from them can be kept until then.
    pub edition: u64,
}

impl Codes {
    pub fn load(&mut self, header: &Header) -> Option<()> {
        let mut distinct = Vec::new();
        self.of_block.clear();
        for component in header.blocks() {
            let tables = header.components[component].tables;
            let known = distinct.iter().position(|&known| known == tables);
            self.of_block.push(known.unwrap_or(distinct.len()));
            distinct.extend(known.is_none().then_some(tables));
        }
        let held = self.pairs.iter().map(|[dc, ac]| [&*dc.table, &*ac.table]);
        if !held.eq(distinct.iter().copied()) {
            let pair = |[dc, ac]: [&[u8]; 2]| Some([Code::new(dc, true)?, Code::new(ac, false)?]);
            self.pairs = distinct.into_iter().map(pair).collect::<Option<_>>()?;
            self.edition += 1;
        }
        Some(())
    }
}
