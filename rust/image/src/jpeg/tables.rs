//! The look-up tables that decode symbols into coefficients and store them in a block.

use bytemuck::Zeroable;

use super::huffman::{self, HuffmanTable, HuffmanTables, Skip, Symbol};
use super::idct::{BLOCK_LEN, DISCARD, IdctSize};
use super::scan::BitStream;
use super::states::{self, Progress, STATES_PER_BLOCK, State, TableLayout, U16_INDEXED_LEN};

/// The number of index bits of an ordinary table.
const WIDTH: u32 = 10;
/// The tables for long symbols are indexed by the longest code (16 bits) and the sign bit after it.
const TABLE_LAYOUT: TableLayout = TableLayout {
    width: WIDTH,
    long_width: 17,
};
/// The number of look-ups after each load from the stream.
pub const STEPS: usize = 4;
/// The maximum number of bits that one look-up may consume.
const MAX_STEP_BITS: u32 = BitStream::PEEK_BITS / STEPS as u32;

/// The entry for a symbol whose code and sign bit fit in the table's index.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Entry {
    skip: Skip,
    /// Adding this to the symbol's bits, including its code, gives the coefficient.
    bias: i16,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct DecodeTables {
    pub states: [State; U16_INDEXED_LEN],
    /// For each state, the index in the block of the coefficient that was decoded on entering that
    /// state.
    storage_indices: [u8; U16_INDEXED_LEN],
    /// All the look-up tables. The entries that skip several symbols decode no coefficients.
    entries: [Entry; TABLE_LAYOUT.size()],
    skip_tables: [Skip; 2 << WIDTH],
    /// The generation of the Huffman tables that these were built from, and whether the skip tables
    /// were built too.
    generation: (u64, bool),
}

impl DecodeTables {
    /// Builds the tables. `idct_sizes` has the transform size for each block of an MCU.
    #[inline(always)]
    pub fn prepare(&mut self, codes: &HuffmanTables, idct_sizes: &[IdctSize]) {
        let generation = (
            codes.generation,
            idct_sizes.iter().any(|s| s.coefficients_needed() < 64),
        );
        if self.generation != generation {
            self.generation = generation;
            self.tabulate(codes, generation.1);
        }
        let needed = |block: usize| idct_sizes[block].coefficients_needed();
        states::fill(
            &mut self.states,
            &codes.pair_of_block,
            TABLE_LAYOUT,
            BLOCK_LEN as u8,
            needed,
        );
        for (storage_indices, idct_size) in self
            .storage_indices
            .chunks_mut(STATES_PER_BLOCK)
            .zip(idct_sizes)
        {
            storage_indices.fill(DISCARD);
            (0..64).for_each(|index| storage_indices[index + 1] = idct_size.storage_index(index));
        }
    }

    #[inline(always)]
    fn tabulate(&mut self, codes: &HuffmanTables, with_skips: bool) {
        self.entries[TABLE_LAYOUT.pause()..][..1 << WIDTH].fill(Entry::skip(Skip::PAUSE));
        for (pair, dc_and_ac) in codes.pairs.iter().enumerate() {
            for (kind, code) in dc_and_ac.iter().enumerate() {
                tabulate_short(code, &mut self.entries[TABLE_LAYOUT.table(pair, kind)..]);
                tabulate_long(code, &mut self.entries[TABLE_LAYOUT.long(pair, kind)..]);
            }
            if with_skips {
                huffman::fill_skip_tables(
                    &dc_and_ac[1],
                    WIDTH,
                    MAX_STEP_BITS,
                    &mut self.skip_tables,
                );
                let table = &mut self.entries[TABLE_LAYOUT.table(pair, 2)..];
                for (entry, &skip) in table.iter_mut().zip(&self.skip_tables[1 << WIDTH..]) {
                    *entry = Entry::skip(skip);
                }
            }
        }
    }

    /// Decodes the DC difference at the start of `window` with the given pair of Huffman tables.
    /// Returns it with the number of bits consumed.
    #[inline(always)]
    pub fn dc_difference(&self, pair: usize, window: u64) -> (i16, u32) {
        let mut entry =
            self.entries[TABLE_LAYOUT.table(pair, 0) + (window >> (64 - WIDTH)) as usize];
        if entry.skip.bits() == 0 {
            super::cold();
            entry = self.entries
                [TABLE_LAYOUT.long(pair, 0) + (window >> (64 - TABLE_LAYOUT.long_width)) as usize];
        }
        (entry.value(window), entry.skip.bits().into())
    }

    /// Performs look-up number `step` since `window` was loaded in `state`, and stores the
    /// coefficient in `block`.
    #[inline(always)]
    pub fn step(
        &self,
        step: usize,
        state: &State,
        window: &mut u64,
        progress: &mut Progress,
        block: &mut BlockWindow,
    ) {
        let (entry, before) = match step {
            0 => (
                state.first_entry(&self.entries, *window),
                Progress::at(state.resume_at),
            ),
            _ => (
                self.entries[state.other_table.into()..][(*window >> (64 - WIDTH)) as usize],
                *progress,
            ),
        };
        let next = before.plus(entry.skip);
        block[usize::from(self.storage_indices[next.state()])] = entry.value(*window);
        *window = window.wrapping_shl(entry.skip.0.into());
        *progress = if step == 0 { next } else { before.accept(next) };
    }
}

#[inline(always)]
fn is_long(symbol: Symbol) -> bool {
    symbol.bits() > MAX_STEP_BITS || symbol.length + symbol.size.min(1) > WIDTH
}

#[inline(always)]
fn tabulate_short(code: &HuffmanTable, table: &mut [Entry]) {
    let fill = |symbol, index, part: &mut [Entry]| match is_long(symbol) {
        true => part.fill(Entry::LONG),
        false => Entry::fill_symbol(symbol, WIDTH, index, part),
    };
    code.tabulate(WIDTH, table, fill).fill(Entry::LONG);
}

#[inline(always)]
fn tabulate_long(code: &HuffmanTable, table: &mut [Entry]) {
    const WIDTH: u32 = TABLE_LAYOUT.long_width;
    let unassigned = code.tabulate(WIDTH, table, |symbol, index, part| {
        if is_long(symbol) {
            Entry::fill_symbol(symbol, WIDTH, index, part)
        }
    });
    // Invalid codes decode to zero. Each has different bits, so each needs its own bias.
    for (index, entry) in ((1 << WIDTH) - unassigned.len() as u32..).zip(unassigned) {
        *entry = Entry::of(code.invalid_symbol(), u64::from(index) << (64 - WIDTH));
    }
}

/// A block and the memory after it. Any `u8` is a valid index, so no bounds check is needed.
pub type BlockWindow = [i16; 256];

#[inline(always)]
pub fn block_window(coefficients: &mut [i16], at: usize) -> &mut BlockWindow {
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

    /// Builds the entry for `symbol` with the sign that its coefficient has in `window`.
    #[inline(always)]
    fn of(symbol: Symbol, window: u64) -> Self {
        let unbiased = Self::skip(Skip::of(symbol));
        let bias = symbol.value(window).wrapping_sub(unbiased.value(window));
        Self { bias, ..unbiased }
    }

    /// Fills `part`, the entries for `symbol`, which start at `index` in a table of `width` bits.
    #[inline(always)]
    fn fill_symbol(symbol: Symbol, width: u32, index: usize, part: &mut [Self]) {
        let half = part.len() / 2;
        let (negative, positive) = part.split_at_mut(half);
        for (index, part) in [(index, negative), (index + half, positive)] {
            part.fill(Self::of(symbol, (index as u64) << (64 - width)));
        }
    }
}
