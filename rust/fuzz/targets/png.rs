//! Decodes any bytes as a PNG. A crop from a reused decoder with the SIMD kernels must equal
//! that part of the whole picture from a new decoder with the portable ones.

#![no_main]

mod web_case;

use std::cell::RefCell;

use libfuzzer_sys::fuzz_target;
use stoker_image::Simd;
use stoker_image::png::{Decoder, Header};
use web_case::{MAX_PIXELS, needs, pixels};

thread_local!(static REUSED_DECODER: RefCell<Decoder> = RefCell::default());

fuzz_target!(|file: &[u8]| {
    let Some(header) = Header::parse(file).filter(|h| h.width * h.height <= MAX_PIXELS) else {
        return;
    };
    let [whole, crop] = needs(file, header.width, header.height);
    let decode = |decoder: &mut Decoder, simd, need| {
        pixels(simd, decoder.decode(simd, &header, need), &crop)
    };
    let expected = decode(&mut Decoder::default(), Simd::PORTABLE, &whole);
    REUSED_DECODER.with_borrow_mut(|decoder| {
        assert_eq!(decode(decoder, Simd::detect(), &crop), expected);
    });
});
