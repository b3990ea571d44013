//! Any bytes as a JPEG: no panic, and the same outcome on either path, with or without seek
//! points, and whatever the decoder read before.

#![no_main]

mod picture;

use std::cell::RefCell;

use libfuzzer_sys::fuzz_target;
use stoker_image::Simd;
use stoker_image::jpeg::Decoder;

thread_local!(static USED: RefCell<Decoder> = RefCell::default());

fuzz_target!(|file: &[u8]| {
    let Some(picture) = picture::Picture::parse(file) else {
        return;
    };
    let expected = picture.decode(&mut Decoder::default(), Simd::PORTABLE, &[]);
    USED.with_borrow_mut(|decoder| {
        let points = picture.points(decoder);
        assert_eq!(picture.decode(decoder, Simd::detect(), &points), expected);
    });
});
