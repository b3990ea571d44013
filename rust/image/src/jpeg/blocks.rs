//! Decodes runs of MCUs whose first bit is known, several runs at a time in one loop.

use std::ops::Range;

use bytemuck::Zeroable;

use super::Refusal;
use super::cursor::Stream;
use super::idct::{BLOCK, Block};
use super::scan::Bits;
use super::states::{State, Tally};
use super::values::{STEPS, Values, reach};
use crate::Simd;

const LANES: usize = 2;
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

#[derive(Clone, Default)]
struct Lane {
    /// What is left of the run, with the MCUs being gathered.
    run: Run,
    state: u16,
    /// The coefficients being gathered end at `FULL`. They start at `first` and have reached `at`.
    first: usize,
    at: usize,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct Reader {
    /// Each lane has `FULL` of them.
    coefficients: [i16; LANES * FULL + 256],
}

impl Reader {
    /// Hands `sink` the first MCU's number, the predictors and the blocks of every piece of every
    /// run. It must update the predictors, since blocks hold DC differences, and zero the blocks.
    #[inline(always)]
    pub fn read(
        &mut self,
        simd: Simd,
        stream: Stream,
        runs: &[Run],
        mut sink: impl FnMut(usize, &mut [i16; 3], &mut [Block]),
    ) -> Result<(), Refusal> {
        let (values, bits) = (stream.values, stream.scan.bits());
        let size = stream.codes.of_block.len();
        self.coefficients[..LANES * FULL].fill(0);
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
                1 => self.fill::<1>(simd, values, bits, &mut lanes),
                2 => self.fill::<2>(simd, values, bits, &mut lanes),
                _ => self.fill::<LANES>(simd, values, bits, &mut lanes),
            };
            let lane = &mut lanes[full];
            if lane.run.from.position > lane.run.limit {
                return Err(Refusal::Unsupported);
            }
            let blocks = &mut self.coefficients[full * FULL..][lane.first..FULL];
            let blocks = blocks.as_chunks_mut().0;
            sink(lane.run.mcus.start, &mut lane.run.from.predictors, blocks);
            lane.run.mcus.start += blocks.len() / size;
            if lane.run.mcus.is_empty() {
                let Some(run) = runs.next() else {
                    busy -= 1;
                    lanes.swap(full, busy);
                    self.coefficients
                        .copy_within(busy * FULL..(busy + 1) * FULL, full * FULL);
                    continue;
                };
                lane.run = run.clone();
            }
            lane.make_room(size);
        }
        Ok(())
    }

    /// Decodes on the first `N` lanes until one of them is full, and says which.
    #[inline(always)]
    fn fill<const N: usize>(
        &mut self,
        simd: Simd,
        values: &Values,
        bits: Bits,
        lanes: &mut [Lane; LANES],
    ) -> usize {
        loop {
            if let Some(full) = lanes[..N].iter().position(|lane| lane.at >= FULL) {
                return full;
            }
            simd.run(
                #[inline(always)]
                || self.advance::<N>(values, bits, lanes),
            );
        }
    }

    #[inline(always)]
    fn advance<const N: usize>(&mut self, values: &Values, bits: Bits, lanes: &mut [Lane; LANES]) {
        let mut positions: [usize; N] = std::array::from_fn(|lane| lanes[lane].run.from.position);
        let mut states: [&State; N] =
            std::array::from_fn(|lane| &values.states[usize::from(lanes[lane].state)]);
        let mut ats: [usize; N] = std::array::from_fn(|lane| lanes[lane].at);
        while ats.iter().all(|&at| at < FULL) {
            let (mut windows, mut tallies) = ([0; N], [Tally::at(0); N]);
            each!(lane in N, windows[lane] = bits.peek(positions[lane]));
            each!(step in STEPS, each!(lane in N, {
                let block = reach(&mut self.coefficients, lane * FULL + ats[lane]);
                values.step(step, states[lane], &mut windows[lane], &mut tallies[lane], block);
            }));
            each!(lane in N, {
                positions[lane] += tallies[lane].bits();
                states[lane] = &values.states[tallies[lane].state()];
                ats[lane] += usize::from(states[lane].step);
            });
        }
        for (index, lane) in lanes[..N].iter_mut().enumerate() {
            (lane.run.from.position, lane.state, lane.at) =
                (positions[index], states[index].resumed, ats[index]);
        }
    }
}

impl Lane {
    #[inline(always)]
    fn make_room(&mut self, size: usize) {
        self.first = FULL - BLOCK * size * self.run.mcus.len().min(HELD / size);
        self.at = self.first;
    }
}
