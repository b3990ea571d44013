//! The state machine that reads blocks with no branch on what a symbol means.
//!
//! Mispredicted branches would cost as much as the decoding itself. So each load from the stream is
//! followed by a fixed number of look-ups, and their results are added to a [`Tally`] only while
//! the block goes on. After that the tally selects a [`State`], which says how to continue.
//!
//! A state's number is a block's place in the MCU, a bank, and a count to which each symbol adds
//! its advance. Below 64 the count is that of the coefficients done; from `END` on the block has
//! ended. The second bank is for tables that skip several symbols at once. Its counts are `STRIDE`
//! higher, so that look-ups stop before one of them could run on into the next block.
//!
//! From `STUCK` on, the next symbol was too long for the tables. The next load then starts with a
//! look-up in a table wide enough for any code. That may use up most of the load, so a table that
//! holds nothing but `PAUSE` follows, and from `PAUSE` on the count is of coefficients again.

use std::hint::select_unpredictable;

use bytemuck::Zeroable;

use super::huffman::Skip;

/// The advance of an end-of-block symbol.
pub const END: u8 = 64;
/// The advance of a table's entries for long symbols.
pub const STUCK: u8 = 128;
/// The advance that stops a load's look-ups without reading anything.
pub const PAUSE: u8 = 192;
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
    /// Where the table for the first look-up after a load starts, in units of `GRAIN`.
    first: u16,
    /// Where the table for the other look-ups starts.
    pub rest: u16,
    /// The state that the next tally starts in.
    pub resumed: u16,
    /// How far the output moves on, which it does only when a block has ended.
    pub step: u8,
    /// The shift that turns a load into an index of the first table, plus `OPEN`.
    shift: u8,
}

const GRAIN: usize = 16;
const OPEN: u8 = 128;

impl State {
    /// The entry for the first look-up in `window`.
    #[inline(always)]
    pub fn first<T: Copy>(&self, tables: &[T], window: u64) -> T {
        tables[usize::from(self.first) * GRAIN + window.wrapping_shr(self.shift.into()) as usize]
    }

    /// Whether more coefficients are wanted of the block that led here.
    #[inline(always)]
    pub fn open(&self) -> bool {
        self.shift >= OPEN
    }
}

/// Where a machine's tables lie in one array.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The bits that index an ordinary table, and one for long symbols.
    pub width: u32,
    pub long_width: u32,
}

impl Layout {
    const MOST_PAIRS: usize = 3;

    /// Each pair of codes has three tables in a row: DC, AC, and several AC symbols.
    pub const fn table(self, pair: usize, kind: usize) -> usize {
        (3 * pair + kind) << self.width
    }

    pub const fn pause(self) -> usize {
        self.table(Self::MOST_PAIRS, 0)
    }

    /// Each pair has a DC and an AC table for long symbols, of which only their parts are filled.
    pub const fn long(self, pair: usize, kind: usize) -> usize {
        self.table(Self::MOST_PAIRS, 1) + ((2 * pair + kind) << self.long_width)
    }

    pub const fn size(self) -> usize {
        self.long(Self::MOST_PAIRS, 0)
    }
}

/// Fills in the states for an MCU whose blocks use these pairs of codes. The tables for several
/// symbols serve once `wanted(block)` coefficients are done.
#[inline(always)]
pub fn fill(
    states: &mut [State],
    pairs: &[usize],
    layout: Layout,
    step: u8,
    wanted: impl Fn(usize) -> usize,
) {
    let shift = |width: u32, open: bool| (64 - width) as u8 + u8::from(open) * OPEN;
    let live = |block: usize, done: usize| {
        let skips = (wanted(block)..64 - STRIDE).contains(&done);
        let rest = layout.table(pairs[block], 1 + usize::from(skips));
        let first = if done == 0 {
            layout.table(pairs[block], 0)
        } else {
            rest
        };
        State {
            first: (first / GRAIN) as u16,
            rest: rest as u16,
            resumed: (block * STATES + done + usize::from(skips) * (BANK + STRIDE)) as u16,
            step: 0,
            shift: shift(layout.width, done < wanted(block)),
        }
    };
    let stuck = |block: usize, done: usize| State {
        first: (layout.long(pairs[block], done.min(1)) / GRAIN) as u16,
        rest: layout.pause() as u16,
        resumed: (block * STATES + done) as u16,
        step: 0,
        shift: shift(layout.long_width, done < wanted(block)),
    };
    for (block, states) in states
        .chunks_exact_mut(STATES)
        .take(pairs.len())
        .enumerate()
    {
        let ended = State {
            step,
            shift: shift(layout.width, false),
            ..live((block + 1) % pairs.len(), 0)
        };
        states[END.into()..STUCK.into()].fill(ended);
        for done in 0..64 {
            states[done] = live(block, done);
            states[usize::from(STUCK) + done] = stuck(block, done);
        }
        states.copy_within(..64, PAUSE.into());
        if wanted(block) < 64 {
            states.copy_within(..usize::from(PAUSE), BANK + STRIDE);
        }
    }
}
