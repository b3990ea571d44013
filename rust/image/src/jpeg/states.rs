//! The state machine that decodes blocks without branching on the symbols.
//!
//! Mispredicted branches would cost as much as the decoding itself. So each 64-bit load from the
//! stream is followed by a fixed number of table look-ups. Their results are added to a
//! [`Progress`], but only until the block ends. The progress then selects a [`State`], which gives
//! the tables for the next load.
//!
//! A state number is `block * STATES_PER_BLOCK + bank * BANK + count`, where `block` is the block's
//! index in the MCU. Each symbol adds its advance to `count`, whose range has this meaning:
//!
//! - Below 64, it is the number of coefficients decoded.
//! - From `END_OF_BLOCK`, the block has ended.
//! - From `LONG_CODE`, the next symbol was too long for the ordinary tables. The next load starts
//!   with a look-up in a table that is wide enough for any code.
//! - From `PAUSE`, such a symbol has just been decoded. It may have used most of the loaded bits,
//!   so the remaining look-ups went to a table that holds only `PAUSE`. `count - PAUSE` is the
//!   number of coefficients decoded.
//!
//! Bank 1 is used with the tables that skip several symbols at once. Its counts are `MAX_SKIP`
//! higher, so that look-ups stop before one of them could run into the next block.

use std::hint::select_unpredictable;

use bytemuck::Zeroable;

use super::huffman::Skip;

/// The advance of an end-of-block symbol.
pub const END_OF_BLOCK: u8 = 64;
/// The advance of a table entry whose symbol is too long for the table.
pub const LONG_CODE: u8 = 128;
/// The advance that ends the look-ups for one load without consuming any bits.
pub const PAUSE: u8 = 192;
/// The maximum number of coefficients that a table entry for several symbols skips.
pub const MAX_SKIP: usize = 10;
const BANK: usize = 256;
/// Each block has two banks of states, and a third as padding for look-ups that are discarded.
pub const STATES_PER_BLOCK: usize = 3 * BANK;
/// The length of arrays that are indexed by a `u16` plus a small offset. It covers every possible
/// index, so the compiler removes the bounds checks. The unused pages are never touched.
pub const U16_INDEXED_LEN: usize = (1 << 16) + 4096;

/// A state number in the upper bits, and the number of bits consumed since the last load in the low
/// byte.
#[derive(Clone, Copy)]
pub struct Progress(u32);

impl Progress {
    #[inline(always)]
    pub fn at(state: u16) -> Self {
        Self(u32::from(state) << 8)
    }

    #[inline(always)]
    pub fn plus(self, skip: Skip) -> Self {
        Self(self.0 + u32::from(skip.0))
    }

    /// Returns `next` if more look-ups apply to this block, and `self` otherwise.
    #[inline(always)]
    pub fn accept(self, next: Self) -> Self {
        select_unpredictable(
            self.0 & u32::from(END_OF_BLOCK | LONG_CODE) << 8 == 0,
            next,
            self,
        )
    }

    #[inline(always)]
    pub fn bits(self) -> usize {
        usize::from(self.0 as u8)
    }

    #[inline(always)]
    pub fn state(self) -> usize {
        (self.0 >> 8) as usize
    }
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(8))]
pub struct State {
    /// The offset of the table for the first look-up after a load, in units of `TABLE_ALIGN`.
    first_table: u16,
    /// The offset of the table for the other look-ups.
    pub other_table: u16,
    /// The state number at which the next `Progress` starts.
    pub resume_at: u16,
    /// How far the output position advances. It is zero unless a block has ended.
    pub output_step: u8,
    /// The shift that turns the loaded bits into an index of the first table, with the `NEEDS_MORE`
    /// flag.
    shift: u8,
}

const TABLE_ALIGN: usize = 16;
const NEEDS_MORE: u8 = 128;

impl State {
    /// Returns the table entry for the first look-up in `window`, the bits that were loaded.
    #[inline(always)]
    pub fn first_entry<T: Copy>(&self, tables: &[T], window: u64) -> T {
        tables[usize::from(self.first_table) * TABLE_ALIGN
            + window.wrapping_shr(self.shift.into()) as usize]
    }

    /// Whether more coefficients of the current block are needed.
    #[inline(always)]
    pub fn needs_more(&self) -> bool {
        self.shift >= NEEDS_MORE
    }
}

/// The offsets of a state machine's look-up tables within one array.
#[derive(Clone, Copy)]
pub struct TableLayout {
    /// The number of index bits of an ordinary table, and of a table for long symbols.
    pub width: u32,
    pub long_width: u32,
}

impl TableLayout {
    const MAX_PAIRS: usize = 3;

    /// Each pair of Huffman tables has three look-up tables, chosen by `kind`: DC (0), AC (1) and
    /// AC with several symbols per entry (2).
    pub const fn table(self, pair: usize, kind: usize) -> usize {
        (3 * pair + kind) << self.width
    }

    pub const fn pause(self) -> usize {
        self.table(Self::MAX_PAIRS, 0)
    }

    /// Each pair has a DC (0) and an AC (1) table for long symbols. The entries of short symbols
    /// are left unfilled.
    pub const fn long(self, pair: usize, kind: usize) -> usize {
        self.table(Self::MAX_PAIRS, 1) + ((2 * pair + kind) << self.long_width)
    }

    pub const fn size(self) -> usize {
        self.long(Self::MAX_PAIRS, 0)
    }
}

/// Fills in the states for an MCU whose blocks use the given pairs of Huffman tables. Once
/// `needed(block)` coefficients are decoded, the rest are skipped several symbols at a time.
#[inline(always)]
pub fn fill(
    states: &mut [State],
    pairs: &[usize],
    layout: TableLayout,
    output_step: u8,
    needed: impl Fn(usize) -> usize,
) {
    let shift =
        |width: u32, needs_more: bool| (64 - width) as u8 + u8::from(needs_more) * NEEDS_MORE;
    let in_block = |block: usize, decoded: usize| {
        let is_skipping = (needed(block)..64 - MAX_SKIP).contains(&decoded);
        let ac_table = layout.table(pairs[block], 1 + usize::from(is_skipping));
        let first = if decoded == 0 {
            layout.table(pairs[block], 0)
        } else {
            ac_table
        };
        State {
            first_table: (first / TABLE_ALIGN) as u16,
            other_table: ac_table as u16,
            resume_at: (block * STATES_PER_BLOCK
                + decoded
                + usize::from(is_skipping) * (BANK + MAX_SKIP)) as u16,
            output_step: 0,
            shift: shift(layout.width, decoded < needed(block)),
        }
    };
    let before_long_code = |block: usize, decoded: usize| State {
        first_table: (layout.long(pairs[block], decoded.min(1)) / TABLE_ALIGN) as u16,
        other_table: layout.pause() as u16,
        resume_at: (block * STATES_PER_BLOCK + decoded) as u16,
        output_step: 0,
        shift: shift(layout.long_width, decoded < needed(block)),
    };
    for (block, states) in states
        .chunks_exact_mut(STATES_PER_BLOCK)
        .take(pairs.len())
        .enumerate()
    {
        let ended = State {
            output_step,
            shift: shift(layout.width, false),
            ..in_block((block + 1) % pairs.len(), 0)
        };
        states[END_OF_BLOCK.into()..LONG_CODE.into()].fill(ended);
        for decoded in 0..64 {
            states[decoded] = in_block(block, decoded);
            states[usize::from(LONG_CODE) + decoded] = before_long_code(block, decoded);
        }
        states.copy_within(..64, PAUSE.into());
        if needed(block) < 64 {
            states.copy_within(..usize::from(PAUSE), BANK + MAX_SKIP);
        }
    }
}
