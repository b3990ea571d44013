//! Finds the bit position of every block, by decoding only the lengths of the symbols.
//!
//! Decoding one Huffman stream is a chain of dependent loads, which leaves the processor mostly
//! idle. However, Huffman codes are self-synchronising: a decoder that starts at an arbitrary bit
//! soon reaches a true symbol boundary. So several lanes decode at once, each starting in its own
//! part of the data. The first lane adopts the results of a speculative lane when it reaches a
//! block that this lane also found. The result is exactly that of a sequential decoder.

use std::ops::Range;

use bytemuck::{Zeroable, zeroed_box};

use super::DecodeError;
use super::huffman::{self, HuffmanTables, Skip, Symbol};
use super::scan::BitStream;
use super::states::{self, Progress, State, TableLayout, U16_INDEXED_LEN};
use crate::Simd;

const LANES: usize = 3;
/// The number of index bits of an ordinary table.
const WIDTH: u32 = 11;
const TABLE_LAYOUT: TableLayout = TableLayout {
    width: WIDTH,
    long_width: 16,
};
/// The number of look-ups after each load from the stream.
const STEPS: usize = 4;
/// The maximum number of bits that one look-up may consume.
const MAX_STEP_BITS: u32 = (BitStream::PEEK_BITS - WIDTH) / (STEPS as u32 - 1);
/// The number of loads in one call of `burst`. It must be less than 256, because each load can end
/// a block and the blocks are counted in a `u8`.
const LOADS_PER_BURST: usize = 64;
/// Data shorter than this is decoded by one lane.
const MIN_PARALLEL_BITS: usize = 8 * 2048;
/// How far each lane continues into the next lane's part. They usually synchronise within it.
const OVERLAP_BITS: usize = 8 * 128;

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct StateMachine {
    states: [State; U16_INDEXED_LEN],
    /// The look-up tables. An entry of a DC table also covers the AC symbols that follow.
    skips: [Skip; TABLE_LAYOUT.size()],
    /// The bit positions at which blocks ended in each lane during the current burst.
    ends: [[u32; 256]; LANES],
    /// Working memory for `huffman::fill_skip_tables`.
    narrower: [Skip; 2 << WIDTH],
}

#[derive(Default)]
struct Lane {
    position: usize,
    state: u16,
    /// The bit positions of the blocks found so far.
    starts: Vec<u32>,
}

pub struct BlockLocator {
    machine: Box<StateMachine>,
    lanes: [Lane; LANES],
    generation: u64,
    /// The number of blocks after which the sequence of Huffman tables repeats. It is 1 if all
    /// blocks share their tables, and otherwise the number of blocks in an MCU.
    period: usize,
}

impl Default for BlockLocator {
    fn default() -> Self {
        Self {
            machine: zeroed_box(),
            lanes: Default::default(),
            generation: 0,
            period: 1,
        }
    }
}

impl BlockLocator {
    /// Builds the state machine for an image's Huffman tables.
    pub fn prepare(&mut self, simd: Simd, codes: &HuffmanTables) {
        self.period = match codes.pairs.len() {
            1 => 1,
            _ => codes.pair_of_block.len(),
        };
        let (machine, pairs) = (&mut *self.machine, &codes.pair_of_block[..self.period]);
        simd.run(
            #[inline(always)]
            || {
                if self.generation != codes.generation {
                    self.generation = codes.generation;
                    machine.tabulate(codes);
                }
                states::fill(&mut machine.states, pairs, TABLE_LAYOUT, 1, |_| 0);
            },
        )
    }

    /// Returns the bit positions of the first `block_count` blocks in the bit range `range`.
    pub fn locate(
        &mut self,
        simd: Simd,
        bits: BitStream,
        range: Range<usize>,
        block_count: usize,
    ) -> Result<&[u32], DecodeError> {
        let machine = &mut *self.machine;
        let bits_per_lane = range.len() / LANES;
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            (lane.position, lane.state) = (range.start + index * bits_per_lane, 0);
            lane.starts.clear();
            lane.starts.push(lane.position as u32);
        }
        let unfinished = |(index, lane): (usize, &Lane)| {
            lane.position < range.start + (index + 1) * bits_per_lane + OVERLAP_BITS
        };
        while range.len() >= MIN_PARALLEL_BITS
            && self.lanes.iter().enumerate().any(unfinished)
            && self
                .lanes
                .iter()
                .all(|lane| lane.starts.len() <= block_count)
        {
            simd.run(
                #[inline(always)]
                || machine.burst(bits, self.lanes.each_mut(), LOADS_PER_BURST),
            );
        }
        let [primary, speculative_lanes @ ..] = &mut self.lanes;
        let mut speculative_lanes = &speculative_lanes[..];
        while primary.starts.len() <= block_count && primary.position <= range.end {
            if let [speculative, later @ ..] = speculative_lanes
                && primary.merge(speculative, self.period)
            {
                speculative_lanes = later;
            } else {
                simd.run(
                    #[inline(always)]
                    || machine.burst(bits, [&mut *primary], LOADS_PER_BURST / 2),
                );
            }
        }
        match primary.starts.get(block_count) {
            Some(&end) if end as usize <= range.end => Ok(&primary.starts[..block_count]),
            _ => Err(DecodeError::Truncated),
        }
    }

    pub fn memory_usage(&self) -> usize {
        let starts = |lane: &Lane| 4 * lane.starts.capacity();
        self.lanes.iter().map(starts).sum()
    }
}

impl Lane {
    /// Adopts the results of `speculative` if it was synchronised at this lane's last block.
    /// Returns whether `speculative` can be dropped, because it was adopted or has been overtaken.
    fn merge(&mut self, speculative: &Lane, period: usize) -> bool {
        let block = self.starts.len() - 1;
        match speculative.starts.binary_search(&self.starts[block]) {
            Ok(matching_block) if matching_block % period == block % period => {
                self.starts
                    .extend_from_slice(&speculative.starts[matching_block + 1..]);
                (self.position, self.state) = (speculative.position, speculative.state);
                true
            }
            Ok(_) => false,
            Err(index) => index == speculative.starts.len(),
        }
    }
}

impl StateMachine {
    #[inline(always)]
    fn tabulate(&mut self, codes: &HuffmanTables) {
        self.skips[TABLE_LAYOUT.pause()..][..1 << WIDTH].fill(Skip::PAUSE);
        for (pair, [dc, ac]) in codes.pairs.iter().enumerate() {
            let tables = &mut self.skips[TABLE_LAYOUT.table(pair, 0)..][..3 << WIDTH];
            huffman::fill_skip_tables(ac, WIDTH, MAX_STEP_BITS, &mut self.narrower);
            huffman::fill_skip_table(dc, WIDTH, MAX_STEP_BITS, &self.narrower, tables);
            let single =
                |symbol, _, part: &mut [Skip]| part.fill(Skip::if_within(symbol, MAX_STEP_BITS));
            ac.tabulate(WIDTH, &mut tables[1 << WIDTH..], single)
                .fill(Skip::LONG);
            tables[2 << WIDTH..].copy_from_slice(&self.narrower[1 << WIDTH..]);
            let long = |symbol: Symbol, _, part: &mut [Skip]| {
                if symbol.length > WIDTH || symbol.bits() > MAX_STEP_BITS {
                    part.fill(Skip::of(symbol));
                }
            };
            for (kind, code) in [dc, ac].into_iter().enumerate() {
                let table = &mut self.skips[TABLE_LAYOUT.long(pair, kind)..];
                code.tabulate(TABLE_LAYOUT.long_width, table, long)
                    .fill(Skip::of(code.invalid_symbol()));
            }
        }
    }

    /// Advances each lane by `loads` loads, and records the positions of the blocks found.
    #[inline(always)]
    #[expect(
        unused_assignments,
        reason = "the last step shifts its window like the others"
    )]
    fn burst<const N: usize>(&mut self, bits: BitStream, lanes: [&mut Lane; N], loads: usize) {
        let mut positions: [usize; N] = std::array::from_fn(|lane| lanes[lane].position);
        let mut states: [&State; N] =
            std::array::from_fn(|lane| &self.states[usize::from(lanes[lane].state)]);
        let mut counts = [0u8; N];
        for _ in 0..loads {
            let (mut windows, mut progress) = ([0; N], [Progress::at(0); N]);
            unroll!(lane in N, windows[lane] = bits.peek(positions[lane]));
            unroll!(step in STEPS, unroll!(lane in N, {
                let skip = match step {
                    0 => states[lane].first_entry(&self.skips, windows[lane]),
                    _ => self.skips[states[lane].other_table.into()..]
                        [(windows[lane] >> (64 - WIDTH)) as usize],
                };
                windows[lane] = windows[lane].wrapping_shl(skip.0.into());
                progress[lane] = match step {
                    0 => Progress::at(states[lane].resume_at).plus(skip),
                    _ => progress[lane].accept(progress[lane].plus(skip)),
                };
            }));
            unroll!(lane in N, {
                positions[lane] += progress[lane].bits();
                states[lane] = &self.states[progress[lane].state()];
                // To avoid a branch, this is written every time. The count advances only when the
                // block ends.
                self.ends[lane][usize::from(counts[lane])] = positions[lane] as u32;
                counts[lane] = counts[lane].wrapping_add(states[lane].output_step);
            });
        }
        for (index, lane) in lanes.into_iter().enumerate() {
            (lane.position, lane.state) = (positions[index], states[index].resume_at);
            lane.starts
                .extend_from_slice(&self.ends[index][..counts[index].into()]);
        }
    }
}
