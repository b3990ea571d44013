//! Decodes consecutive FLAC frames (RFC 9639), with up to 24 bits per sample, into floats.
//!
//! Each predicted sample depends on the one before it. So the residuals of several subframes are
//! read first, each into one lane of a table, and then all lanes are predicted together.

mod bits;
mod table;

use crc::{CRC_16_UMTS, Crc};
use fearless_simd::{Level, dispatch};

use bits::BitReader;
use table::{LANES, Row, Subframe, Table};

static FRAME_CRC: Crc<u16, crc::Table<16>> = Crc::<u16, crc::Table<16>>::new(&CRC_16_UMTS);
/// The coefficients of the fixed predictors, by order.
const FIXED_COEFFICIENTS: [&[i32]; 5] = [&[], &[1], &[2, -1], &[3, -3, 1], &[4, -6, 4, -1]];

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
    let (mut table, mut frames, mut samples) = (Table::default(), Vec::new(), Vec::new());
    let mut done = 0;
    while done < count {
        table.subframes.clear();
        while done < count && table.subframes.len() + stream.channels <= LANES {
            let next_sample = start + done as u64;
            let frame = read_frame(data, stream, &mut table).ok_or(next_sample)?;
            let skip = next_sample
                .checked_sub(frame.first)
                .filter(|&skip| skip < frame.block_size as u64 && (skip == 0 || done == 0))
                .ok_or(next_sample)? as usize;
            frames.push((frame, skip, done));
            done += frame.block_size - skip;
            data = &data[frame.bytes..];
        }
        table.predict();
        for (index, (frame, skip, position)) in frames.drain(..).enumerate() {
            samples.resize(frame.block_size * stream.channels, 0);
            for (channel, plane) in samples.chunks_mut(frame.block_size).enumerate() {
                table.copy_lane(index * stream.channels + channel, plane);
            }
            frame.undo_stereo(&mut samples);
            for (plane, decoded) in out.chunks_mut(count).zip(samples.chunks(frame.block_size)) {
                for (float, &sample) in plane.iter_mut().skip(position).zip(&decoded[skip..]) {
                    *float = sample as f32 * scale;
                }
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Frame {
    /// The number of the first sample.
    first: u64,
    block_size: usize,
    channel_assignment: usize,
    bytes: usize,
}

impl Frame {
    /// Undoes the stereo decorrelation: left/side, side/right or mid/side.
    fn undo_stereo(self, samples: &mut [i32]) {
        let (left, right) = samples.split_at_mut(self.block_size);
        let pairs = left.iter_mut().zip(right);
        match self.channel_assignment {
            8 => pairs.for_each(|(left, side)| *side = left.wrapping_sub(*side)),
            9 => pairs.for_each(|(side, right)| *side = side.wrapping_add(*right)),
            10 => pairs.for_each(|(mid, side)| {
                let right = mid.wrapping_sub(*side >> 1);
                (*mid, *side) = (right.wrapping_add(*side), right);
            }),
            _ => {}
        }
    }
}

/// Reads a frame's subframes into the next lanes of `table`, and checks its CRC.
fn read_frame(data: &[u8], stream: StreamInfo, table: &mut Table) -> Option<Frame> {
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
    for channel in 0..channels {
        let is_side_channel = matches!((channel_assignment, channel), (8 | 10, 1) | (9, 0));
        let (rows, lane) = table.next_lane(block_size);
        let subframe = read_subframe(&mut bits, depth + u32::from(is_side_channel), rows, lane)?;
        table.subframes.push(subframe);
    }
    let bytes = bits.at.div_ceil(8) + 2;
    (FRAME_CRC.checksum(data.get(..bytes)?) == 0).then_some(Frame {
        first: number * if variable_block_size { 1 } else { stream.block },
        block_size,
        channel_assignment,
        bytes,
    })
}

/// Fills a lane of `rows` with the samples that are stored as they are, and then the residuals.
fn read_subframe(
    bits: &mut BitReader,
    depth: u32,
    rows: &mut [Row],
    lane: usize,
) -> Option<Subframe> {
    let subframe_type = bits.take(7) as usize;
    let mut subframe = Subframe::default();
    if bits.take(1) == 1 {
        subframe.wasted_bits = bits.unary()?.checked_add(1)?;
    }
    let depth = depth.checked_sub(subframe.wasted_bits)?;
    // The subframe types are constant, verbatim, fixed predictor and linear predictor.
    match subframe_type {
        0 => {
            let sample = bits.signed(depth);
            rows.iter_mut().for_each(|row| row[lane] = sample);
        }
        1 => bits.integers(depth, rows, lane),
        8..=12 | 32..=63 => {
            let order = subframe_type - if subframe_type < 32 { 8 } else { 31 };
            subframe.order = order;
            bits.integers(depth, rows.get_mut(..order)?, lane);
            if subframe_type < 32 {
                subframe.weights[..order].copy_from_slice(FIXED_COEFFICIENTS[order]);
            } else {
                let precision = bits.take(4) + 1;
                subframe.shift = u32::try_from(bits.signed(5)).ok()?;
                subframe.weights[..order].fill_with(|| bits.signed(precision));
            }
            // Newer processors have faster instructions for shifts and leading zeros.
            dispatch!(Level::new(), _simd => read_residuals(bits, order, rows, lane))?;
        }
        _ => return None,
    }
    Some(subframe)
}

#[inline(always)]
fn read_residuals(bits: &mut BitReader, order: usize, rows: &mut [Row], lane: usize) -> Option<()> {
    let width = Some(bits.take(2) + 4).filter(|&width| width <= 5)?;
    let partitions = 1 << bits.take(4);
    rows.len().is_multiple_of(partitions).then_some(())?;
    for (index, partition) in rows.chunks_mut(rows.len() / partitions).enumerate() {
        let partition = partition.get_mut(if index == 0 { order } else { 0 }..)?;
        let parameter = bits.take(width);
        // A parameter of all ones means that the residuals are stored as plain integers.
        if parameter == (1 << width) - 1 {
            let depth = bits.take(5);
            bits.integers(depth, partition, lane);
        } else {
            bits.rice(parameter, partition, lane)?;
        }
    }
    Some(())
}
