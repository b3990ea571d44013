//! Decodes any bytes as a progressive JPEG. The result must be the same with the portable and the
//! SIMD kernels, with a new and a reused decoder, and for a crop and that part of the whole image.
//!
//! Seed it with a folder of small progressive files. The crop and the reduction are taken from
//! bytes 11 to 16, which hold JFIF's version and density, and which the decoder ignores.

#![no_main]

use std::cell::RefCell;

use libfuzzer_sys::fuzz_target;
use stoker_image::Simd;
use stoker_image::file::{DecodeError, Need};
use stoker_image::jpeg::progressive::{Decoder, Header};

/// Large enough to reach every code path, and small enough for many runs per second.
const MAX_PIXELS: usize = 1 << 17;

thread_local!(static REUSED_DECODER: RefCell<Decoder> = RefCell::default());

/// Decodes `need`, and returns the pixels of `crop`, which lies inside it.
fn decode(
    decoder: &mut Decoder,
    simd: Simd,
    header: &Header,
    need: &Need,
    crop: &Need,
) -> Result<Vec<u8>, DecodeError> {
    let (source, denom) = decoder.decode(simd, header, need)?;
    let (columns, rows) = crop.reduced(denom);
    let padded = columns.len().next_multiple_of(32);
    let (mut pixels, mut row) = (Vec::new(), vec![0; padded * source.planes()]);
    for y in rows {
        source.read(simd, y, columns.clone(), &mut row);
        for plane in row.chunks(padded) {
            pixels.extend(&plane[..columns.len()]);
        }
    }
    Ok(pixels)
}

fuzz_target!(|file: &[u8]| {
    let Some(header) = Header::parse(file).filter(|h| h.width * h.height <= MAX_PIXELS) else {
        return;
    };
    let choice = |at: usize| usize::from(file[11 + at]);
    let span = |length: usize, at: usize| {
        let start = choice(at) * length / 256;
        start..start + ((length - start) * (256 - choice(at + 1)) / 256).max(1)
    };
    let crop = Need {
        columns: span(header.width, 0),
        rows: span(header.height, 2),
        max_denom: 1 << (choice(4) % 4),
        grey: choice(5) % 2 == 1,
    };
    let whole = Need {
        columns: 0..header.width,
        rows: 0..header.height,
        ..crop
    };
    let expected = decode(
        &mut Decoder::default(),
        Simd::PORTABLE,
        &header,
        &crop,
        &crop,
    );
    REUSED_DECODER.with_borrow_mut(|decoder| {
        let mut with_simd = |need| decode(decoder, Simd::detect(), &header, need, &crop);
        assert_eq!(with_simd(&crop), expected);
        // Damage below the crop is found only in the whole image.
        if let Ok(pixels) = with_simd(&whole) {
            assert_eq!(Ok(pixels), expected);
        }
    });
});
