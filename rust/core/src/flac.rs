//! Decodes a run of FLAC frames (RFC 9639) of up to 24 bits a sample into floats.

use crc::{CRC_16_UMTS, Crc, Table};

static FRAME_CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_UMTS);
const FIXED: [&[i32]; 5] = [&[], &[1], &[2, -1], &[3, -3, 1], &[4, -6, 4, -1]];
/// A word loaded at any bit position holds at least this many bits.
const WORD: u32 = 57;

/// What the stream's header says.
#[derive(Clone, Copy)]
pub struct Stream {
    pub channels: usize,
    pub depth: u32,
    /// The samples in a frame, where frames are numbered rather than their samples.
    pub block: u64,
}

/// Fills `out`, one plane after another, with the samples from number `start` on. `data` begins
/// with the frame that holds that sample. The error is the first sample that could not be had.
pub fn decode(mut data: &[u8], stream: Stream, start: u64, out: &mut [f32]) -> Result<(), u64> {
    if !(1..=8).contains(&stream.channels) || !(4..=24).contains(&stream.depth) {
        return Err(start);
    }
    let count = out.len() / stream.channels;
    let scale = 0.5f32.powi(stream.depth as i32 - 1);
    let (mut samples, mut done) = (Vec::new(), 0);
    while done < count {
        let wanted = start + done as u64;
        let (first, length) = frame(data, stream, &mut samples).ok_or(wanted)?;
        let size = samples.len() / stream.channels;
        let skip = wanted.checked_sub(first).filter(|&skip| skip < size as u64);
        let skip = skip.filter(|&skip| skip == 0 || done == 0).ok_or(wanted)? as usize;
        for (plane, decoded) in out.chunks_mut(count).zip(samples.chunks(size)) {
            for (float, &sample) in plane.iter_mut().skip(done).zip(&decoded[skip..]) {
                *float = sample as f32 * scale;
            }
        }
        done += size - skip;
        data = &data[length..];
    }
    Ok(())
}

/// Decodes one frame into planes. Returns the number of its first sample and its length in bytes.
fn frame(data: &[u8], stream: Stream, samples: &mut Vec<i32>) -> Option<(u64, usize)> {
    let mut bits = Bits { data, at: 0 };
    (bits.take(15) == 0x7FFC).then_some(())?;
    let numbers_samples = bits.take(1) == 1;
    let (size_code, rate_code, layout) = (bits.take(4), bits.take(4), bits.take(4) as usize);
    let depth = [stream.depth, 8, 12, 0, 16, 20, 24, 32][bits.take(4) as usize >> 1];
    // The number is written as UTF-8 would write it.
    let ones = bits.peek().leading_ones().min(7);
    bits.at += ones as usize + 1;
    let mut number = u64::from(bits.take(7 - ones));
    for _ in 1..ones {
        number = number << 6 | u64::from(bits.take(8) & 63);
    }
    let size = match size_code {
        0 => return None,
        1 => 192,
        2..=5 => 144 << size_code,
        6 | 7 => bits.take(8 * (size_code - 5)) as usize + 1,
        _ => 1 << size_code,
    };
    bits.at += match rate_code {
        12 => 16,
        13 | 14 => 24,
        _ => 8,
    };
    let channels = if layout < 8 { layout + 1 } else { 2 };
    (layout < 11 && channels == stream.channels && depth == stream.depth).then_some(())?;
    samples.resize(size * channels, 0);
    for (channel, plane) in samples.chunks_mut(size).enumerate() {
        let is_difference = matches!((layout, channel), (8 | 10, 1) | (9, 0));
        subframe(&mut bits, depth + u32::from(is_difference), plane)?;
    }
    let length = bits.at.div_ceil(8) + 2;
    (FRAME_CRC.checksum(data.get(..length)?) == 0).then_some(())?;
    let (left, right) = samples.split_at_mut(size);
    let pairs = left.iter_mut().zip(right);
    match layout {
        8 => pairs.for_each(|(left, side)| *side = left.wrapping_sub(*side)),
        9 => pairs.for_each(|(side, right)| *side = side.wrapping_add(*right)),
        10 => pairs.for_each(|(mid, side)| {
            let right = mid.wrapping_sub(*side >> 1);
            (*mid, *side) = (right.wrapping_add(*side), right);
        }),
        _ => {}
    }
    Some((
        if numbers_samples {
            number
        } else {
            number * stream.block
        },
        length,
    ))
}

fn subframe(bits: &mut Bits, depth: u32, samples: &mut [i32]) -> Option<()> {
    let kind = bits.take(7) as usize;
    let wasted = if bits.take(1) == 1 {
        bits.unary()?.checked_add(1)?
    } else {
        0
    };
    let depth = depth.checked_sub(wasted)?;
    match kind {
        0 => samples.fill(bits.signed(depth)),
        1 => samples.fill_with(|| bits.signed(depth)),
        8..=12 | 32..=63 => {
            let order = if kind < 32 { kind - 8 } else { kind - 31 };
            samples.get_mut(..order)?.fill_with(|| bits.signed(depth));
            let (mut weights, mut shift) = ([0; 32], 0);
            if kind < 32 {
                weights[..order].copy_from_slice(FIXED[order]);
            } else {
                let precision = bits.take(4) + 1;
                shift = u32::try_from(bits.signed(5)).ok()?;
                weights[..order].fill_with(|| bits.signed(precision));
            }
            residuals(bits, order, samples)?;
            restore(&weights[..order], shift, samples);
        }
        _ => return None,
    }
    if wasted > 0 {
        samples.iter_mut().for_each(|sample| *sample <<= wasted);
    }
    Some(())
}

fn residuals(bits: &mut Bits, order: usize, samples: &mut [i32]) -> Option<()> {
    let width = Some(bits.take(2) + 4).filter(|&width| width <= 5)?;
    let parts = 1 << bits.take(4);
    samples.len().is_multiple_of(parts).then_some(())?;
    for (index, part) in samples.chunks_mut(samples.len() / parts).enumerate() {
        let part = part.get_mut(if index == 0 { order } else { 0 }..)?;
        let parameter = bits.take(width);
        if parameter == (1 << width) - 1 {
            let depth = bits.take(5);
            part.fill_with(|| bits.signed(depth));
        } else {
            bits.rice(parameter, part)?;
        }
    }
    Some(())
}

/// Adds its prediction to each residual. The usual orders get loops of their own, unrolled.
fn restore(weights: &[i32], shift: u32, samples: &mut [i32]) {
    #[inline(always)]
    fn run(weights: &[i32], order: usize, shift: u32, samples: &mut [i32]) {
        for at in order..samples.len() {
            let (past, rest) = samples[at - order..].split_at_mut(order);
            // The newest sample comes last, so that the other terms need not wait for it.
            let terms = past.iter().zip(weights[..order].iter().rev());
            let sum: i64 = terms
                .map(|(&sample, &weight)| i64::from(sample) * i64::from(weight))
                .sum();
            rest[0] = rest[0].wrapping_add((sum >> shift) as i32);
        }
    }
    macro_rules! by_order {
        ($($order:literal)*) => {
            match weights.len() {
                $($order => run(weights, $order, shift, samples),)*
                order => run(weights, order, shift, samples),
            }
        };
    }
    by_order!(1 2 3 4 5 6 7 8 9 10 11 12)
}

/// Reads zeros past the end; the frame's checksum, which must lie inside, catches that.
struct Bits<'a> {
    data: &'a [u8],
    at: usize,
}

impl Bits<'_> {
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
            let zeros = self.peek().leading_zeros().min(WORD);
            self.at += zeros as usize;
            if zeros < WORD {
                self.at += 1;
                return (self.at - 1 - start).try_into().ok();
            }
        }
        None
    }

    fn rice(&mut self, parameter: u32, out: &mut [i32]) -> Option<()> {
        let unfold = |high: u32, low: u32| {
            let folded = high << parameter | low;
            (folded >> 1) as i32 ^ -((folded & 1) as i32)
        };
        // Four codes usually fit in one load.
        for group in out.chunks_mut(4) {
            let (mut word, mut left) = (self.peek(), WORD);
            for value in group {
                let zeros = (word | 1).leading_zeros();
                let length = zeros + 1 + parameter;
                if length <= left {
                    *value = unfold(zeros, (word >> (64 - length)) as u32 ^ 1 << parameter);
                    (word, left) = (word << length, left - length);
                    self.at += length as usize;
                } else {
                    *value = unfold(self.unary()?, self.take(parameter));
                    (word, left) = (self.peek(), WORD);
                }
            }
        }
        Some(())
    }
}
