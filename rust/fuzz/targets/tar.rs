//! Checks that any bytes give an error or members that lie inside the archive, however the reads
//! are chunked.
#![no_main]

use libfuzzer_sys::fuzz_target;
use stoker_core::tar::{Error, Scanner};

type Members = Vec<(u32, u16, u32, u32)>;

fn scan(archive: &[u8], minimal_reads: bool) -> Result<Members, Error> {
    let mut scanner = Scanner::new(archive.len() as u64);
    let mut chunk = if minimal_reads { &[][..] } else { archive };
    while let Some((offset, min_length)) = scanner.feed(chunk)? {
        chunk = &archive[offset as usize..][..min_length as usize];
    }
    let samples = scanner.finish(true)?;
    let members = samples.members.iter().map(|member| {
        assert!(member.block as usize * 512 + member.size as usize <= archive.len());
        assert!((member.sample as usize) < samples.key_lengths.len());
        assert!((member.field as usize) < samples.fields.len());
        (member.sample, member.field, member.block, member.size)
    });
    Ok(members.collect())
}

/// Gives a correct checksum, which mutation alone would rarely find, to each block whose checksum
/// field ends with a space.
fn fix_checksums(archive: &mut [u8]) {
    for block in archive
        .chunks_exact_mut(512)
        .filter(|block| block[155] == b' ')
    {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().map(|&byte| u32::from(byte)).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
}

fuzz_target!(|data: &[u8]| {
    let mut archive = data.to_vec();
    fix_checksums(&mut archive);
    assert_eq!(scan(&archive, false), scan(&archive, true));
});
