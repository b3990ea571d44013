//! Reads the orientation from the EXIF or XMP data in an APP1 segment, as Pillow does.

const ORIENTATION: u32 = 0x0112;

/// Returns the TIFF data of an EXIF segment. Some programs write the prefix more than once.
fn tiff(segment: &[u8]) -> Option<&[u8]> {
    const PREFIX: &[u8] = b"Exif\0\0";
    let mut tiff = segment.strip_prefix(PREFIX)?;
    while let Some(rest) = tiff.strip_prefix(PREFIX) {
        tiff = rest;
    }
    Some(tiff)
}

/// Whether the first directory starts beyond this segment, which can happen in EXIF data over 64
/// KiB.
pub fn continues(segment: &[u8]) -> bool {
    let directory = match tiff(segment) {
        Some(&[b'M', b'M', 0, 42, a, b, c, d, ..]) => u32::from_be_bytes([a, b, c, d]),
        Some(&[b'I', b'I', 42, 0, a, b, c, d, ..]) => u32::from_le_bytes([a, b, c, d]),
        _ => return false,
    };
    tiff(segment).is_some_and(|tiff| directory as usize > tiff.len())
}

pub fn orientation(segment: &[u8]) -> Option<u16> {
    let tiff = tiff(segment)?;
    let big_endian = tiff.starts_with(b"MM");
    let number = |at: usize, size: usize| {
        let bytes = tiff.get(at..)?.get(..size)?.iter();
        let push = |number: u32, &byte: &u8| number << 8 | u32::from(byte);
        Some(match big_endian {
            true => bytes.fold(0, push),
            false => bytes.rev().fold(0, push),
        })
    };
    let directory = number(4, 4)? as usize;
    let entry = (0..number(directory, 2)? as usize)
        .map(|index| directory + 2 + 12 * index)
        .take_while(|entry| entry + 12 <= tiff.len())
        .find(|&entry| number(entry, 2) == Some(ORIENTATION))?;
    let size = match number(entry + 2, 2)? {
        3 | 8 => 2,
        4 | 9 => 4,
        _ => return None,
    };
    number(entry + 8, size)?.try_into().ok()
}

pub fn xmp_orientation(segment: &[u8]) -> Option<u16> {
    const NAME: &[u8] = b"tiff:Orientation";
    let xml = segment.strip_prefix(b"http://ns.adobe.com/xap/1.0/\0")?;
    memchr::memmem::find_iter(xml, NAME).find_map(|at| match xml[at + NAME.len()..] {
        [b'=', b'"', digit @ b'0'..=b'9', ..] | [b'>', digit @ b'0'..=b'9', ..] => {
            Some(u16::from(digit - b'0'))
        }
        _ => None,
    })
}
