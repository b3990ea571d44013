//! Decodes runs of MCUs whose starting bit positions are known.
//!
//! Huffman decoding is a chain of dependent loads. To keep the processor busy, one loop decodes
//! several runs at once, each in its own lane.

use std::ops::Range;

use bytemuck::Zeroable;

use super::DecodeError;
use super::cursor::Stream;
use super::idct::{BLOCK_LEN, Block};
use super::scan::BitStream;
use super::states::{Progress, State};
use super::tables::{DecodeTables, STEPS, block_window};
use crate::Simd;

const LANES: usize = 2;
/// The number of blocks that a lane buffers before the inverse DCT runs on them.
const BUFFER_BLOCKS: usize = 24;
const BUFFER_LEN: usize = BLOCK_LEN * BUFFER_BLOCKS;

/// The state needed to start decoding at an MCU.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct SeekPoint {
    /// The bit position in the unstuffed scan.
    pub position: usize,
    /// The DC value of the last block of each component.
    pub predictors: [i16; 3],
}

/// Consecutive MCUs within one restart interval.
#[derive(Clone, Default)]
pub struct Run {
    pub from: SeekPoint,
    pub mcus: Range<usize>,
    /// The bit position at which the restart interval ends.
    pub end_bit: usize,
}

#[derive(Clone, Default)]
struct Lane {
    /// The rest of the run, including the MCUs that are being buffered.
    run: Run,
    state: u16,
    /// The offsets of the first and the current block in the lane's buffer. `first` is chosen so
    /// that the last block ends at `BUFFER_LEN`.
    first: usize,
    offset: usize,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct RunDecoder {
    /// One buffer of `BUFFER_LEN` for each lane, then padding for the last `BlockWindow`.
    coefficients: [i16; LANES * BUFFER_LEN + 256],
}

impl RunDecoder {
    /// Decodes the runs, and calls `sink(first_mcu, predictors, blocks)` whenever a buffer is full.
    ///
    /// The blocks hold DC differences, so `sink` must update the predictors. It must also zero the
    /// blocks.
    #[inline(always)]
    pub fn decode(
        &mut self,
        simd: Simd,
        stream: Stream,
        runs: &[Run],
        mut sink: impl FnMut(usize, &mut [i16; 3], &mut [Block]),
    ) -> Result<(), DecodeError> {
        let (tables, bits) = (stream.tables, stream.scan.bits());
        let blocks_per_mcu = stream.codes.pair_of_block.len();
        self.coefficients[..LANES * BUFFER_LEN].fill(0);
        let mut runs = runs.iter();
        let mut lanes: [Lane; LANES] = Default::default();
        let mut active = 0;
        for (lane, run) in lanes.iter_mut().zip(&mut runs) {
            lane.run = run.clone();
            lane.reset_buffer(blocks_per_mcu);
            active += 1;
        }
        while active > 0 {
            let full_lane = match active {
                1 => self.decode_until_full::<1>(simd, tables, bits, &mut lanes),
                2 => self.decode_until_full::<2>(simd, tables, bits, &mut lanes),
                _ => self.decode_until_full::<LANES>(simd, tables, bits, &mut lanes),
            };
            let lane = &mut lanes[full_lane];
            if lane.run.from.position > lane.run.end_bit {
                return Err(DecodeError::Unsupported);
            }
            let blocks = &mut self.coefficients[full_lane * BUFFER_LEN..][lane.first..BUFFER_LEN];
            let blocks = blocks.as_chunks_mut().0;
            sink(lane.run.mcus.start, &mut lane.run.from.predictors, blocks);
            lane.run.mcus.start += blocks.len() / blocks_per_mcu;
            if lane.run.mcus.is_empty() {
                let Some(run) = runs.next() else {
                    active -= 1;
                    lanes.swap(full_lane, active);
                    self.coefficients.copy_within(
                        active * BUFFER_LEN..(active + 1) * BUFFER_LEN,
                        full_lane * BUFFER_LEN,
                    );
                    continue;
                };
                lane.run = run.clone();
            }
            lane.reset_buffer(blocks_per_mcu);
        }
        Ok(())
    }

    /// Decodes on the first `N` lanes until the buffer of one is full, and returns that lane.
    #[inline(always)]
    fn decode_until_full<const N: usize>(
        &mut self,
        simd: Simd,
        tables: &DecodeTables,
        bits: BitStream,
        lanes: &mut [Lane; LANES],
    ) -> usize {
        loop {
            if let Some(full_lane) = lanes[..N].iter().position(|lane| lane.offset >= BUFFER_LEN) {
                return full_lane;
            }
            simd.run(
                #[inline(always)]
                || self.advance::<N>(tables, bits, lanes),
            );
        }
    }

    #[inline(always)]
    fn advance<const N: usize>(
        &mut self,
        tables: &DecodeTables,
        bits: BitStream,
        lanes: &mut [Lane; LANES],
    ) {
        let mut positions: [usize; N] = std::array::from_fn(|lane| lanes[lane].run.from.position);
        let mut states: [&State; N] =
            std::array::from_fn(|lane| &tables.states[usize::from(lanes[lane].state)]);
        let mut offsets: [usize; N] = std::array::from_fn(|lane| lanes[lane].offset);
        while offsets.iter().all(|&offset| offset < BUFFER_LEN) {
            let (mut windows, mut progress) = ([0; N], [Progress::at(0); N]);
            unroll!(lane in N, windows[lane] = bits.peek(positions[lane]));
            unroll!(step in STEPS, unroll!(lane in N, {
                let block = block_window(&mut self.coefficients, lane * BUFFER_LEN + offsets[lane]);
                tables.step(step, states[lane], &mut windows[lane], &mut progress[lane], block);
            }));
            unroll!(lane in N, {
                positions[lane] += progress[lane].bits();
                states[lane] = &tables.states[progress[lane].state()];
                offsets[lane] += usize::from(states[lane].output_step);
            });
        }
        for (index, lane) in lanes[..N].iter_mut().enumerate() {
            (lane.run.from.position, lane.state, lane.offset) =
                (positions[index], states[index].resume_at, offsets[index]);
        }
    }
}

impl Lane {
    #[inline(always)]
    fn reset_buffer(&mut self, blocks_per_mcu: usize) {
        self.first = BUFFER_LEN
            - BLOCK_LEN * blocks_per_mcu * self.run.mcus.len().min(BUFFER_BLOCKS / blocks_per_mcu);
        self.offset = self.first;
    }
}
