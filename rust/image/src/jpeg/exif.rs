//! Reads the orientation from the EXIF or XMP data in an APP1 segment, as Pillow does.

const ORIENTATION_TAG: u32 = 0x0112;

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

/// Returns the value of the orientation tag in an EXIF segment's first directory.
pub fn orientation(segment: &[u8]) -> Option<u16> {
    let tiff = tiff(segment)?;
    let big_endian = tiff.starts_with(b"MM");
    let read_uint = |at: usize, size: usize| {
        let bytes = tiff.get(at..)?.get(..size)?.iter();
        let push = |value: u32, &byte: &u8| value << 8 | u32::from(byte);
        Some(match big_endian {
            true => bytes.fold(0, push),
            false => bytes.rev().fold(0, push),
        })
    };
    let directory = read_uint(4, 4)? as usize;
    // A directory is a 2-byte count, then 12-byte entries of a tag, a type, a count and a value.
    let entry = (0..read_uint(directory, 2)? as usize)
        .map(|index| directory + 2 + 12 * index)
        .take_while(|entry| entry + 12 <= tiff.len())
        .find(|&entry| read_uint(entry, 2) == Some(ORIENTATION_TAG))?;
    // Types 3 and 8 are 16-bit integers, and types 4 and 9 are 32-bit integers.
    let size = match read_uint(entry + 2, 2)? {
        3 | 8 => 2,
        4 | 9 => 4,
        _ => return None,
    };
    read_uint(entry + 8, size)?.try_into().ok()
}

/// Returns the orientation in an XMP segment, where it is an attribute or an element.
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
