//! Finds the bit at which every block starts, reading only the lengths of symbols.
//!
//! One Huffman stream is a chain of dependent loads that leaves a processor mostly idle. But a
//! reader that starts at an arbitrary bit soon falls into step with the true one. So several
//! lanes start at once, each in its own part of the data, and are joined where one reaches a block
//! that the next has also seen. The result is exactly that of a single reader.

use std::ops::Range;

use bytemuck::{Zeroable, zeroed_box};

use super::Refusal;
use super::huffman::{self, Codes, STATES, STRIDE, Skip};
use super::scan::Bits;

const LANES: usize = 4;
/// The bits that index a table.
const WIDTH: u32 = 11;
/// Look-ups for each load from the stream, and the bits that each may then use up.
const STEPS: usize = 4;
const MOST_BITS: u32 = (Bits::PEEKED - WIDTH) / (STEPS as u32 - 1);
/// Loads in a burst, which can end no more blocks than a byte counts.
const BURST: usize = 255 / STEPS;
/// Shorter data is walked by one lane.
const SHORTEST_SPLIT: usize = 8 * 2048;
/// How far each lane goes on into the next one's part, where they usually meet.
const OVERLAP: usize = 8 * 128;

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(4))]
struct State {
    /// The same state with the block's end, if it was reached, accounted for.
    settled: u16,
    table: u16,
    ended: u32,
}

/// The arrays are as long as their index types can reach, which spares all bounds checks. Their
/// unused pages are never touched.
#[derive(Clone, Copy, Zeroable)]
struct Machine {
    ends: [[u32; 256]; LANES],
    states: [State; (1 << 16) + 256],
    /// For each pair of codes: DC then AC symbols, several AC symbols, and one AC symbol.
    skips: [Skip; (1 << 16) + (1 << WIDTH)],
    narrower: [Skip; 2 << WIDTH],
}

#[derive(Default)]
struct Lane {
    position: usize,
    state: usize,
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
    #[inline(always)]
    pub fn prepare(&mut self, codes: &Codes) {
        let machine = &mut *self.machine;
        if self.edition != codes.edition {
            self.edition = codes.edition;
            for ([dc, ac], tables) in codes.pairs.iter().zip(machine.skips.chunks_mut(3 << WIDTH)) {
                let narrower = &mut machine.narrower;
                huffman::chains(ac, WIDTH, MOST_BITS, narrower);
                huffman::chain(dc, WIDTH, MOST_BITS, narrower, tables);
                tables[1 << WIDTH..2 << WIDTH].copy_from_slice(&narrower[1 << WIDTH..]);
                ac.tabulate(WIDTH, &mut tables[2 << WIDTH..], |symbol, _, part| {
                    part.fill(Skip::of(symbol, MOST_BITS))
                });
            }
        }
        self.period = match codes.pairs.len() {
            1 => 1,
            _ => codes.of_block.len(),
        };
        let states = &mut machine.states[..self.period * STATES];
        for (index, state) in states.iter_mut().enumerate() {
            let (block, done) = huffman::following(index, self.period);
            let kind = usize::from(done > 0) + usize::from(done + STRIDE > 63);
            *state = State {
                settled: (block * STATES + done) as u16,
                table: ((3 * codes.of_block[block] + kind) << WIDTH) as u16,
                ended: (done == 0).into(),
            };
        }
    }

    /// Where each of the first `blocks` blocks in `range` starts.
    #[inline(always)]
    pub fn walk(
        &mut self,
        codes: &Codes,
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
            machine.burst(codes, bits, self.lanes.each_mut(), BURST);
        }
        let [truth, guesses @ ..] = &mut self.lanes;
        let mut guesses = &guesses[..];
        while truth.starts.len() <= blocks && truth.position <= range.end {
            if let [guess, later @ ..] = guesses
                && truth.join(guess, self.period)
            {
                guesses = later;
            } else {
                machine.burst(codes, bits, [&mut *truth], BURST / 4);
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
    #[expect(
        unused_assignments,
        reason = "the last step shifts its window like the others"
    )]
    fn burst<const N: usize>(
        &mut self,
        codes: &Codes,
        bits: Bits,
        lanes: [&mut Lane; N],
        loads: usize,
    ) {
        let mut positions: [usize; N] = std::array::from_fn(|lane| lanes[lane].position);
        let mut states: [usize; N] = std::array::from_fn(|lane| lanes[lane].state % (1 << 16));
        let mut counts = [0u32; N];
        for _ in 0..loads {
            let mut windows = [0; N];
            each!(lane in N, windows[lane] = bits.peek(positions[lane]));
            each!(_ in STEPS, each!(lane in N, {
                let state = &self.states[states[lane]];
                let skip = self.skips[usize::from(state.table) + (windows[lane] >> (64 - WIDTH)) as usize];
                let settled = usize::from(state.settled);
                let advance = if skip.bits() != 0 {
                    positions[lane] += usize::from(skip.bits());
                    windows[lane] = windows[lane].wrapping_shl(skip.bits().into());
                    skip.advance()
                } else {
                    super::cold();
                    let symbol = codes.at(settled).read(bits.peek(positions[lane]));
                    positions[lane] += symbol.bits() as usize;
                    windows[lane] = bits.peek(positions[lane]);
                    symbol.advance
                };
                states[lane] = settled + usize::from(advance);
                // Overwritten until the block ends, which needs no branch.
                self.ends[lane][counts[lane] as u8 as usize] = positions[lane] as u32;
                counts[lane] = counts[lane].wrapping_add(self.states[states[lane]].ended);
            }));
        }
        for (index, lane) in lanes.into_iter().enumerate() {
            (lane.position, lane.state) = (positions[index], states[index]);
            lane.starts
                .extend_from_slice(&self.ends[index][..counts[index] as usize]);
        }
    }
}
