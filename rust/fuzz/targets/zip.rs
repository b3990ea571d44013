//! Checks that any bytes give an error, or members that lie inside the archive and can be found.
#![no_main]

use libfuzzer_sys::fuzz_target;
use stoker_core::zip::{self, Extractor};

fuzz_target!(|archive: &[u8]| {
    let tail = &archive[archive.len().saturating_sub(zip::TAIL_BYTES)..];
    let Ok(directory) = zip::find_directory(tail, archive.len() as u64) else {
        return;
    };
    let entries = &archive[directory.start as usize..][..directory.length as usize];
    let members = zip::parse_directory(&directory, entries).unwrap_or_default();
    for (index, member) in members.iter().enumerate() {
        let name = member.name.as_bytes();
        let found = members.binary_search_by(|other| zip::path_order(other.name.as_bytes(), name));
        assert_eq!(found, Ok(index));
        let span = &archive[(member.header + zip::LOCAL_HEADER) as usize..member.limit as usize];
        let stored = &span[span.len() - member.stored_size as usize..];
        Extractor::default().inflate(stored, member.crc, &mut vec![0; member.size as usize]);
    }
});
