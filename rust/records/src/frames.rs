//! The frames around records. No length is acted on before it is held against the bytes at hand.

use std::ops::Range;

const MAGIC: [u8; 4] = 0xCED7_230A_u32.to_le_bytes();

#[derive(Clone, Copy, Debug)]
pub enum Framing {
    /// A length and its CRC, then the payload and its CRC.
    TfRecord,
    /// One or more parts, each a magic number, a flag with a length, and bytes padded to four.
    RecordIo,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    LengthCrc,
    PayloadCrc,
    Magic,
    PartOrder,
    /// The frame is not as long as it was when it was found.
    Size,
}

/// How many bytes a frame takes, which may be more than are at hand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    Exactly(u64),
    AtLeast(u64),
}

/// The sizes of the whole frames that `bytes` starts with, and what is known of the next one.
pub fn scan(framing: Framing, mut bytes: &[u8]) -> (Vec<i64>, Result<Extent, Damage>) {
    let mut sizes = Vec::new();
    loop {
        let extent = match framing {
            Framing::TfRecord => measure_tfrecord(bytes),
            Framing::RecordIo => parts(bytes, |_| ()),
        };
        match extent {
            Ok(Extent::Exactly(size)) if size <= bytes.len() as u64 => {
                sizes.push(size as i64);
                bytes = &bytes[size as usize..];
            }
            _ => return (sizes, extent),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Payload {
    Within(Range<usize>),
    Joined(Vec<u8>),
}

/// What one whole frame holds.
pub fn payload(framing: Framing, frame: &[u8], check_crc: bool) -> Result<Payload, Damage> {
    let whole = |extent| match extent == Extent::Exactly(frame.len() as u64) {
        true => Ok(()),
        false => Err(Damage::Size),
    };
    match framing {
        Framing::TfRecord => {
            whole(measure_tfrecord(frame)?)?;
            let end = frame.len() - 4;
            if check_crc && masked_crc(&frame[12..end]) != frame[end..] {
                return Err(Damage::PayloadCrc);
            }
            Ok(Payload::Within(12..end))
        }
        Framing::RecordIo => {
            let (mut earlier, mut last) = (Vec::new(), None);
            whole(parts(frame, |part| earlier.extend(last.replace(part)))?)?;
            let last = last.ok_or(Damage::Size)?;
            Ok(match earlier.is_empty() {
                true => Payload::Within(last),
                false => Payload::Joined(join(frame, earlier, last)),
            })
        }
    }
}

/// MXNet's writer cuts a payload where it holds the magic number at a multiple of four bytes, and
/// leaves that number out. A cut anywhere else is by a writer that only bounds a part's size.
fn join(frame: &[u8], earlier: Vec<Range<usize>>, last: Range<usize>) -> Vec<u8> {
    let cut_at_magic = earlier.iter().all(|part| part.len() % 4 == 0);
    let mut joined = Vec::with_capacity(frame.len());
    for part in earlier {
        joined.extend(&frame[part]);
        if cut_at_magic {
            joined.extend(MAGIC);
        }
    }
    joined.extend(&frame[last]);
    joined
}

pub fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    let crc = crc32c::crc32c(bytes);
    crc.rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}

fn measure_tfrecord(bytes: &[u8]) -> Result<Extent, Damage> {
    let (Some(length), Some(crc)) = (bytes.first_chunk(), bytes.get(8..12)) else {
        return Ok(Extent::AtLeast(16));
    };
    if masked_crc(length) != crc {
        return Err(Damage::LengthCrc);
    }
    let size = u64::from_le_bytes(*length).saturating_add(16);
    Ok(Extent::Exactly(size))
}

/// Walks the headers of one RecordIO record. The last part given to `visit` may overhang `bytes`.
fn parts(bytes: &[u8], mut visit: impl FnMut(Range<usize>)) -> Result<Extent, Damage> {
    let mut at = 0;
    loop {
        let Some(&[m0, m1, m2, m3, word @ ..]) = bytes.get(at..).and_then(<[u8]>::first_chunk::<8>)
        else {
            return Ok(Extent::AtLeast(at as u64 + 8));
        };
        if [m0, m1, m2, m3] != MAGIC {
            return Err(Damage::Magic);
        }
        let word = u32::from_le_bytes(word);
        let last = match (at, word >> 29) {
            (0, 0) | (1.., 3) => true,
            (0, 1) | (1.., 2) => false,
            _ => return Err(Damage::PartOrder),
        };
        let length = (word & ((1 << 29) - 1)) as usize;
        visit(at + 8..at + 8 + length);
        at += 8 + length.next_multiple_of(4);
        if last {
            return Ok(Extent::Exactly(at as u64));
        }
    }
}
