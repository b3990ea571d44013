//! Walks a PNG's chunks, and accepts only a file that Pillow would read in the same way.

use crc::{CRC_32_ISO_HDLC, Crc, Table};

use crate::orientation;

const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
static CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC);

const XMP_KEY: &[u8] = b"XML:com.adobe.xmp";
/// Pillow keeps a file's text in one dictionary with its own findings, so text with these keys
/// changes how it decodes or turns the picture.
const RESERVED_KEYS: [&[u8]; 8] = [
    XMP_KEY,
    b"Raw profile type exif",
    b"bbox",
    b"default_image",
    b"exif",
    b"interlace",
    b"transparency",
    b"xmp",
];
/// `features/image/png.py` may read only this much of the XMP data.
const MAX_XMP_BYTES: usize = 1 << 19;
/// Reversing the filters takes the memory of 16 rows, even for a picture that has only one.
const MAX_EDGE: usize = 1 << 20;

/// The header of a PNG that this decoder supports. Such a file is complete, has at most 8 bits in
/// a sample, and is neither interlaced nor animated.
#[derive(Clone, Copy)]
pub struct Header<'a> {
    pub width: usize,
    pub height: usize,
    /// The EXIF orientation, from 1 to 8.
    pub orientation: u8,
    /// The number of bits in a sample, and of samples in a pixel.
    pub(super) bits: usize,
    pub(super) samples: usize,
    /// Whether the samples are indices into a palette.
    pub(super) is_indexed: bool,
    /// The colours that replace the indices, if any do.
    pub(super) palette: Option<&'a [[u8; 3]]>,
    /// The rest of the file, from the first IDAT chunk.
    data: &'a [u8],
}

impl<'a> Header<'a> {
    /// Returns `None` if the file is unsupported or malformed.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let mut chunks = Chunks(file.strip_prefix(SIGNATURE)?);
        let mut header = Self::from_first_chunk(chunks.next()?)?;
        let (mut exif, mut xmp, mut previous) = (None, None, b"IHDR");
        loop {
            let (rest, chunk) = (chunks.0, chunks.next()?);
            let body = chunk.body;
            let is_usual = match chunk.kind {
                b"IEND" => break,
                b"IDAT" if header.data.is_empty() => {
                    header.data = rest;
                    true
                }
                b"IDAT" => previous == b"IDAT",
                b"PLTE" if header.is_indexed => {
                    let (colours, remainder) = body.as_chunks();
                    header.palette.replace(colours).is_none()
                        && header.data.is_empty()
                        && remainder.is_empty()
                        && (1..=256).contains(&colours.len())
                }
                b"eXIf" => exif.replace(body).is_none(),
                _ => match chunk.plain_xmp() {
                    Some(text) => xmp.replace(text).is_none() && text.len() < MAX_XMP_BYTES,
                    None => chunk.can_be_ignored(&header),
                },
            };
            // The pixel data has a checksum of its own, which is all that Pillow checks.
            if !is_usual || (chunk.kind != b"IDAT" && !chunk.is_intact()) {
                return None;
            }
            previous = chunk.kind;
        }
        header.orientation = orientation::read(exif, xmp)?;
        (!header.data.is_empty() && header.palette.is_some() == header.is_indexed).then_some(header)
    }

    /// Returns the number of channels that the file stores. Palette indices are one channel.
    pub fn channels(&self) -> usize {
        self.samples
    }

    /// Whether the decoder can give this many channels, where 0 means those of the file. Opacity
    /// weights the colours in a resize, so it is left to Pillow.
    pub fn supports(&self, channels: usize) -> bool {
        matches!((channels, self.samples), (1 | 3, _) | (0, 1 | 3))
    }

    /// Makes a palette image decode to its indices. Returns whether the image is one.
    pub fn keep_indices(&mut self) -> bool {
        self.palette.take().is_some()
    }

    /// Returns the parts of the compressed pixel data.
    pub(super) fn data(&self) -> impl Iterator<Item = &'a [u8]> {
        Chunks(self.data).map_while(|chunk| (chunk.kind == b"IDAT").then_some(chunk.body))
    }

    fn from_first_chunk(chunk: Chunk) -> Option<Self> {
        // The last three bytes name the compression, the set of filters and the interlacing.
        let (size, &[bits, colour_type, 0, 0, 0]) = chunk.body.split_first_chunk::<8>()? else {
            return None;
        };
        let samples = match (colour_type, bits) {
            (0 | 3, 1 | 2 | 4 | 8) => 1,
            (4, 8) => 2,
            (2, 8) => 3,
            (6, 8) => 4,
            _ => return None,
        };
        let [width, height] = [0, 1].map(|index| be_u32(size.as_chunks().0[index]));
        let is_valid_size = (1..=MAX_EDGE).contains(&width) && (1..=MAX_EDGE).contains(&height);
        (chunk.kind == b"IHDR" && chunk.is_intact() && is_valid_size).then_some(Self {
            width,
            height,
            orientation: 1,
            bits: bits.into(),
            samples,
            is_indexed: colour_type == 3,
            palette: None,
            data: &[],
        })
    }
}

struct Chunk<'a> {
    kind: &'a [u8; 4],
    body: &'a [u8],
    checksum: &'a [u8; 4],
}

impl<'a> Chunk<'a> {
    fn is_intact(&self) -> bool {
        let mut digest = CRC.digest();
        digest.update(self.kind);
        digest.update(self.body);
        digest.finalize().to_be_bytes() == *self.checksum
    }

    /// Returns the text of an uncompressed XMP chunk.
    fn plain_xmp(&self) -> Option<&'a [u8]> {
        // Zeros end the key, and stand for the compression's flag and method, an empty language and
        // an empty translation of the key.
        let text = self.body.strip_prefix(XMP_KEY)?.strip_prefix(&[0; 5]);
        text.filter(|_| self.kind == b"iTXt")
    }

    /// Whether Pillow accepts the chunk, and it changes neither the colours nor the orientation.
    fn can_be_ignored(&self, header: &Header) -> bool {
        let length = self.body.len();
        let key = self.body.split(|&byte| byte == 0).next().unwrap_or(&[]);
        // The byte after a key's end names the compression.
        let is_deflated = self.body.get(key.len() + 1) == Some(&0);
        match self.kind {
            b"IHDR" | b"acTL" | b"fcTL" | b"fdAT" => false,
            b"tEXt" | b"iTXt" => !RESERVED_KEYS.contains(&key),
            b"zTXt" => is_deflated && !RESERVED_KEYS.contains(&key),
            b"iCCP" => is_deflated,
            b"tRNS" if header.is_indexed => length <= 256,
            b"tRNS" => length == 2 * header.samples,
            b"cHRM" => length == 32,
            b"gAMA" => length == 4,
            b"pHYs" => length == 9,
            b"sRGB" => length == 1,
            kind => kind.iter().all(u8::is_ascii_alphabetic),
        }
    }
}

/// Yields the complete chunks at the start of some bytes.
struct Chunks<'a>(&'a [u8]);

impl<'a> Iterator for Chunks<'a> {
    type Item = Chunk<'a>;

    fn next(&mut self) -> Option<Chunk<'a>> {
        let (length, rest) = self.0.split_first_chunk()?;
        let (kind, rest) = rest.split_first_chunk()?;
        let (body, rest) = rest.split_at_checked(be_u32(*length))?;
        let (checksum, rest) = rest.split_first_chunk()?;
        self.0 = rest;
        Some(Chunk {
            kind,
            body,
            checksum,
        })
    }
}

fn be_u32(bytes: [u8; 4]) -> usize {
    u32::from_be_bytes(bytes) as usize
}
