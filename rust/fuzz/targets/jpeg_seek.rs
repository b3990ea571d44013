//! Corrupts a JPEG's seek index, using the file's last bytes to choose how. The decoded pixels must
//! not change. Corrupt points that bypass the checksum must not cause a panic.

#![no_main]

mod case;

use std::cell::RefCell;

use libfuzzer_sys::fuzz_target;
use stoker_image::Simd;
use stoker_image::jpeg::Decoder;
use stoker_image::jpeg::seek::{self, Fingerprint, Index, Lookup};

thread_local!(static DECODER: RefCell<Decoder> = RefCell::default());

fuzz_target!(|file: &[u8]| {
    let Some(case) = case::JpegCase::parse(file) else {
        return;
    };
    DECODER.with_borrow_mut(|decoder| {
        let (simd, fingerprint) = (Simd::detect(), Fingerprint::of(file));
        let points = case.points(decoder);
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
        let stored_points = match seek::find(&[index], file) {
            Lookup::Points(points) => points,
            Lookup::Damaged | Lookup::Missing => &[],
        };
        assert_eq!(
            case.decode(decoder, simd, stored_points),
            case.decode(decoder, simd, &points)
        );
        let _ = case.decode(decoder, simd, &stored[3..]);
    });
});
