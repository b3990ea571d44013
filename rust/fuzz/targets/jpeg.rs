//! Decodes any bytes as a JPEG. The result must be the same with the portable and the SIMD kernels,
//! with and without seek points, and with a new and a reused decoder.

#![no_main]

mod case;

use std::cell::RefCell;

use libfuzzer_sys::fuzz_target;
use stoker_image::Simd;
use stoker_image::jpeg::Decoder;

thread_local!(static REUSED_DECODER: RefCell<Decoder> = RefCell::default());

fuzz_target!(|file: &[u8]| {
    let Some(case) = case::JpegCase::parse(file) else {
        return;
    };
    let expected = case.decode(&mut Decoder::default(), Simd::PORTABLE, &[]);
    REUSED_DECODER.with_borrow_mut(|decoder| {
        let points = case.points(decoder);
        assert_eq!(case.decode(decoder, Simd::detect(), &points), expected);
    });
});
