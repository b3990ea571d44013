//! The look-up tables that turn symbols into coefficients at their places in a block.

use bytemuck::Zeroable;

use super::huffman::{self, Code, Codes, Skip, Symbol};
use super::idct::{BLOCK, NOWHERE, Shape};
use super::scan::Bits;
use super::states::{self, Layout, REACH, STATES, State, Tally};

/// The bits that index a table.
const WIDTH: u32 = 10;
/// The longest code is followed by its sign bit.
const LAYOUT: Layout = Layout {
    width: WIDTH,
    long_width: 17,
};
/// Symbols for each load from the stream, and the bits that each may then use up.
pub const STEPS: usize = 4;
const MOST_BITS: u32 = Bits::PEEKED / STEPS as u32;

/// A symbol whose code and sign bit lie within the table's index.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Entry {
    skip: Skip,
    /// Added to the symbol's bits, code and all, this gives the coefficient.
    bias: i16,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Values {
    pub states: [State; REACH],
    /// Where in the block the symbol that leads to each state belongs.
    places: [u8; REACH],
    /// The tables for several symbols hold no values.
    entries: [Entry; LAYOUT.size()],
    chains: [Skip; 2 << WIDTH],
    /// The codes that the tables were made from, and whether the third kind was made.
    edition: (u64, bool),
}

impl Values {
    /// `shapes` says what is wanted of each block of an MCU.
    #[inline(always)]
    pub fn prepare(&mut self, codes: &Codes, shapes: &[Shape]) {
        let edition = (codes.edition, shapes.iter().any(|s| s.wanted() < 64));
        if self.edition != edition {
            self.edition = edition;
            self.tabulate(codes, edition.1);
        }
        let wanted = |block: usize| shapes[block].wanted();
        states::fill(
            &mut self.states,
            &codes.of_block,
            LAYOUT,
            BLOCK as u8,
            wanted,
        );
        for (places, shape) in self.places.chunks_mut(STATES).zip(shapes) {
            places.fill(NOWHERE);
            (0..64).for_each(|index| places[index + 1] = shape.place(index));
        }
    }

    #[inline(always)]
    fn tabulate(&mut self, codes: &Codes, with_skips: bool) {
        self.entries[LAYOUT.pause()..][..1 << WIDTH].fill(Entry::skip(Skip::PAUSE));
        for (pair, both) in codes.pairs.iter().enumerate() {
            for (kind, code) in both.iter().enumerate() {
                tabulate_short(code, &mut self.entries[LAYOUT.table(pair, kind)..]);
                tabulate_long(code, &mut self.entries[LAYOUT.long(pair, kind)..]);
            }
            if with_skips {
                huffman::chains(&both[1], WIDTH, MOST_BITS, &mut self.chains);
                let table = &mut self.entries[LAYOUT.table(pair, 2)..];
                for (entry, &skip) in table.iter_mut().zip(&self.chains[1 << WIDTH..]) {
                    *entry = Entry::skip(skip);
                }
            }
        }
    }

    /// The DC difference that `window` starts with in a block of this pair of codes, and its bits.
    #[inline(always)]
    pub fn difference(&self, pair: usize, window: u64) -> (i16, u32) {
        let mut entry = self.entries[LAYOUT.table(pair, 0) + (window >> (64 - WIDTH)) as usize];
        if entry.skip.bits() == 0 {
            super::cold();
            entry =
                self.entries[LAYOUT.long(pair, 0) + (window >> (64 - LAYOUT.long_width)) as usize];
        }
        (entry.value(window), entry.skip.bits().into())
    }

    /// Makes the `step`-th look-up since `window` was loaded in `state`, and writes its value.
    #[inline(always)]
    pub fn step(
        &self,
        step: usize,
        state: &State,
        window: &mut u64,
        tally: &mut Tally,
        block: &mut Reach,
    ) {
        let (entry, before) = match step {
            0 => (
                state.first(&self.entries, *window),
                Tally::at(state.resumed),
            ),
            _ => (
                self.entries[state.rest.into()..][(*window >> (64 - WIDTH)) as usize],
                *tally,
            ),
        };
        let next = before.plus(entry.skip);
        block[usize::from(self.places[next.state()])] = entry.value(*window);
        *window = window.wrapping_shl(entry.skip.0.into());
        *tally = if step == 0 { next } else { before.accept(next) };
    }
}

#[inline(always)]
fn is_long(symbol: Symbol) -> bool {
    symbol.bits() > MOST_BITS || symbol.length + symbol.size.min(1) > WIDTH
}

#[inline(always)]
fn tabulate_short(code: &Code, table: &mut [Entry]) {
    let fill = |symbol, index, part: &mut [Entry]| match is_long(symbol) {
        true => part.fill(Entry::LONG),
        false => Entry::spread(symbol, WIDTH, index, part),
    };
    code.tabulate(WIDTH, table, fill).fill(Entry::LONG);
}

#[inline(always)]
fn tabulate_long(code: &Code, table: &mut [Entry]) {
    const WIDTH: u32 = LAYOUT.long_width;
    let left = code.tabulate(WIDTH, table, |symbol, index, part| {
        if is_long(symbol) {
            Entry::spread(symbol, WIDTH, index, part)
        }
    });
    // Each of these has other bits, which its bias must cancel.
    for (index, entry) in ((1 << WIDTH) - left.len() as u32..).zip(left) {
        *entry = Entry::of(code.unmatched(), u64::from(index) << (64 - WIDTH));
    }
}

/// A block and what follows it, as far as a byte can count, so that no place needs checking.
pub type Reach = [i16; 256];

#[inline(always)]
pub fn reach(coefficients: &mut [i16], at: usize) -> &mut Reach {
    coefficients[at..].first_chunk_mut().unwrap()
}

impl Entry {
    const LONG: Self = Self::skip(Skip::LONG);

    #[inline(always)]
    const fn skip(skip: Skip) -> Self {
        Self { skip, bias: 0 }
    }

    #[inline(always)]
    fn value(self, window: u64) -> i16 {
        let bits = window.wrapping_shr(u32::from(self.skip.0).wrapping_neg());
        (bits as i16).wrapping_add(self.bias)
    }

    /// The entry for `symbol` with the sign that it has in `window`.
    #[inline(always)]
    fn of(symbol: Symbol, window: u64) -> Self {
        let bare = Self::skip(Skip::of(symbol));
        let bias = symbol.value(window).wrapping_sub(bare.value(window));
        Self { bias, ..bare }
    }

    /// Fills the part that belongs to `symbol`, from `index` on, of a table of `width` bits.
    #[inline(always)]
    fn spread(symbol: Symbol, width: u32, index: usize, part: &mut [Self]) {
        let half = part.len() / 2;
        let (negative, positive) = part.split_at_mut(half);
        for (index, part) in [(index, negative), (index + half, positive)] {
            part.fill(Self::of(symbol, (index as u64) << (64 - width)));
        }
    }
}
