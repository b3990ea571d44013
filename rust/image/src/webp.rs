//! Decodes still WebP files with libwebp, which Pillow uses too, so the pixels are the same.
//!
//! The whole picture is decoded. WebP has no checksum, and only that finds data that ends early.

use webpx::ImageInfo;

use crate::file::{DecodeError, Need};
use crate::packed::{Padded, picture_buffer};
use crate::{RowSource, orientation};

// The flags of a VP8X chunk that a still picture may have.
const HAS_XMP: u8 = 0x04;
const HAS_EXIF: u8 = 0x08;
const HAS_ALPHA: u8 = 0x10;
const HAS_PROFILE: u8 = 0x20;

/// The header of a complete WebP file with one frame, whose chunks are in the usual order.
#[derive(Clone, Copy)]
pub struct Header<'a> {
    pub width: usize,
    pub height: usize,
    /// The EXIF orientation, from 1 to 8.
    pub orientation: u8,
    has_alpha: bool,
    /// The chunks that hold the pixels. Given more, libwebp would read past their end.
    frame: &'a [u8],
}

impl<'a> Header<'a> {
    /// Returns `None` if the file is unsupported or malformed.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let mut chunks = Chunks(Chunks(file).take(b"RIFF")?.strip_prefix(b"WEBP")?);
        let flags = match chunks.take(b"VP8X") {
            Some(body) if body.len() == 10 => body[0],
            Some(_) => return None,
            None => 0,
        };
        if flags & !(HAS_XMP | HAS_EXIF | HAS_ALPHA | HAS_PROFILE) != 0 {
            return None;
        }
        chunks.take_if(flags & HAS_PROFILE != 0, b"ICCP");
        let from_frame = chunks.0;
        let alpha = chunks.take_if(flags & HAS_ALPHA != 0, b"ALPH");
        let lossy = chunks.take(b"VP8 ");
        lossy.or_else(|| chunks.take_if(alpha.is_none(), b"VP8L"))?;
        let frame = &from_frame[..from_frame.len() - chunks.0.len()];
        let exif = chunks.take_if(flags & HAS_EXIF != 0, b"EXIF");
        let xmp = chunks.take_if(flags & HAS_XMP != 0, b"XMP ");
        // Photoshop appends its own data.
        chunks.take_if(flags != 0, b"PSAI");
        if !chunks.0.is_empty() {
            return None;
        }
        // This also checks that the frame has the size which the VP8X chunk states.
        let info = ImageInfo::from_webp(file).ok()?;
        Some(Self {
            width: info.width as usize,
            height: info.height as usize,
            orientation: orientation::read(exif, xmp)?,
            has_alpha: info.has_alpha,
            frame,
        })
    }

    /// Returns the number of channels that the file stores.
    pub fn channels(&self) -> usize {
        3 + usize::from(self.has_alpha)
    }

    /// Whether the decoder can give this many channels, where 0 means those of the file. Opacity
    /// weights the colours in a resize, so it is left to Pillow.
    pub fn supports(&self, channels: usize) -> bool {
        matches!(channels, 1 | 3) || (channels == 0 && !self.has_alpha)
    }
}

/// The RIFF chunks that remain to be read.
struct Chunks<'a>(&'a [u8]);

impl<'a> Chunks<'a> {
    /// Returns the body of the next chunk and moves past it, if it is complete and of this kind.
    fn take(&mut self, kind: &[u8; 4]) -> Option<&'a [u8]> {
        let (length, rest) = self.0.strip_prefix(kind)?.split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        self.0 = rest.get(length.checked_next_multiple_of(2)?..)?;
        Some(&rest[..length])
    }

    fn take_if(&mut self, is_allowed: bool, kind: &[u8; 4]) -> Option<&'a [u8]> {
        is_allowed.then(|| self.take(kind))?
    }
}

/// Holds the decoded picture, whose memory is reused from image to image.
#[derive(Default)]
pub struct Decoder {
    picture: Padded<Vec<u8>>,
}

impl Decoder {
    /// Returns the pixels, and their reduction, which is always 1. Alpha is dropped.
    ///
    /// Every failure is [`DecodeError::Unsupported`], so that Pillow reports it.
    pub fn decode(
        &mut self,
        header: &Header,
        need: &Need,
    ) -> Result<(&mut dyn RowSource, usize), DecodeError> {
        let (picture, stride) = (&mut self.picture, 4 * header.width);
        (picture.width, picture.grey) = (header.width, need.grey);
        let pixels = picture_buffer(&mut picture.pixels, stride * header.height);
        // libwebp writes RGBA faster than RGB.
        match webpx::decode_rgba_into(header.frame, pixels, stride as u32) {
            Ok(size) if size == (header.width as u32, header.height as u32) => Ok((picture, 1)),
            _ => Err(DecodeError::Unsupported),
        }
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.picture.pixels.len()
    }
}
