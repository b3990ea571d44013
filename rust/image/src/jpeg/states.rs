//! The state machine that reads blocks with no branch on what a symbol means.
//!
//! Mispredicted branches would cost as much as the decoding itself. So each load from the stream is
//! followed by a fixed number of look-ups, and their results are added to a [`Tally`] only while
//! the block goes on. After that the tally selects a [`State`], which says how to continue.
//!
//! A state's number is a block's place in the MCU, a bank, and a count to which each symbol adds
//! its advance. Below 64 the count is that of the coefficients done; from `END` on the block has
//! ended; from `STUCK` on the next symbol was too long for the tables. The second bank is for
//! tables that skip several symbols at once. Its counts are `STRIDE` higher, so that look-ups stop
//! before one of them could run on into the next block.

use std::hint::select_unpredictable;

use bytemuck::Zeroable;

use super::huffman::{Code, Codes, Skip};

/// The advance of an end-of-block symbol.
pub const END: u8 = 64;
/// The advance of a table's entries for long symbols.
pub const STUCK: u8 = 128;
/// A table entry for several symbols passes at most this many coefficients.
pub const STRIDE: usize = 10;
const BANK: usize = 256;
/// States for each block: two banks, and room for look-ups that are not added to the tally.
pub const STATES: usize = 3 * BANK;
/// Arrays are as long as their index types can reach, which spares all bounds checks. Their unused
/// pages are never touched.
pub const REACH: usize = (1 << 16) + 4096;

/// A state's number, above a byte that counts the bits used since the last load.
#[derive(Clone, Copy)]
pub struct Tally(u32);

impl Tally {
    #[inline(always)]
    pub fn at(state: u16) -> Self {
        Self(u32::from(state) << 8)
    }

    #[inline(always)]
    pub fn plus(self, skip: Skip) -> Self {
        Self(self.0 + u32::from(skip.0))
    }

    /// `next` if the block goes on, else this tally.
    #[inline(always)]
    pub fn accept(self, next: Self) -> Self {
        select_unpredictable(self.0 & u32::from(END | STUCK) << 8 == 0, next, self)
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
    /// Where the tables start for the first look-up after a load, and for the others.
    pub first: u16,
    pub rest: u16,
    /// The state that the next tally starts in.
    pub resumed: u16,
    /// How far the output moves on, which it does only when a block has ended.
    pub step: u8,
    pub stuck: bool,
}

/// Fills in the states for an MCU whose blocks use these pairs of codes.
///
/// Each pair has three tables of `1 << width` entries: DC, AC, and several AC symbols. The last
/// serves once `wanted(block)` coefficients are done.
#[inline(always)]
pub fn fill(
    states: &mut [State],
    pairs: &[usize],
    width: u32,
    step: u8,
    wanted: impl Fn(usize) -> usize,
) {
    let live = |block: usize, done: usize| {
        let skips = (wanted(block)..64 - STRIDE).contains(&done);
        let table = |kind: usize| ((3 * pairs[block] + kind) << width) as u16;
        let rest = table(1 + usize::from(skips));
        State {
            first: if done == 0 { table(0) } else { rest },
            rest,
            resumed: (block * STATES + done + usize::from(skips) * (BANK + STRIDE)) as u16,
            step: 0,
            stuck: false,
        }
    };
    for (block, states) in states
        .chunks_exact_mut(STATES)
        .take(pairs.len())
        .enumerate()
    {
        let ended = State {
            step,
            ..live((block + 1) % pairs.len(), 0)
        };
        let (going, rest) = states.split_at_mut(END.into());
        let (ends, stucks) = rest.split_at_mut((STUCK - END).into());
        ends.fill(ended);
        for (done, (going, stuck)) in going.iter_mut().zip(stucks).enumerate() {
            *going = live(block, done);
            *stuck = State {
                stuck: true,
                ..*going
            };
        }
        if wanted(block) < 64 {
            states.copy_within(..usize::from(STUCK) + 64, BANK + STRIDE);
        }
    }
}

/// The code that is read in a state that some `State::resumed` names.
#[inline(always)]
pub fn code(codes: &Codes, state: u16) -> &Code {
    let (block, count) = (usize::from(state) / STATES, usize::from(state) % STATES);
    &codes.pairs[codes.of_block[block]][usize::from(count != 0 && count != BANK + STRIDE)]
}
