//! Reads the orientation from the EXIF and XMP chunks of a PNG or WebP file.
//!
//! Only well-formed metadata is read here. What Pillow makes of the rest differs between its
//! releases, so such files are left to it.

const ORIENTATION_TAG: usize = 0x0112;
const SHORT: usize = 3;
/// The size in bytes of a value of each TIFF type.
const TYPE_SIZES: [usize; 14] = [0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4];

/// Returns the orientation, from 1 to 8, or `None` if the EXIF data is unusual. EXIF takes
/// precedence over XMP.
pub(crate) fn read(exif: Option<&[u8]>, xmp: Option<&[u8]>) -> Option<u8> {
    let from_exif = exif.map_or(Some(None), exif_orientation)?;
    match from_exif.or_else(|| xmp_orientation(xmp?)) {
        Some(orientation @ 1..=8) => Some(orientation as u8),
        _ => Some(1),
    }
}

/// Returns `Some(None)` for well-formed data without an orientation.
fn exif_orientation(exif: &[u8]) -> Option<Option<usize>> {
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    let big_endian = match tiff.first_chunk()? {
        b"MM\0*" => true,
        b"II*\0" => false,
        _ => return None,
    };
    let read_uint = |at: usize, size: usize| {
        let bytes = tiff.get(at..)?.get(..size)?.iter();
        let push = |value: usize, &byte: &u8| value << 8 | usize::from(byte);
        Some(match big_endian {
            true => bytes.fold(0, push),
            false => bytes.rev().fold(0, push),
        })
    };
    let (directory, mut orientation) = (read_uint(4, 4)?, None);
    // A directory is a 2-byte count, then 12-byte entries of a tag, a type, a count and a value.
    for entry in (0..read_uint(directory, 2)?).map(|index| directory + 2 + 12 * index) {
        let (kind, count) = (read_uint(entry + 2, 2)?, read_uint(entry + 4, 4)?);
        let (size, offset) = (TYPE_SIZES.get(kind)? * count, read_uint(entry + 8, 4)?);
        if size > 4 && offset + size > tiff.len() {
            return None;
        }
        if read_uint(entry, 2)? == ORIENTATION_TAG {
            if (kind, count, orientation) != (SHORT, 1, None) {
                return None;
            }
            orientation = read_uint(entry + 8, 2);
        }
    }
    Some(orientation)
}

/// In XMP, the orientation is an attribute or an element.
fn xmp_orientation(xml: &[u8]) -> Option<usize> {
    const NAME: &[u8] = b"tiff:Orientation";
    memchr::memmem::find_iter(xml, NAME).find_map(|at| match xml[at + NAME.len()..] {
        [b'=', b'"', digit @ b'0'..=b'9', ..] | [b'>', digit @ b'0'..=b'9', ..] => {
            Some(usize::from(digit - b'0'))
        }
        _ => None,
    })
}
