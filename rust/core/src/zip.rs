//! Parses the central directory of a zip archive, and expands and checks its members.

use std::cmp::Ordering;

use libdeflater::{Decompressor, crc32};

/// The end records always lie within this many bytes of the end of an archive.
pub const TAIL_BYTES: usize = ZIP64_END + ZIP64_LOCATOR + END + u16::MAX as usize;
/// The fixed part of the header that precedes each member's data.
pub const LOCAL_HEADER: u64 = 30;

const END: usize = 22;
const ZIP64_LOCATOR: usize = 20;
const ZIP64_END: usize = 56;
const ENTRY: usize = 46;
const STORED: u64 = 0;
const DEFLATED: u64 = 8;
/// Deflate expands a byte to at most this many.
const MAX_EXPANSION: u64 = 1032;
/// The upper half of code page 437, which is the encoding of names unless they are UTF-8.
const CP437: &str = "ÇüéâäàåçêëèïîìÄÅÉæÆôöòûùÿÖÜ¢£¥₧ƒáíóúñÑªº¿⌐¬½¼¡«»░▒▓│┤╡╢╖╕╣║╗╝╜╛┐\
                     └┴┬├─┼╞╟╚╔╩╦╠═╬╧╨╤╥╙╘╒╓╫╪┘┌█▄▌▐▀αßΓπΣσµτΦΘΩδ∞φε∩≡±≥≤⌠⌡÷≈°∙·√ⁿ²■\u{a0}";

/// Why an archive cannot be read, as a sentence with a remedy.
pub type Error = String;

/// The place of the central directory.
pub struct Directory {
    pub start: u64,
    pub length: u64,
    count: u64,
    /// The number of bytes before the archive proper, such as a program that extracts it.
    shift: u64,
}

/// A file in an archive.
pub struct Member {
    pub name: String,
    /// The offset of its local header.
    pub header: u64,
    /// The offset of the next header, before which its data must end.
    pub limit: u64,
    pub stored_size: u64,
    pub size: u64,
    pub crc: u32,
    pub is_deflated: bool,
}

/// Reads a little-endian number from a record whose length has been checked.
fn number(record: &[u8], at: usize, bytes: usize) -> u64 {
    let digits = record[at..at + bytes].iter().rev();
    digits.fold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn damaged(reason: &str) -> Error {
    format!("the zip archive is damaged: {reason}. Copy or download it again")
}

/// Finds the directory from `tail`, the last bytes of an archive of `size` bytes.
pub fn find_directory(tail: &[u8], size: u64) -> Result<Directory, Error> {
    let mut first_error = None;
    // A comment can contain the signature too, so every candidate is tried.
    for (at, record) in tail.windows(END).enumerate().rev() {
        if record.starts_with(b"PK\x05\x06") {
            match parse_end(tail, at, size) {
                Ok(directory) => return Ok(directory),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
    }
    Err(first_error.unwrap_or_else(|| {
        "it is not a zip archive, or its end is missing. Copy or download it again".into()
    }))
}

fn parse_end(tail: &[u8], at: usize, size: u64) -> Result<Directory, Error> {
    let zip64 = at.checked_sub(ZIP64_LOCATOR + ZIP64_END).filter(|&start| {
        tail[start..].starts_with(b"PK\x06\x06")
            && tail[start + ZIP64_END..].starts_with(b"PK\x06\x07")
    });
    let (at, fields) = match zip64 {
        Some(start) => (start, [(16, 4), (32, 8), (40, 8), (48, 8)]),
        None => (at, [(4, 2), (10, 2), (12, 4), (16, 4)]),
    };
    let [disk, count, length, offset] = fields.map(|(to, bytes)| number(tail, at + to, bytes));
    if disk != 0 {
        return Err(
            "it is the last part of a split zip archive. Join the parts with \
                    `zip -s 0`, or extract it"
                .into(),
        );
    }
    let located = || {
        let start = size
            .checked_sub((tail.len() - at) as u64)?
            .checked_sub(length)?;
        Some(Directory {
            start,
            length,
            count,
            shift: start.checked_sub(offset)?,
        })
    };
    located().ok_or_else(|| damaged("its directory lies outside the file"))
}

/// Lists the files of a directory in `path_order`. Of several with one name, the last is kept.
///
/// No two members share any bytes, so together they expand to at most `MAX_EXPANSION` times the
/// size of the archive.
pub fn parse_directory(directory: &Directory, mut data: &[u8]) -> Result<Vec<Member>, Error> {
    let (mut members, mut count) = (Vec::new(), 0u64);
    while !data.is_empty() {
        members.extend(parse_entry(&mut data, directory.shift)?);
        count += 1;
    }
    // Without zip64, some writers let the count wrap around or stop at its largest value.
    if count as u16 != directory.count as u16 && directory.count != u64::from(u16::MAX) {
        return Err(damaged("its directory is incomplete"));
    }
    members.sort_by_key(|member| member.header);
    let mut limit = directory.start;
    for member in members.iter_mut().rev() {
        let data_start = member.header.saturating_add(LOCAL_HEADER);
        if data_start.saturating_add(member.stored_size) > limit {
            return Err(damaged(&format!("{:?} overlaps other data", member.name)));
        }
        member.limit = std::mem::replace(&mut limit, member.header);
    }
    members.sort_by(|a, b| {
        path_order(a.name.as_bytes(), b.name.as_bytes()).then(b.header.cmp(&a.header))
    });
    members.dedup_by(|a, b| a.name == b.name);
    Ok(members)
}

/// Takes one entry from the start of `data`. The result is `None` for a folder.
fn parse_entry(data: &mut &[u8], shift: u64) -> Result<Option<Member>, Error> {
    let invalid = || damaged("its directory has an invalid entry");
    let mut take = |length: u64| data.split_off(..length as usize).ok_or_else(invalid);
    let entry = take(ENTRY as u64)?;
    if !entry.starts_with(b"PK\x01\x02") {
        return Err(invalid());
    }
    let (raw_name, extra) = (take(number(entry, 28, 2))?, take(number(entry, 30, 2))?);
    take(number(entry, 32, 2))?; // The comment.
    let Some(name) = file_name(raw_name, extra) else {
        return Ok(None);
    };
    let mut wide = extra_field(extra, 0x0001).unwrap_or_default();
    let [size, stored_size, header] = [24, 20, 42].map(|at| match number(entry, at, 4) {
        0xFFFF_FFFF => wide.split_off(..8).map_or(0xFFFF_FFFF, |n| number(n, 0, 8)),
        narrow => narrow,
    });
    if number(entry, 8, 2) & 1 != 0 {
        return Err(format!(
            "{name:?} is encrypted. Extract the archive with its password, and open the result"
        ));
    }
    let method = number(entry, 10, 2);
    let is_possible = match method {
        STORED => size == stored_size,
        DEFLATED => size <= stored_size.saturating_mul(MAX_EXPANSION),
        _ => return Err(unknown_method(&name, method)),
    };
    if !is_possible {
        return Err(damaged(&format!("{name:?} states an impossible size")));
    }
    Ok(Some(Member {
        name,
        header: header.saturating_add(shift),
        limit: 0,
        stored_size,
        size,
        crc: number(entry, 16, 4) as u32,
        is_deflated: method == DEFLATED && size > 0,
    }))
}

fn unknown_method(name: &str, method: u64) -> Error {
    let method = match method {
        9 => "Deflate64".into(),
        12 => "bzip2".into(),
        14 => "LZMA".into(),
        93 => "Zstandard".into(),
        95 => "XZ".into(),
        _ => format!("method {method}"),
    };
    format!(
        "{name:?} is compressed with {method}, and only stored and deflated members are read. \
         Extract the archive, and open the result"
    )
}

fn extra_field(mut extra: &[u8], id: u64) -> Option<&[u8]> {
    loop {
        let header = extra.split_off(..4)?;
        let content = extra.split_off(..number(header, 2, 2) as usize)?;
        if number(header, 0, 2) == id {
            return Some(content);
        }
    }
}

/// Returns the relative path that extracting a member would give it, or `None` for a folder.
fn file_name(raw: &[u8], extra: &[u8]) -> Option<String> {
    // This field holds the name in UTF-8, after a version and the checksum of the ordinary name.
    let unicode = extra_field(extra, 0x7075)
        .filter(|field| field.len() > 5 && number(field, 1, 4) == u64::from(crc32(raw)));
    let bytes = unicode.map_or(raw, |field| &field[5..]);
    // Many writers use UTF-8 without setting its flag, so the flag is ignored.
    let name = String::from_utf8(bytes.to_vec()).unwrap_or_else(|_| {
        let upper = |byte: u8| CP437.chars().nth(usize::from(byte.checked_sub(0x80)?));
        let decode = |&byte: &u8| upper(byte).unwrap_or(char::from(byte));
        bytes.iter().map(decode).collect()
    });
    let name = name.replace('\\', "/").replace('\0', "_");
    let is_kept = |part: &&str| !matches!(*part, "" | "." | "..");
    let parts: Vec<_> = name.split('/').filter(is_kept).collect();
    (!parts.is_empty() && !name.ends_with('/')).then(|| parts.join("/"))
}

/// The order in which a folder is listed: its own files by name, and then its sub-folders.
pub fn path_order(a: &[u8], b: &[u8]) -> Ordering {
    let shared = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    // The paths differ in one component. Files come first, and then the rest of it decides.
    fn key(rest: &[u8]) -> (bool, &[u8]) {
        let end = rest.iter().position(|&byte| byte == b'/');
        (end.is_some(), &rest[..end.unwrap_or(rest.len())])
    }
    key(&a[shared..]).cmp(&key(&b[shared..]))
}

/// Expands and checks members, one after another.
#[derive(Default)]
pub struct Extractor(Option<Decompressor>);

impl Extractor {
    /// Whether `stored` expands to exactly the length of `out`, with the checksum `crc`.
    pub fn inflate(&mut self, stored: &[u8], crc: u32, out: &mut [u8]) -> bool {
        let decompressor = self.0.get_or_insert_with(Decompressor::new);
        decompressor.deflate_decompress(stored, out) == Ok(out.len()) && is_intact(out, crc)
    }
}

pub fn is_intact(content: &[u8], crc: u32) -> bool {
    crc32(content) == crc
}
