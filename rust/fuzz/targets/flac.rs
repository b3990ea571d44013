//! Checks that any bytes give samples or an error, never a panic. A frame is decoded before its
//! checksum is verified, so mutated frames reach the decoder.
#![no_main]

use libfuzzer_sys::fuzz_target;
use stoker_core::flac::{StreamInfo, decode};

fuzz_target!(|data: &[u8]| {
    let Some(([channels, depth, start], frames)) = data.split_first_chunk() else {
        return;
    };
    let channels = usize::from(channels % 8) + 1;
    let stream = StreamInfo {
        channels,
        depth: u32::from(depth % 33),
        block: 192,
    };
    let _ = decode(
        frames,
        stream,
        u64::from(*start),
        &mut vec![0.0; 500 * channels],
    );
});
