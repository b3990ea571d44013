//! Decodes runs of MCUs whose first bit is known, several runs at a time in one loop.

use std::ops::Range;

use bytemuck::{Zeroable, zeroed_box};

use super::Refusal;
use super::huffman::{self, Codes, STATES, STRIDE, Skip};
use super::idct::{Block, Shape};
use super::scan::Bits;

const LANES: usize = 4;
/// The bits that index a table.
const WIDTH: u32 = 10;
/// Symbols for each load from the stream, and the bits that each may then use up.
const STEPS: usize = 3;
const MOST_BITS: u32 = (Bits::PEEKED - 1) / STEPS as u32;
/// The blocks that a lane gathers before they are transformed, and their coefficients.
const HELD: usize = 24;
const FULL: usize = 64 * HELD;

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

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct State {
    /// The same state with the block's end, if it was reached, accounted for.
    settled: u16,
    table: u16,
    /// Where in the block the symbol that led here belongs.
    place: u16,
    /// 64 if that symbol ended the block.
    step: u16,
}

/// A symbol whose code and sign bit lie within the table's index. Zero for any other.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Entry {
    bits: u8,
    advance: u8,
    /// Added to the symbol's bits, code and all, this gives the coefficient.
    bias: i16,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
struct Machine {
    coefficients: [[i16; FULL]; LANES],
    // These two are as long as their index types can reach, which spares all bounds checks. Their
    // unused pages are never touched.
    states: [State; (1 << 16) + 256],
    /// For each pair of codes: DC, AC, and several AC symbols whose values are not wanted.
    entries: [Entry; (1 << 16) + (1 << WIDTH)],
    chains: [Skip; 2 << WIDTH],
}

#[derive(Clone, Default)]
struct Lane {
    /// What is left of the run, with the MCUs being gathered.
    run: Run,
    state: usize,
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
        let states = &mut machine.states[..shapes.len() * STATES];
        for (index, state) in states.iter_mut().enumerate() {
            let (block, done) = huffman::following(index, shapes.len());
            let skips = (shapes[block].wanted()..64 - STRIDE).contains(&done);
            let kind = usize::from(done > 0) + usize::from(skips);
            *state = State {
                settled: (block * STATES + done) as u16,
                table: ((3 * codes.of_block[block] + kind) << WIDTH) as u16,
                // Like libjpeg, this puts a value that overshoots the block in its last place.
                place: shapes[index / STATES].place((index % STATES).clamp(1, 64) - 1) as u16,
                step: if done == 0 { 64 } else { 0 },
            };
        }
    }

    /// The DC difference of block `block` of an MCU, which starts at `position`.
    #[inline(always)]
    pub fn difference(&self, codes: &Codes, bits: Bits, block: usize, position: usize) -> i16 {
        let window = bits.peek(position);
        match self.machine.entry(block * STATES, window) {
            Entry { bits: 0, .. } => codes.at(block * STATES).read(window).value(window),
            entry => entry.value(window),
        }
    }

    /// Hands `sink` the first MCU's number, the predictors and the blocks of every piece of every
    /// run. It must update the predictors, since blocks hold DC differences, and zero the blocks.
    #[inline(always)]
    pub fn read(
        &mut self,
        codes: &Codes,
        bits: Bits,
        runs: &[Run],
        mut sink: impl FnMut(usize, &mut [i16; 3], &mut [Block]),
    ) -> Result<(), Refusal> {
        let (machine, size) = (&mut *self.machine, codes.of_block.len());
        machine.coefficients.as_flattened_mut().fill(0);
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
                1 => machine.fill::<1>(codes, bits, &mut lanes),
                2 => machine.fill::<2>(codes, bits, &mut lanes),
                3 => machine.fill::<3>(codes, bits, &mut lanes),
                _ => machine.fill::<LANES>(codes, bits, &mut lanes),
            };
            let lane = &mut lanes[full];
            if lane.run.from.position > lane.run.limit {
                return Err(Refusal::Unsupported);
            }
            let blocks = machine.coefficients[full][lane.first..].as_chunks_mut().0;
            sink(lane.run.mcus.start, &mut lane.run.from.predictors, blocks);
            lane.run.mcus.start += blocks.len() / size;
            if lane.run.mcus.is_empty() {
                let Some(run) = runs.next() else {
                    busy -= 1;
                    lanes.swap(full, busy);
                    machine.coefficients.swap(full, busy);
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
        self.first = FULL - 64 * size * self.run.mcus.len().min(HELD / size);
        self.at = self.first;
    }
}

impl Entry {
    #[inline(always)]
    fn value(self, window: u64) -> i16 {
        let bits = window.wrapping_shr(u32::from(self.bits).wrapping_neg());
        (bits as i16).wrapping_add(self.bias)
    }
}

impl Machine {
    #[inline(always)]
    fn tabulate(&mut self, codes: &Codes, with_skips: bool) {
        for (pair, tables) in codes.pairs.iter().zip(self.entries.chunks_mut(3 << WIDTH)) {
            for (code, table) in pair.iter().zip(tables.chunks_mut(1 << WIDTH)) {
                code.tabulate(WIDTH, table, |symbol, index, part| {
                    if symbol.bits() > MOST_BITS || (symbol.size > 0 && symbol.length == WIDTH) {
                        return part.fill(Entry::zeroed());
                    }
                    let half = part.len() / 2;
                    let (negative, positive) = part.split_at_mut(half);
                    for (index, part) in [(index, negative), (index + half, positive)] {
                        let window = (index as u64) << (64 - WIDTH);
                        let mut entry = Entry {
                            bits: symbol.bits() as u8,
                            advance: symbol.advance,
                            bias: 0,
                        };
                        entry.bias = symbol.value(window).wrapping_sub(entry.value(window));
                        part.fill(entry);
                    }
                });
            }
            if with_skips {
                huffman::chains(&pair[1], WIDTH, MOST_BITS, &mut self.chains);
                for (entry, skip) in tables[2 << WIDTH..]
                    .iter_mut()
                    .zip(&self.chains[1 << WIDTH..])
                {
                    (entry.bits, entry.advance) = (skip.bits(), skip.advance());
                }
            }
        }
    }

    #[inline(always)]
    fn entry(&self, state: usize, window: u64) -> Entry {
        self.entries[usize::from(self.states[state].table) + (window >> (64 - WIDTH)) as usize]
    }

    /// Decodes on the first `N` lanes until one of them is full, and says which.
    #[inline(always)]
    #[expect(
        unused_assignments,
        reason = "the last step shifts its window like the others"
    )]
    fn fill<const N: usize>(
        &mut self,
        codes: &Codes,
        bits: Bits,
        lanes: &mut [Lane; LANES],
    ) -> usize {
        let mut positions: [usize; N] = std::array::from_fn(|lane| lanes[lane].run.from.position);
        let mut states: [usize; N] = std::array::from_fn(|lane| lanes[lane].state % (1 << 16));
        let mut ats: [usize; N] = std::array::from_fn(|lane| lanes[lane].at);
        let full = 'full: loop {
            let mut windows = [0; N];
            each!(lane in N, windows[lane] = bits.peek(positions[lane]));
            each!(_ in STEPS, each!(lane in N, {
                let mut entry = self.entry(states[lane], windows[lane]);
                let settled = usize::from(self.states[states[lane]].settled);
                if entry.bits == 0 {
                    super::cold();
                    if ats[lane] >= FULL {
                        break 'full lane;
                    }
                    // All but the last bit is used up here, which leaves an ordinary entry.
                    let window = bits.peek(positions[lane]);
                    let symbol = codes.at(settled).read(window);
                    positions[lane] += symbol.bits() as usize - 1;
                    windows[lane] = bits.peek(positions[lane]);
                    let bias = symbol.value(window).wrapping_sub((windows[lane] >> 63) as i16);
                    entry = Entry { bits: 1, advance: symbol.advance, bias };
                }
                let next = settled + usize::from(entry.advance);
                let State { place, step, .. } = self.states[next];
                match self.coefficients[lane].get_mut(ats[lane] + usize::from(place)) {
                    Some(coefficient) => *coefficient = entry.value(windows[lane]),
                    None => break 'full lane,
                }
                states[lane] = next;
                ats[lane] += usize::from(step);
                positions[lane] += usize::from(entry.bits);
                windows[lane] = windows[lane].wrapping_shl(entry.bits.into());
            }));
        };
        for (index, lane) in lanes[..N].iter_mut().enumerate() {
            (lane.run.from.position, lane.state, lane.at) =
                (positions[index], states[index], ats[index]);
        }
        full
    }
}
