//! TFRecord and RecordIO framing. Every length is checked against the buffer before it is used.

use std::ops::Range;

const MAGIC: [u8; 4] = 0xCED7_230A_u32.to_le_bytes();

#[derive(Clone, Copy, Debug)]
pub enum Framing {
    /// A length and its CRC, then the payload and its CRC.
    TfRecord,
    /// One or more parts. Each has a magic number, a word with a flag and a length, and data padded
    /// to a multiple of four bytes.
    RecordIo,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FrameError {
    LengthCrc,
    PayloadCrc,
    Magic,
    PartOrder,
    /// The frame's length differs from the length recorded when the file was scanned.
    Size,
}

/// The size of a frame in bytes, which may exceed the bytes available.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FrameSize {
    Exactly(u64),
    AtLeast(u64),
}

/// Returns the sizes of the complete frames at the start of `bytes`, and the size or the error of
/// the frame after them.
pub fn scan(framing: Framing, mut bytes: &[u8]) -> (Vec<i64>, Result<FrameSize, FrameError>) {
    let mut sizes = Vec::new();
    loop {
        let frame_size = match framing {
            Framing::TfRecord => tfrecord_size(bytes),
            Framing::RecordIo => visit_parts(bytes, |_| ()),
        };
        match frame_size {
            Ok(FrameSize::Exactly(size)) if size <= bytes.len() as u64 => {
                sizes.push(size as i64);
                bytes = &bytes[size as usize..];
            }
            _ => return (sizes, frame_size),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Payload {
    /// The payload is this range of the frame.
    Within(Range<usize>),
    /// The payload was stored in several parts, which have been joined.
    Joined(Vec<u8>),
}

/// Extracts the payload of one complete frame.
pub fn payload(framing: Framing, frame: &[u8], check_crc: bool) -> Result<Payload, FrameError> {
    let check_size = |frame_size| match frame_size == FrameSize::Exactly(frame.len() as u64) {
        true => Ok(()),
        false => Err(FrameError::Size),
    };
    match framing {
        Framing::TfRecord => {
            check_size(tfrecord_size(frame)?)?;
            let end = frame.len() - 4;
            if check_crc && masked_crc(&frame[12..end]) != frame[end..] {
                return Err(FrameError::PayloadCrc);
            }
            Ok(Payload::Within(12..end))
        }
        Framing::RecordIo => {
            let (mut earlier, mut last) = (Vec::new(), None);
            check_size(visit_parts(frame, |part| {
                earlier.extend(last.replace(part))
            })?)?;
            let last = last.ok_or(FrameError::Size)?;
            Ok(match earlier.is_empty() {
                true => Payload::Within(last),
                false => Payload::Joined(join(frame, earlier, last)),
            })
        }
    }
}

/// Joins the parts of a RecordIO record. MXNet's writer splits a payload wherever it contains the
/// magic number at a multiple of four bytes, and omits that number, so it is restored here. A split
/// at any other offset comes from a writer that only limits the size of a part.
fn join(frame: &[u8], earlier: Vec<Range<usize>>, last: Range<usize>) -> Vec<u8> {
    let split_at_magic = earlier.iter().all(|part| part.len() % 4 == 0);
    let mut joined = Vec::with_capacity(frame.len());
    for part in earlier {
        joined.extend(&frame[part]);
        if split_at_magic {
            joined.extend(MAGIC);
        }
    }
    joined.extend(&frame[last]);
    joined
}

/// Returns the CRC-32C, rotated and offset as TFRecord specifies.
pub fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    let crc = crc32c::crc32c(bytes);
    crc.rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}

/// Returns the size of the frame at the start of `bytes`. The framing takes 16 bytes: 8 for the
/// length and 4 for each CRC.
fn tfrecord_size(bytes: &[u8]) -> Result<FrameSize, FrameError> {
    let (Some(length), Some(crc)) = (bytes.first_chunk(), bytes.get(8..12)) else {
        return Ok(FrameSize::AtLeast(16));
    };
    if masked_crc(length) != crc {
        return Err(FrameError::LengthCrc);
    }
    let size = u64::from_le_bytes(*length).saturating_add(16);
    Ok(FrameSize::Exactly(size))
}

/// Calls `visit` with the range of each part of one RecordIO record. The last range may extend past
/// the end of `bytes`.
fn visit_parts(bytes: &[u8], mut visit: impl FnMut(Range<usize>)) -> Result<FrameSize, FrameError> {
    let mut at = 0;
    loop {
        let Some(&[m0, m1, m2, m3, word @ ..]) = bytes.get(at..).and_then(<[u8]>::first_chunk::<8>)
        else {
            return Ok(FrameSize::AtLeast(at as u64 + 8));
        };
        if [m0, m1, m2, m3] != MAGIC {
            return Err(FrameError::Magic);
        }
        let word = u32::from_le_bytes(word);
        // The top three bits flag the only part (0), or the first (1), a middle (2) or the last
        // part (3). The other 29 bits are the length.
        let last = match (at, word >> 29) {
            (0, 0) | (1.., 3) => true,
            (0, 1) | (1.., 2) => false,
            _ => return Err(FrameError::PartOrder),
        };
        let length = (word & ((1 << 29) - 1)) as usize;
        visit(at + 8..at + 8 + length);
        at += 8 + length.next_multiple_of(4);
        if last {
            return Ok(FrameSize::Exactly(at as u64));
        }
    }
}
