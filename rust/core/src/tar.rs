//! Finds the members of a ustar, GNU or PAX archive. The scanner does no I/O: it tells the caller
//! which bytes it needs next.

use crate::samples::Samples;

pub const BLOCK: u64 = 512;
/// The maximum size of a GNU long name or of a block of PAX records.
const MAX_EXTENSION_SIZE: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Error {
    BadHeader { offset: u64, after: Vec<u8> },
    Truncated { name: Vec<u8> },
    NoEndMarker { after: Vec<u8> },
    Sparse { name: Vec<u8> },
    Duplicate { name: Vec<u8> },
    DanglingLink { name: Vec<u8> },
    TooLarge { name: Vec<u8> },
    TooManyFields { name: Vec<u8> },
}

/// The values from GNU and PAX extension headers that apply to the next member.
#[derive(Default)]
struct Overrides {
    name: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
    sparse: bool,
    /// Whether an extension header has been read and its member is still to come.
    pending: bool,
}

pub struct Scanner {
    size: u64,
    offset: u64,
    /// Whether the last block read was an end-of-archive marker.
    ended: bool,
    last_name: Vec<u8>,
    overrides: Overrides,
    samples: Samples,
}

impl Scanner {
    pub fn new(size: u64) -> Self {
        Self {
            size,
            offset: 0,
            ended: false,
            last_name: Vec::new(),
            overrides: Overrides::default(),
            samples: Samples::default(),
        }
    }

    /// Makes each key end at its name's last dot instead of its first.
    pub fn with_last_dot(mut self, last_dot: bool) -> Self {
        self.samples.last_dot = last_dot;
        self
    }

    /// Scans `chunk`, which must start at the offset that the previous call returned, or at 0 on
    /// the first call. Returns the offset and the minimum length of the next chunk, or `None` at
    /// the end of the archive.
    ///
    /// Scanning continues past end markers, so archives concatenated with `cat` are read in full.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<Option<(u64, u64)>, Error> {
        let base = self.offset;
        while self.offset + BLOCK <= self.size {
            let rest = usize::try_from(self.offset - base)
                .ok()
                .and_then(|at| chunk.get(at..));
            let Some((header, body)) = rest.and_then(<[u8]>::split_first_chunk) else {
                return Ok(Some((self.offset, BLOCK)));
            };
            if let Some(needed) = self.read_header(header, body)? {
                return Ok(Some((self.offset, needed)));
            }
        }
        Ok(None)
    }

    /// Returns the samples, after checking that the archive is complete.
    pub fn finish(mut self, allow_missing_end: bool) -> Result<Samples, Error> {
        let inside_header = self.offset < self.size || self.overrides.pending;
        match self.ended {
            false if inside_header => Err(self.bad_header()),
            false if !allow_missing_end => Err(Error::NoEndMarker {
                after: self.last_name,
            }),
            _ => self.samples.resolve_links().map(|()| self.samples),
        }
    }

    fn bad_header(&self) -> Error {
        Error::BadHeader {
            offset: self.offset,
            after: self.last_name.clone(),
        }
    }

    /// Processes one header. If `body` is too short for that, returns the number of bytes needed.
    fn read_header(&mut self, header: &[u8; 512], body: &[u8]) -> Result<Option<u64>, Error> {
        self.ended = header == &[0; 512] && !self.overrides.pending;
        if self.ended {
            self.offset += BLOCK;
            return Ok(None);
        }
        // Bytes 124..136 hold the size, byte 156 the type, and bytes 157..257 a link's target.
        let declared = parse_number(&header[124..136]).filter(|_| checksum_matches(header));
        let mut size = declared.ok_or_else(|| self.bad_header())?;
        let start = self.offset + BLOCK;
        let typeflag = header[156];
        // These are extension headers: GNU's long name (L) and long link (K), and PAX records for
        // the next member (x, X) or for all members (g).
        if matches!(typeflag, b'L' | b'K' | b'x' | b'X' | b'g') {
            if size > MAX_EXTENSION_SIZE.min(self.size - start) {
                return Err(self.bad_header());
            }
            let Some(body) = body.get(..size as usize) else {
                return Ok(Some(BLOCK + size));
            };
            self.read_extension(typeflag, body)
                .ok_or_else(|| self.bad_header())?;
        } else {
            let overrides = std::mem::take(&mut self.overrides);
            let name = overrides.name.unwrap_or_else(|| header_name(header));
            // Links, devices, folders and FIFOs have no body, whatever size they state.
            size = if matches!(typeflag, b'1'..=b'6') {
                0
            } else {
                overrides.size.unwrap_or(size)
            };
            if overrides.sparse || typeflag == b'S' {
                return Err(Error::Sparse { name });
            }
            if size > self.size - start {
                return Err(Error::Truncated { name });
            }
            match typeflag {
                // Folders and volume labels are ignored.
                b'5' | b'D' | b'V' => {}
                0 | b'0' if name.ends_with(b"/") => {}
                0 | b'0' | b'7' => self.samples.add(&name, start / BLOCK, size)?,
                // A hard link or a symbolic link.
                b'1' | b'2' => {
                    let target = overrides
                        .link
                        .as_deref()
                        .unwrap_or(until_nul(&header[157..257]));
                    self.samples.link(&name, target, typeflag == b'2')?
                }
                _ => self.samples.skip(&name),
            }
            self.last_name = name;
        }
        self.offset = start + size.next_multiple_of(BLOCK);
        Ok(None)
    }

    fn read_extension(&mut self, typeflag: u8, mut body: &[u8]) -> Option<()> {
        let overrides = &mut self.overrides;
        overrides.pending |= typeflag != b'g';
        match typeflag {
            b'g' => {}
            b'L' => overrides.name = Some(until_nul(body).to_vec()),
            b'K' => overrides.link = Some(until_nul(body).to_vec()),
            _ => {
                // Each PAX record is "LENGTH KEY=VALUE\n", and LENGTH counts all of it.
                while body.first().is_some_and(|&byte| byte != 0) {
                    let space = body.iter().position(|&byte| byte == b' ')?;
                    let length = usize::try_from(parse_digits(&body[..space], 10)?).ok()?;
                    let record = body.get(space + 1..length)?.strip_suffix(b"\n")?;
                    let equals = record.iter().position(|&byte| byte == b'=')?;
                    let value = &record[equals + 1..];
                    match &record[..equals] {
                        b"path" => overrides.name = Some(value.to_vec()),
                        b"linkpath" => overrides.link = Some(value.to_vec()),
                        b"size" => overrides.size = Some(parse_digits(value, 10)?),
                        key => overrides.sparse |= key.starts_with(b"GNU.sparse."),
                    }
                    body = &body[length..];
                }
            }
        }
        Some(())
    }
}

fn until_nul(field: &[u8]) -> &[u8] {
    &field[..field
        .iter()
        .position(|&byte| byte == 0)
        .unwrap_or(field.len())]
}

fn header_name(header: &[u8; 512]) -> Vec<u8> {
    let (name, prefix) = (until_nul(&header[..100]), until_nul(&header[345..500]));
    // GNU headers store timestamps in the bytes where POSIX headers store the prefix.
    if &header[257..263] == b"ustar\0" && !prefix.is_empty() {
        [prefix, b"/", name].concat()
    } else {
        name.to_vec()
    }
}

fn parse_digits(field: &[u8], radix: u32) -> Option<u64> {
    field.iter().try_fold(0u64, |total, &byte| {
        total
            .checked_mul(radix.into())?
            .checked_add(char::from(byte).to_digit(radix)?.into())
    })
}

/// Parses a numeric header field, which is octal or in GNU's big-endian binary format.
fn parse_number(field: &[u8]) -> Option<u64> {
    match field {
        [0x80, rest @ ..] => rest.iter().try_fold(0u64, |total, &byte| {
            Some(total.checked_mul(256)? | u64::from(byte))
        }),
        _ => parse_digits(until_nul(field).trim_ascii(), 8),
    }
}

/// The checksum is the sum of the header's bytes, with the checksum field counted as spaces. Some
/// old writers summed signed bytes, so that sum is accepted too.
fn checksum_matches(header: &[u8; 512]) -> bool {
    let Some(declared) = parse_number(&header[148..156]) else {
        return false;
    };
    let sum = |value: fn(u8) -> i64| {
        let total = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i64>();
        (total(&header[..148]) + 8 * i64::from(b' ') + total(&header[156..])) as u64
    };
    declared == sum(i64::from) || declared == sum(|byte| i64::from(byte as i8))
}
