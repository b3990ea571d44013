//! Checks that any bytes, as an outline or as a YOLO label file, give a result and never a panic.
#![no_main]

use libfuzzer_sys::fuzz_target;
use stoker_core::coco::{Labels, Size, draw};

fuzz_target!(|data: &[u8]| {
    let Some(([width, height, normalized], text)) = data.split_first_chunk() else {
        return;
    };
    let size = Size {
        width: usize::from(width % 16),
        height: usize::from(height % 16),
    };
    let mut canvas = vec![0; size.width * size.height];
    let _ = draw(&[text], size, normalized % 2 == 1, &mut canvas);

    let mut labels = Labels::default();
    labels.add_file(text);
    assert_eq!(
        labels.lengths.iter().sum::<i64>(),
        labels.numbers.len() as i64
    );
    for (start, length) in labels.rest_starts.iter().zip(&labels.rest_lengths) {
        assert!(start + length <= text.len() as i64);
    }
});
