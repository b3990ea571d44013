//! Finds the members of a ustar, GNU or PAX archive. The caller does the reading.

use crate::samples::Samples;

pub const BLOCK: u64 = 512;
/// The most that a long name or a set of PAX records may take.
const MAX_EXTENSION: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Error {
    BadHeader { offset: u64, after: Vec<u8> },
    Cut { name: Vec<u8> },
    NoEndMarker { after: Vec<u8> },
    Sparse { name: Vec<u8> },
    Duplicate { name: Vec<u8> },
    Dangling { name: Vec<u8> },
    TooLarge { name: Vec<u8> },
    TooManyFields { name: Vec<u8> },
}

/// What extension headers said about the member that follows them.
#[derive(Default)]
struct Overrides {
    name: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
    sparse: bool,
    pending: bool,
}

pub struct Scanner {
    size: u64,
    offset: u64,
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

    /// Takes the bytes from the offset last asked for (at first, 0). Returns the offset and the
    /// least length to pass next, or `None` at the end of the archive.
    ///
    /// Scanning goes on past end markers, so archives joined with `cat` lose nothing.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<Option<(u64, u64)>, Error> {
        let base = self.offset;
        while self.offset + BLOCK <= self.size {
            let rest = usize::try_from(self.offset - base)
                .ok()
                .and_then(|at| chunk.get(at..));
            let Some((header, body)) = rest.and_then(<[u8]>::split_first_chunk) else {
                return Ok(Some((self.offset, BLOCK)));
            };
            if let Some(wanted) = self.step(header, body)? {
                return Ok(Some((self.offset, wanted)));
            }
        }
        Ok(None)
    }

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

    /// Handles one header, or returns how many bytes it needs to see to do so.
    fn step(&mut self, header: &[u8; 512], body: &[u8]) -> Result<Option<u64>, Error> {
        self.ended = header == &[0; 512] && !self.overrides.pending;
        if self.ended {
            self.offset += BLOCK;
            return Ok(None);
        }
        let stated = number(&header[124..136]).filter(|_| checksum_holds(header));
        let mut size = stated.ok_or_else(|| self.bad_header())?;
        let start = self.offset + BLOCK;
        let kind = header[156];
        if matches!(kind, b'L' | b'K' | b'x' | b'X' | b'g') {
            if size > MAX_EXTENSION.min(self.size - start) {
                return Err(self.bad_header());
            }
            let Some(body) = body.get(..size as usize) else {
                return Ok(Some(BLOCK + size));
            };
            self.extend(kind, body).ok_or_else(|| self.bad_header())?;
        } else {
            let overrides = std::mem::take(&mut self.overrides);
            let name = overrides.name.unwrap_or_else(|| short_name(header));
            // Links, devices, folders and FIFOs have no body, whatever size they state.
            size = if matches!(kind, b'1'..=b'6') {
                0
            } else {
                overrides.size.unwrap_or(size)
            };
            if overrides.sparse || kind == b'S' {
                return Err(Error::Sparse { name });
            }
            if size > self.size - start {
                return Err(Error::Cut { name });
            }
            match kind {
                b'5' | b'D' | b'V' => {}
                0 | b'0' if name.ends_with(b"/") => {}
                0 | b'0' | b'7' => self.samples.add(&name, start / BLOCK, size)?,
                b'1' | b'2' => {
                    let target = overrides.link.as_deref().unwrap_or(text(&header[157..257]));
                    self.samples.link(&name, target, kind == b'2')?
                }
                _ => self.samples.skip(&name),
            }
            self.last_name = name;
        }
        self.offset = start + size.next_multiple_of(BLOCK);
        Ok(None)
    }

    fn extend(&mut self, kind: u8, mut body: &[u8]) -> Option<()> {
        let overrides = &mut self.overrides;
        overrides.pending |= kind != b'g';
        match kind {
            b'g' => {}
            b'L' => overrides.name = Some(text(body).to_vec()),
            b'K' => overrides.link = Some(text(body).to_vec()),
            _ => {
                // Each PAX record is "LENGTH KEY=VALUE\n", and LENGTH counts all of it.
                while body.first().is_some_and(|&byte| byte != 0) {
                    let space = body.iter().position(|&byte| byte == b' ')?;
                    let length = usize::try_from(digits(&body[..space], 10)?).ok()?;
                    let record = body.get(space + 1..length)?.strip_suffix(b"\n")?;
                    let equals = record.iter().position(|&byte| byte == b'=')?;
                    let value = &record[equals + 1..];
                    match &record[..equals] {
                        b"path" => overrides.name = Some(value.to_vec()),
                        b"linkpath" => overrides.link = Some(value.to_vec()),
                        b"size" => overrides.size = Some(digits(value, 10)?),
                        key => overrides.sparse |= key.starts_with(b"GNU.sparse."),
                    }
                    body = &body[length..];
                }
            }
        }
        Some(())
    }
}

fn text(field: &[u8]) -> &[u8] {
    &field[..field
        .iter()
        .position(|&byte| byte == 0)
        .unwrap_or(field.len())]
}

fn short_name(header: &[u8; 512]) -> Vec<u8> {
    let (name, prefix) = (text(&header[..100]), text(&header[345..500]));
    // GNU headers keep times where POSIX ones keep the prefix.
    if &header[257..263] == b"ustar\0" && !prefix.is_empty() {
        [prefix, b"/", name].concat()
    } else {
        name.to_vec()
    }
}

fn digits(field: &[u8], radix: u32) -> Option<u64> {
    field.iter().try_fold(0u64, |total, &byte| {
        total
            .checked_mul(radix.into())?
            .checked_add(char::from(byte).to_digit(radix)?.into())
    })
}

/// An octal number, or GNU's big-endian binary one.
fn number(field: &[u8]) -> Option<u64> {
    match field {
        [0x80, rest @ ..] => rest.iter().try_fold(0u64, |total, &byte| {
            Some(total.checked_mul(256)? | u64::from(byte))
        }),
        _ => digits(text(field).trim_ascii(), 8),
    }
}

/// The sum of the header's bytes, with blanks for the sum itself. Old writers added signed bytes.
fn checksum_holds(header: &[u8; 512]) -> bool {
    let Some(stated) = number(&header[148..156]) else {
        return false;
    };
    let sum = |value: fn(u8) -> i64| {
        let total = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i64>();
        (total(&header[..148]) + 8 * i64::from(b' ') + total(&header[156..])) as u64
    };
    stated == sum(i64::from) || stated == sum(|byte| i64::from(byte as i8))
}
