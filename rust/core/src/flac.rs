//! Decodes consecutive FLAC frames (RFC 9639), with up to 24 bits per sample, into floats.

use crc::{CRC_16_UMTS, Crc, Table};

static FRAME_CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_UMTS);
/// The coefficients of the fixed predictors, by order.
const FIXED_COEFFICIENTS: [&[i32]; 5] = [&[], &[1], &[2, -1], &[3, -3, 1], &[4, -6, 4, -1]];
/// The minimum number of valid bits that `BitReader::peek` returns.
const PEEK_BITS: u32 = 57;

/// The fields of the STREAMINFO block that decoding needs.
#[derive(Clone, Copy)]
pub struct StreamInfo {
    pub channels: usize,
    pub depth: u32,
    /// The block size, which converts a frame number to a sample number in a fixed-block-size
    /// stream.
    pub block: u64,
}

/// Fills `out`, channel after channel, with the samples from number `start` on.
///
/// `data` must begin with the frame that holds sample `start`. On failure, returns the number of
/// the first sample that could not be decoded.
pub fn decode(mut data: &[u8], stream: StreamInfo, start: u64, out: &mut [f32]) -> Result<(), u64> {
    if !(1..=8).contains(&stream.channels) || !(4..=24).contains(&stream.depth) {
        return Err(start);
    }
    let count = out.len() / stream.channels;
    let scale = 0.5f32.powi(stream.depth as i32 - 1);
    let (mut samples, mut done) = (Vec::new(), 0);
    while done < count {
        let next_sample = start + done as u64;
        let (first, frame_bytes) = decode_frame(data, stream, &mut samples).ok_or(next_sample)?;
        let block_size = samples.len() / stream.channels;
        let skip = next_sample
            .checked_sub(first)
            .filter(|&skip| skip < block_size as u64);
        let skip = skip
            .filter(|&skip| skip == 0 || done == 0)
            .ok_or(next_sample)? as usize;
        for (plane, decoded) in out.chunks_mut(count).zip(samples.chunks(block_size)) {
            for (float, &sample) in plane.iter_mut().skip(done).zip(&decoded[skip..]) {
                *float = sample as f32 * scale;
            }
        }
        done += block_size - skip;
        data = &data[frame_bytes..];
    }
    Ok(())
}

/// Decodes one frame into `samples`, channel after channel. Returns the number of its first sample
/// and the frame's length in bytes.
fn decode_frame(data: &[u8], stream: StreamInfo, samples: &mut Vec<i32>) -> Option<(u64, usize)> {
    let mut bits = BitReader { data, at: 0 };
    // Every frame starts with this 15-bit sync code.
    (bits.take(15) == 0x7FFC).then_some(())?;
    let variable_block_size = bits.take(1) == 1;
    let (size_code, rate_code, channel_assignment) =
        (bits.take(4), bits.take(4), bits.take(4) as usize);
    let depth = [stream.depth, 8, 12, 0, 16, 20, 24, 32][bits.take(4) as usize >> 1];
    // The frame or sample number has a variable-length encoding like UTF-8's.
    let leading_ones = bits.peek().leading_ones().min(7);
    bits.at += leading_ones as usize + 1;
    let mut number = u64::from(bits.take(7 - leading_ones));
    for _ in 1..leading_ones {
        number = number << 6 | u64::from(bits.take(8) & 63);
    }
    let block_size = match size_code {
        0 => return None,
        1 => 192,
        2..=5 => 144 << size_code,
        6 | 7 => bits.take(8 * (size_code - 5)) as usize + 1,
        _ => 1 << size_code,
    };
    // Skip the explicit sample rate, if there is one, and the header's CRC-8.
    bits.at += match rate_code {
        12 => 16,
        13 | 14 => 24,
        _ => 8,
    };
    // Assignments 0 to 7 are independent channels, and 8 to 10 are kinds of stereo.
    let channels = if channel_assignment < 8 {
        channel_assignment + 1
    } else {
        2
    };
    (channel_assignment < 11 && channels == stream.channels && depth == stream.depth)
        .then_some(())?;
    samples.resize(block_size * channels, 0);
    for (channel, plane) in samples.chunks_mut(block_size).enumerate() {
        let is_side_channel = matches!((channel_assignment, channel), (8 | 10, 1) | (9, 0));
        decode_subframe(&mut bits, depth + u32::from(is_side_channel), plane)?;
    }
    let length = bits.at.div_ceil(8) + 2;
    (FRAME_CRC.checksum(data.get(..length)?) == 0).then_some(())?;
    let (left, right) = samples.split_at_mut(block_size);
    let pairs = left.iter_mut().zip(right);
    // Undo the stereo decorrelation: left/side, side/right or mid/side.
    match channel_assignment {
        8 => pairs.for_each(|(left, side)| *side = left.wrapping_sub(*side)),
        9 => pairs.for_each(|(side, right)| *side = side.wrapping_add(*right)),
        10 => pairs.for_each(|(mid, side)| {
            let right = mid.wrapping_sub(*side >> 1);
            (*mid, *side) = (right.wrapping_add(*side), right);
        }),
        _ => {}
    }
    Some((
        if variable_block_size {
            number
        } else {
            number * stream.block
        },
        length,
    ))
}

fn decode_subframe(bits: &mut BitReader, depth: u32, samples: &mut [i32]) -> Option<()> {
    let subframe_type = bits.take(7) as usize;
    let wasted_bits = if bits.take(1) == 1 {
        bits.unary()?.checked_add(1)?
    } else {
        0
    };
    let depth = depth.checked_sub(wasted_bits)?;
    // The subframe types are constant, verbatim, fixed predictor and linear predictor.
    match subframe_type {
        0 => samples.fill(bits.signed(depth)),
        1 => samples.fill_with(|| bits.signed(depth)),
        8..=12 | 32..=63 => {
            let order = if subframe_type < 32 {
                subframe_type - 8
            } else {
                subframe_type - 31
            };
            samples.get_mut(..order)?.fill_with(|| bits.signed(depth));
            let (mut coefficients, mut shift) = ([0; 32], 0);
            if subframe_type < 32 {
                coefficients[..order].copy_from_slice(FIXED_COEFFICIENTS[order]);
            } else {
                let precision = bits.take(4) + 1;
                shift = u32::try_from(bits.signed(5)).ok()?;
                coefficients[..order].fill_with(|| bits.signed(precision));
            }
            restore(bits, &coefficients[..order], shift, samples)?;
        }
        _ => return None,
    }
    if wasted_bits > 0 {
        samples
            .iter_mut()
            .for_each(|sample| *sample <<= wasted_bits);
    }
    Some(())
}

/// Decodes the residuals, and adds the prediction to each. The common orders have their own loops.
fn restore(bits: &mut BitReader, weights: &[i32], shift: u32, samples: &mut [i32]) -> Option<()> {
    macro_rules! by_order {
        ($($order:literal)*) => {
            match weights.len() {
                $($order => restore_with::<$order>(bits, weights, shift, samples),)*
                13..=16 => restore_with::<16>(bits, weights, shift, samples),
                _ => restore_with::<32>(bits, weights, shift, samples),
            }
        };
    }
    by_order!(0 1 2 3 4 5 6 7 8 9 10 11 12)
}

/// Works with `N` weights, of which any extra ones are zero.
///
/// Reading a code and predicting a sample each have to wait for the previous one. In one loop, the
/// processor overlaps those waits.
#[inline(never)]
fn restore_with<const N: usize>(
    bits: &mut BitReader,
    weights: &[i32],
    shift: u32,
    samples: &mut [i32],
) -> Option<()> {
    let order = weights.len();
    let mut predictor = Predictor::<N>::new(weights, shift, &samples[..order]);
    let width = Some(bits.take(2) + 4).filter(|&width| width <= 5)?;
    let partitions = 1 << bits.take(4);
    samples.len().is_multiple_of(partitions).then_some(())?;
    for (index, partition) in samples.chunks_mut(samples.len() / partitions).enumerate() {
        let partition = partition.get_mut(if index == 0 { order } else { 0 }..)?;
        let parameter = bits.take(width);
        // A parameter of all ones means that the residuals are stored as plain integers.
        if parameter == (1 << width) - 1 {
            let depth = bits.take(5);
            partition.fill_with(|| predictor.next(bits.signed(depth)));
        } else {
            bits.rice(parameter, partition, |residual| predictor.next(residual))?;
        }
    }
    Some(())
}

/// A linear predictor. Both arrays start with the entry for the newest sample.
struct Predictor<const N: usize> {
    weights: [i64; N],
    past: [i64; N],
    shift: u32,
}

impl<const N: usize> Predictor<N> {
    fn new(weights: &[i32], shift: u32, first_samples: &[i32]) -> Self {
        let entry = |value: Option<&i32>| value.map_or(0, |&value| i64::from(value));
        Self {
            weights: std::array::from_fn(|age| entry(weights.get(age))),
            past: std::array::from_fn(|age| entry(first_samples.iter().nth_back(age))),
            shift,
        }
    }

    #[inline(always)]
    fn next(&mut self, residual: i32) -> i32 {
        // The newest sample comes last, so that the other terms need not wait for it.
        let terms = (0..N).rev().map(|age| self.past[age] * self.weights[age]);
        let sample = residual.wrapping_add((terms.sum::<i64>() >> self.shift) as i32);
        self.past = std::array::from_fn(|age| match age {
            0 => i64::from(sample),
            _ => self.past[age - 1],
        });
        sample
    }
}

/// A big-endian bit reader that returns zeros past the end of the data. A frame that overruns the
/// data is still rejected, because its checksum cannot be read.
struct BitReader<'a> {
    data: &'a [u8],
    at: usize,
}

impl BitReader<'_> {
    #[inline(always)]
    fn peek(&self) -> u64 {
        let rest = self.data.get(self.at / 8..).unwrap_or_default();
        let bytes = rest.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 8];
            padded[..rest.len()].copy_from_slice(rest);
            padded
        });
        u64::from_be_bytes(bytes) << (self.at % 8)
    }

    fn take(&mut self, count: u32) -> u32 {
        let value = self.peek() >> 32 >> (32 - count);
        self.at += count as usize;
        value as u32
    }

    fn signed(&mut self, count: u32) -> i32 {
        (i64::from(self.take(count)) << 32 << (32 - count) >> 32 >> (32 - count)) as i32
    }

    fn unary(&mut self) -> Option<u32> {
        let start = self.at;
        while self.at / 8 < self.data.len() {
            let zeros = self.peek().leading_zeros().min(PEEK_BITS);
            self.at += zeros as usize;
            if zeros < PEEK_BITS {
                self.at += 1;
                return (self.at - 1 - start).try_into().ok();
            }
        }
        None
    }

    /// Fills `out` with the results of `convert` on Rice-coded values.
    #[inline(always)]
    fn rice(
        &mut self,
        parameter: u32,
        out: &mut [i32],
        mut convert: impl FnMut(i32) -> i32,
    ) -> Option<()> {
        let mut emit = |zigzag: u32| convert((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32));
        let (groups, rest) = out.as_chunks_mut::<4>();
        for group in groups {
            // Four codes usually fit in one load.
            let (mut word, mut used) = (self.peek(), 0);
            let codes = [(); 4].map(|()| {
                let zeros = (word | 1).leading_zeros();
                let length = zeros + 1 + parameter;
                word = word.rotate_left(length);
                used += length;
                zeros << parameter | word as u32 & ((1 << parameter) - 1)
            });
            let [a, b, c, d] = if used <= PEEK_BITS {
                self.at += used as usize;
                codes
            } else {
                self.long_codes(parameter)?
            };
            *group = [emit(a), emit(b), emit(c), emit(d)];
        }
        for value in rest {
            *value = emit(self.code(parameter)?);
        }
        Some(())
    }

    #[inline(never)]
    fn long_codes(&mut self, parameter: u32) -> Option<[u32; 4]> {
        let mut code = || self.code(parameter);
        Some([code()?, code()?, code()?, code()?])
    }

    #[inline(always)]
    fn code(&mut self, parameter: u32) -> Option<u32> {
        let word = self.peek();
        let zeros = (word | 1).leading_zeros();
        let length = zeros + 1 + parameter;
        if length > PEEK_BITS {
            return Some(self.unary()? << parameter | self.take(parameter));
        }
        self.at += length as usize;
        Some(zeros << parameter | word.rotate_left(length) as u32 & ((1 << parameter) - 1))
    }
}
