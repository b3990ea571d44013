//! A JPEG with its seek index, damaged as the file's last bytes say: the pixels do not change. And
//! damaged points that get past the checksum cause no panic.

#![no_main]

mod picture;

use std::cell::RefCell;

use libfuzzer_sys::fuzz_target;
use stoker_image::Simd;
use stoker_image::jpeg::Decoder;
use stoker_image::jpeg::seek::{self, Fingerprint, Found, Index};

thread_local!(static DECODER: RefCell<Decoder> = RefCell::default());

fuzz_target!(|file: &[u8]| {
    let Some(picture) = picture::Picture::parse(file) else {
        return;
    };
    DECODER.with_borrow_mut(|decoder| {
        let (simd, fingerprint) = (Simd::detect(), Fingerprint::of(file));
        let points = picture.points(decoder);
        let place = 1 + points.len() as u64;
        let mut stored = [
            &[fingerprint.key, place, fingerprint.checksum(&points)],
            &points[..],
        ]
        .concat();
        let damage = file[file.len().saturating_sub(12)..].as_chunks().0;
        for &[word, shift, bits] in damage {
            let word = usize::from(word) % stored.len();
            stored[word] ^= u64::from(bits).rotate_left(shift.into());
        }
        let index = Index {
            keys: &stored[..1],
            places: &stored[1..2],
            words: &stored[2..],
        };
        let found = match seek::find(&[index], file) {
            Found::Points(points) => points,
            Found::Damaged | Found::Nothing => &[],
        };
        assert_eq!(
            picture.decode(decoder, simd, found),
            picture.decode(decoder, simd, &points)
        );
        let _ = picture.decode(decoder, simd, &stored[3..]);
    });
});
