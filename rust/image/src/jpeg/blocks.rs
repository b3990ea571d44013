//! Decodes runs of MCUs whose first bit is known, several runs at a time in one loop.

use std::ops::Range;

use bytemuck::{Zeroable, zeroed_box};

use super::Refusal;
use super::huffman::{self, Codes, Skip, Symbol};
use super::idct::{BLOCK, Block, NOWHERE, Shape};
use super::scan::Bits;
use super::states::{self, REACH, STATES, State, Tally};
use crate::Simd;

const LANES: usize = 2;
/// The bits that index a table.
const WIDTH: u32 = 10;
/// Symbols for each load from the stream, and the bits that each may then use up.
const STEPS: usize = 4;
const MOST_BITS: u32 = Bits::PEEKED / STEPS as u32;
/// The blocks that a lane gathers before they are transformed, and their coefficients.
const HELD: usize = 24;
const FULL: usize = BLOCK * HELD;

/// A place from which decoding can start.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct Point {
    pub position: usize,
    /// The DC value of the last block of each component.
    pub predictors: [i16; 3],
}

/// Consecutive MCUs of one restart interval.
#[derive(Clone, Default)]
pub struct Run {
    pub from: Point,
    pub mcus: Range<usize>,
    /// The bit at which the interval ends.
    pub limit: usize,
}

/// A symbol whose code and sign bit lie within the table's index.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Entry {
    skip: Skip,
    /// Added to the symbol's bits, code and all, this gives the coefficient.
    bias: i16,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
struct Machine {
    states: [State; REACH],
    /// Where in the block the symbol that leads to each state belongs.
    places: [u8; REACH],
    /// For each pair of codes: DC, AC, and several AC symbols whose values are not wanted.
    entries: [Entry; REACH],
    /// Each lane has `FULL` of them.
    coefficients: [i16; LANES * FULL + 256],
    chains: [Skip; 2 << WIDTH],
}

#[derive(Clone, Default)]
struct Lane {
    /// What is left of the run, with the MCUs being gathered.
    run: Run,
    state: u16,
    /// The coefficients being gathered end at `FULL`. They start at `first` and have reached `at`.
    first: usize,
    at: usize,
}

pub struct Reader {
    machine: Box<Machine>,
    /// The codes that the tables were made from, and whether the third kind was made.
    edition: (u64, bool),
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            machine: zeroed_box(),
            edition: (0, false),
        }
    }
}

impl Reader {
    /// `shapes` says what is wanted of each block of an MCU.
    #[inline(always)]
    pub fn prepare(&mut self, codes: &Codes, shapes: &[Shape]) {
        let machine = &mut *self.machine;
        let edition = (codes.edition, shapes.iter().any(|s| s.wanted() < 64));
        if self.edition != edition {
            self.edition = edition;
            machine.tabulate(codes, edition.1);
        }
        let wanted = |block: usize| shapes[block].wanted();
        states::fill(
            &mut machine.states,
            &codes.of_block,
            WIDTH,
            BLOCK as u8,
            wanted,
        );
        for (places, shape) in machine.places.chunks_mut(STATES).zip(shapes) {
            places.fill(NOWHERE);
            (0..64).for_each(|index| places[index + 1] = shape.place(index));
        }
    }

    /// The sum of the DC differences of blocks that start at `positions` and use `pair` of codes.
    #[inline(always)]
    pub fn differences(
        &self,
        codes: &Codes,
        pair: usize,
        bits: Bits,
        positions: impl Iterator<Item = u32>,
    ) -> i16 {
        let table = &self.machine.entries[(3 * pair) << WIDTH..][..1 << WIDTH];
        let mut sum = 0i16;
        for position in positions {
            let window = bits.peek(position as usize);
            let entry = table[(window >> (64 - WIDTH)) as usize];
            sum = sum.wrapping_add(match entry.skip.bits() {
                0 => codes.pairs[pair][0].read(window).value(window),
                _ => entry.value(window),
            });
        }
        sum
    }

    /// Hands `sink` the first MCU's number, the predictors and the blocks of every piece of every
    /// run. It must update the predictors, since blocks hold DC differences, and zero the blocks.
    #[inline(always)]
    pub fn read(
        &mut self,
        simd: Simd,
        codes: &Codes,
        bits: Bits,
        runs: &[Run],
        mut sink: impl FnMut(usize, &mut [i16; 3], &mut [Block]),
    ) -> Result<(), Refusal> {
        let (machine, size) = (&mut *self.machine, codes.of_block.len());
        machine.coefficients[..LANES * FULL].fill(0);
        let mut runs = runs.iter();
        let mut lanes: [Lane; LANES] = Default::default();
        let mut busy = 0;
        for (lane, run) in lanes.iter_mut().zip(&mut runs) {
            lane.run = run.clone();
            lane.make_room(size);
            busy += 1;
        }
        while busy > 0 {
            let full = match busy {
                1 => machine.fill::<1>(simd, codes, bits, &mut lanes),
                2 => machine.fill::<2>(simd, codes, bits, &mut lanes),
                _ => machine.fill::<LANES>(simd, codes, bits, &mut lanes),
            };
            let lane = &mut lanes[full];
            if lane.run.from.position > lane.run.limit {
                return Err(Refusal::Unsupported);
            }
            let blocks = &mut machine.coefficients[full * FULL..][lane.first..FULL];
            let blocks = blocks.as_chunks_mut().0;
            sink(lane.run.mcus.start, &mut lane.run.from.predictors, blocks);
            lane.run.mcus.start += blocks.len() / size;
            if lane.run.mcus.is_empty() {
                let Some(run) = runs.next() else {
                    busy -= 1;
                    lanes.swap(full, busy);
                    machine
                        .coefficients
                        .copy_within(busy * FULL..(busy + 1) * FULL, full * FULL);
                    continue;
                };
                lane.run = run.clone();
            }
            lane.make_room(size);
        }
        Ok(())
    }
}

impl Lane {
    #[inline(always)]
    fn make_room(&mut self, size: usize) {
        self.first = FULL - BLOCK * size * self.run.mcus.len().min(HELD / size);
        self.at = self.first;
    }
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

    /// Fills the part of a table, from `index` on, that belongs to `symbol`.
    #[inline(always)]
    fn spread(symbol: Symbol, index: usize, part: &mut [Self]) {
        if symbol.bits() > MOST_BITS || (symbol.size > 0 && symbol.length == WIDTH) {
            return part.fill(Self::LONG);
        }
        let half = part.len() / 2;
        let (negative, positive) = part.split_at_mut(half);
        for (index, part) in [(index, negative), (index + half, positive)] {
            let window = (index as u64) << (64 - WIDTH);
            let mut entry = Self::skip(Skip::of(symbol, MOST_BITS));
            entry.bias = symbol.value(window).wrapping_sub(entry.value(window));
            part.fill(entry);
        }
    }
}

impl Machine {
    #[inline(always)]
    fn tabulate(&mut self, codes: &Codes, with_skips: bool) {
        for (pair, tables) in codes.pairs.iter().zip(self.entries.chunks_mut(3 << WIDTH)) {
            for (code, table) in pair.iter().zip(tables.chunks_mut(1 << WIDTH)) {
                code.tabulate(WIDTH, table, Entry::LONG, Entry::spread);
            }
            if with_skips {
                huffman::chains(&pair[1], WIDTH, MOST_BITS, &mut self.chains);
                for (entry, &skip) in tables[2 << WIDTH..]
                    .iter_mut()
                    .zip(&self.chains[1 << WIDTH..])
                {
                    *entry = Entry::skip(skip);
                }
            }
        }
    }

    /// Decodes on the first `N` lanes until one of them is full, and says which.
    #[inline(always)]
    fn fill<const N: usize>(
        &mut self,
        simd: Simd,
        codes: &Codes,
        bits: Bits,
        lanes: &mut [Lane; LANES],
    ) -> usize {
        loop {
            if let Some(full) = lanes[..N].iter().position(|lane| lane.at >= FULL) {
                return full;
            }
            simd.run(
                #[inline(always)]
                || self.advance::<N>(codes, bits, lanes),
            );
        }
    }

    #[inline(always)]
    #[expect(
        unused_assignments,
        reason = "the last step shifts its window like the others"
    )]
    fn advance<const N: usize>(&mut self, codes: &Codes, bits: Bits, lanes: &mut [Lane; LANES]) {
        let mut positions: [usize; N] = std::array::from_fn(|lane| lanes[lane].run.from.position);
        let mut states: [&State; N] =
            std::array::from_fn(|lane| &self.states[usize::from(lanes[lane].state)]);
        let mut ats: [usize; N] = std::array::from_fn(|lane| lanes[lane].at);
        while ats.iter().all(|&at| at < FULL) {
            let (mut windows, mut tallies) = ([0; N], [Tally::at(0); N]);
            each!(lane in N, windows[lane] = bits.peek(positions[lane]));
            each!(step in STEPS, each!(lane in N, {
                let table = if step == 0 { states[lane].first } else { states[lane].rest };
                let entry = self.entries[usize::from(table) + (windows[lane] >> (64 - WIDTH)) as usize];
                let tally = if step == 0 { Tally::at(states[lane].resumed) } else { tallies[lane] };
                let next = tally.plus(entry.skip);
                let place = usize::from(self.places[next.state()]);
                self.coefficients[lane * FULL + ats[lane] + place] = entry.value(windows[lane]);
                windows[lane] = windows[lane].wrapping_shl(entry.skip.0.into());
                tallies[lane] = if step == 0 { next } else { tally.accept(next) };
            }));
            each!(lane in N, {
                positions[lane] += tallies[lane].bits();
                states[lane] = &self.states[tallies[lane].state()];
                if states[lane].stuck {
                    super::cold();
                    let (resumed, window) = (states[lane].resumed, bits.peek(positions[lane]));
                    let symbol = states::code(codes, resumed).read(window);
                    let next = usize::from(resumed) + usize::from(symbol.advance);
                    self.coefficients[lane * FULL + ats[lane] + usize::from(self.places[next])] = symbol.value(window);
                    positions[lane] += symbol.bits() as usize;
                    states[lane] = &self.states[next];
                }
                ats[lane] += usize::from(states[lane].step);
            });
        }
        for (index, lane) in lanes[..N].iter_mut().enumerate() {
            (lane.run.from.position, lane.state, lane.at) =
                (positions[index], states[index].resumed, ats[index]);
        }
    }
}
