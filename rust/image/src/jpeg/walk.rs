//! Finds the bit at which every block starts, reading only the lengths of symbols.
//!
//! One Huffman stream is a chain of dependent loads that leaves a processor mostly idle. But a
//! reader that starts at an arbitrary bit soon falls into step with the true one. So several
//! lanes start at once, each in its own part of the data, and are joined where one reaches a block
//! that the next has also seen. The result is exactly that of a single reader.

use std::ops::Range;

use bytemuck::{Zeroable, zeroed_box};

use super::Refusal;
use super::huffman::{self, Codes, Skip, Symbol};
use super::scan::Bits;
use super::states::{self, Layout, REACH, State, Tally};
use crate::Simd;

const LANES: usize = 3;
/// The bits that index a table.
const WIDTH: u32 = 11;
const LAYOUT: Layout = Layout {
    width: WIDTH,
    long_width: 16,
};
/// Look-ups for each load from the stream, and the bits that each may then use up.
const STEPS: usize = 4;
const MOST_BITS: u32 = (Bits::PEEKED - WIDTH) / (STEPS as u32 - 1);
/// Loads in a burst, each of which can end a block. A byte must be able to count them.
const BURST: usize = 64;
/// Shorter data is walked by one lane.
const SHORTEST_SPLIT: usize = 8 * 2048;
/// How far each lane goes on into the next one's part, where they usually meet.
const OVERLAP: usize = 8 * 128;

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Machine {
    states: [State; REACH],
    /// The DC tables go on with AC symbols.
    skips: [Skip; LAYOUT.size()],
    ends: [[u32; 256]; LANES],
    narrower: [Skip; 2 << WIDTH],
}

#[derive(Default)]
struct Lane {
    position: usize,
    state: u16,
    starts: Vec<u32>,
}

pub struct Walker {
    machine: Box<Machine>,
    lanes: [Lane; LANES],
    edition: u64,
    /// The blocks after which the codes repeat: one if all share them, else an MCU's.
    period: usize,
}

impl Default for Walker {
    fn default() -> Self {
        Self {
            machine: zeroed_box(),
            lanes: Default::default(),
            edition: 0,
            period: 1,
        }
    }
}

impl Walker {
    pub fn prepare(&mut self, simd: Simd, codes: &Codes) {
        self.period = match codes.pairs.len() {
            1 => 1,
            _ => codes.of_block.len(),
        };
        let (machine, pairs) = (&mut *self.machine, &codes.of_block[..self.period]);
        simd.run(
            #[inline(always)]
            || {
                if self.edition != codes.edition {
                    self.edition = codes.edition;
                    machine.tabulate(codes);
                }
                states::fill(&mut machine.states, pairs, LAYOUT, 1, |_| 0);
            },
        )
    }

    /// Where each of the first `blocks` blocks in `range` starts.
    pub fn walk(
        &mut self,
        simd: Simd,
        bits: Bits,
        range: Range<usize>,
        blocks: usize,
    ) -> Result<&[u32], Refusal> {
        let machine = &mut *self.machine;
        let part = range.len() / LANES;
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            (lane.position, lane.state) = (range.start + index * part, 0);
            lane.starts.clear();
            lane.starts.push(lane.position as u32);
        }
        let unfinished = |(index, lane): (usize, &Lane)| {
            lane.position < range.start + (index + 1) * part + OVERLAP
        };
        while range.len() >= SHORTEST_SPLIT
            && self.lanes.iter().enumerate().any(unfinished)
            && self.lanes.iter().all(|lane| lane.starts.len() <= blocks)
        {
            simd.run(
                #[inline(always)]
                || machine.burst(bits, self.lanes.each_mut(), BURST),
            );
        }
        let [truth, guesses @ ..] = &mut self.lanes;
        let mut guesses = &guesses[..];
        while truth.starts.len() <= blocks && truth.position <= range.end {
            if let [guess, later @ ..] = guesses
                && truth.join(guess, self.period)
            {
                guesses = later;
            } else {
                simd.run(
                    #[inline(always)]
                    || machine.burst(bits, [&mut *truth], BURST / 2),
                );
            }
        }
        match truth.starts.get(blocks) {
            Some(&end) if end as usize <= range.end => Ok(&truth.starts[..blocks]),
            _ => Err(Refusal::Short),
        }
    }

    pub fn memory(&self) -> usize {
        let starts = |lane: &Lane| 4 * lane.starts.capacity();
        self.lanes.iter().map(starts).sum()
    }
}

impl Lane {
    /// Takes over the work of `guess` if that was in step at this lane's last block. Returns
    /// whether `guess` is done with, which it also is once it has been passed.
    fn join(&mut self, guess: &Lane, period: usize) -> bool {
        let block = self.starts.len() - 1;
        match guess.starts.binary_search(&self.starts[block]) {
            Ok(found) if found % period == block % period => {
                self.starts.extend_from_slice(&guess.starts[found + 1..]);
                (self.position, self.state) = (guess.position, guess.state);
                true
            }
            Ok(_) => false,
            Err(place) => place == guess.starts.len(),
        }
    }
}

impl Machine {
    #[inline(always)]
    fn tabulate(&mut self, codes: &Codes) {
        self.skips[LAYOUT.pause()..][..1 << WIDTH].fill(Skip::PAUSE);
        for (pair, [dc, ac]) in codes.pairs.iter().enumerate() {
            let tables = &mut self.skips[LAYOUT.table(pair, 0)..][..3 << WIDTH];
            huffman::chains(ac, WIDTH, MOST_BITS, &mut self.narrower);
            huffman::chain(dc, WIDTH, MOST_BITS, &self.narrower, tables);
            let single = |symbol, _, part: &mut [Skip]| part.fill(Skip::within(symbol, MOST_BITS));
            ac.tabulate(WIDTH, &mut tables[1 << WIDTH..], single)
                .fill(Skip::LONG);
            tables[2 << WIDTH..].copy_from_slice(&self.narrower[1 << WIDTH..]);
            let long = |symbol: Symbol, _, part: &mut [Skip]| {
                if symbol.length > WIDTH || symbol.bits() > MOST_BITS {
                    part.fill(Skip::of(symbol));
                }
            };
            for (kind, code) in [dc, ac].into_iter().enumerate() {
                let table = &mut self.skips[LAYOUT.long(pair, kind)..];
                code.tabulate(LAYOUT.long_width, table, long)
                    .fill(Skip::of(code.unmatched()));
            }
        }
    }

    #[inline(always)]
    #[expect(
        unused_assignments,
        reason = "the last step shifts its window like the others"
    )]
    fn burst<const N: usize>(&mut self, bits: Bits, lanes: [&mut Lane; N], loads: usize) {
        let mut positions: [usize; N] = std::array::from_fn(|lane| lanes[lane].position);
        let mut states: [&State; N] =
            std::array::from_fn(|lane| &self.states[usize::from(lanes[lane].state)]);
        let mut counts = [0u8; N];
        for _ in 0..loads {
            let (mut windows, mut tallies) = ([0; N], [Tally::at(0); N]);
            each!(lane in N, windows[lane] = bits.peek(positions[lane]));
            each!(step in STEPS, each!(lane in N, {
                let skip = match step {
                    0 => states[lane].first(&self.skips, windows[lane]),
                    _ => self.skips[states[lane].rest.into()..][(windows[lane] >> (64 - WIDTH)) as usize],
                };
                windows[lane] = windows[lane].wrapping_shl(skip.0.into());
                tallies[lane] = match step {
                    0 => Tally::at(states[lane].resumed).plus(skip),
                    _ => tallies[lane].accept(tallies[lane].plus(skip)),
                };
            }));
            each!(lane in N, {
                positions[lane] += tallies[lane].bits();
                states[lane] = &self.states[tallies[lane].state()];
                // Overwritten until the block ends, which needs no branch.
                self.ends[lane][usize::from(counts[lane])] = positions[lane] as u32;
                counts[lane] = counts[lane].wrapping_add(states[lane].step);
            });
        }
        for (index, lane) in lanes.into_iter().enumerate() {
            (lane.position, lane.state) = (positions[index], states[index].resumed);
            lane.starts
                .extend_from_slice(&self.ends[index][..counts[index].into()]);
        }
    }
}
