//! Turns the paths that a table holds into the full paths and URLs that they may stand for.
//!
//! A table is untrusted, so a result always lies under a folder that the caller allows. Every
//! folder here is an absolute path or a URL, and ends in a slash.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// No file system takes a longer path.
const MAX_PATH: usize = 4096;
/// No bucket takes a longer key.
const MAX_KEY: usize = 1024;

/// Why a path has no candidates. The numbers are those of `stoker.storage.references`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Empty = 1,
    /// It is too long, or holds a NUL or a line break, as the content of a media file does.
    NotAPath = 2,
    Outside = 3,
    /// It cannot be part of a URL.
    BadUrl = 4,
}

#[derive(Default)]
pub struct Rules {
    /// A relative path is tried under these, then under its table's folder, then under `last`.
    pub first: Vec<Vec<u8>>,
    pub last: Vec<Vec<u8>>,
    /// Further folders that a path may lie in.
    pub allowed: Vec<Vec<u8>>,
    /// A path that starts with the first of a pair is looked for under the second.
    pub moved: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Rules {
    /// Returns the full paths to try, in order. `own` is the table's folder, or empty.
    pub fn candidates(&self, path: &[u8], own: &[u8]) -> Result<Vec<Vec<u8>>, Refusal> {
        let trimmed = path.trim_ascii();
        if trimmed.is_empty() {
            return Err(Refusal::Empty);
        }
        if path.len() > MAX_PATH || trimmed.iter().any(|byte| matches!(byte, 0 | b'\n')) {
            return Err(Refusal::NotAPath);
        }
        let trimmed = trimmed.strip_prefix(b"file://").unwrap_or(trimmed);
        let tidy: Vec<u8> = (trimmed.iter())
            .map(|&byte| if byte == b'\\' { b'/' } else { byte })
            .collect();
        let bases: Vec<&[u8]> = (self.first.iter().map(Vec::as_slice))
            .chain([own])
            .chain(self.last.iter().map(Vec::as_slice))
            .filter(|base| !base.is_empty())
            .collect();
        let mut attempts: Vec<(&[u8], &[u8])> = Vec::new();
        let moved = (self.moved.iter())
            .find_map(|(old, new)| Some((new.as_slice(), tidy.strip_prefix(old.as_slice())?)));
        if let Some(attempt) = moved {
            attempts.push(attempt);
        } else if !has_drive(&tidy) {
            let is_absolute = tidy.starts_with(b"/") || origin_length(&tidy) > 0;
            let no_base: [&[u8]; 1] = [b""];
            for &base in if is_absolute { &no_base[..] } else { &bases } {
                // A local name may really hold a backslash, or end in a space.
                let is_local = if is_absolute { path } else { base }.starts_with(b"/");
                if is_local && path != tidy && !path.starts_with(b"..\\") {
                    attempts.push((base, path));
                }
                attempts.push((base, &tidy));
            }
        }
        let folders = || (bases.iter().copied()).chain(self.allowed.iter().map(Vec::as_slice));
        let (mut found, mut refusal) = (Vec::new(), Refusal::Outside);
        for (base, path) in attempts {
            let confined = join(base, path).and_then(|full| {
                match folders().any(|folder| full.starts_with(folder)) {
                    true => Ok(full),
                    false => through_links(&full, folders()).ok_or(Refusal::Outside),
                }
            });
            match confined {
                Ok(full) if !found.contains(&full) => found.push(full),
                Ok(_) => {}
                Err(reason) => refusal = reason,
            }
        }
        (!found.is_empty()).then_some(found).ok_or(refusal)
    }
}

/// Whether the path starts like `C:/`.
fn has_drive(path: &[u8]) -> bool {
    matches!(path, [letter, b':', b'/', ..] if letter.is_ascii_alphabetic())
}

/// Returns the length of a URL's `scheme://host`, or 0 for any other path.
fn origin_length(path: &[u8]) -> usize {
    let in_scheme = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+.-".contains(byte);
    let scheme = path.iter().take_while(in_scheme).count();
    match path[scheme..].strip_prefix(b"://") {
        Some(rest) if scheme > 1 => scheme + 3 + rest.iter().take_while(|&&b| b != b'/').count(),
        _ => 0,
    }
}

fn is_web(url: &[u8]) -> bool {
    [&b"http://"[..], b"https://"].iter().any(|scheme| {
        url.get(..scheme.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(scheme))
    })
}

/// Joins a path to a folder, which is empty for an absolute path, and resolves `.` and `..`.
///
/// This looks only at the text, so `link/..` cannot reach the parent of a link's target.
fn join(base: &[u8], path: &[u8]) -> Result<Vec<u8>, Refusal> {
    let mut text = base.to_vec();
    let (mut query, escapes) = (&[][..], is_web(base));
    for (at, &byte) in path.iter().enumerate() {
        match byte {
            b'%' | b'?' | b'#' if escapes => text.extend(format!("%{byte:02X}").bytes()),
            b'?' | b'#' if base.is_empty() && is_web(path) => {
                query = path[at..].split(|&b| b == b'#').next().unwrap_or_default();
                break;
            }
            _ => text.push(byte),
        }
    }
    let (origin, rest) = text.split_at(origin_length(&text));
    let mut full = origin.to_vec();
    if let Some(scheme) = full.split_mut(|&byte| byte == b':').next() {
        scheme.make_ascii_lowercase();
    }
    for part in rest.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => {
                let parent = full[origin.len()..].iter().rposition(|&byte| byte == b'/');
                full.truncate(origin.len() + parent.ok_or(Refusal::Outside)?);
            }
            _ => {
                full.push(b'/');
                full.extend(part);
            }
        }
    }
    if !origin.is_empty() {
        if hides_parent(&full) {
            return Err(Refusal::Outside);
        }
        let is_too_long = !is_web(&full) && full.len() > origin.len() + MAX_KEY;
        full.extend(query);
        if is_too_long || str::from_utf8(&full).is_err() || full.iter().any(u8::is_ascii_control) {
            return Err(Refusal::BadUrl);
        }
    }
    Ok(full)
}

/// Whether a server that undoes percent escapes could find a `..` in the URL.
fn hides_parent(url: &[u8]) -> bool {
    let decoded = [("%25", "%"), ("%2e", "."), ("%2f", "/"), ("%5c", "/")]
        .iter()
        .fold(
            String::from_utf8_lossy(url).to_ascii_lowercase(),
            |text, (escape, plain)| text.replace(escape, plain),
        );
    (decoded.split('/')).any(|part| part == ".." || part.starts_with("..;"))
}

/// Returns a local path in terms of the allowed folder that holds it under another name, if any.
fn through_links<'a>(full: &[u8], folders: impl Iterator<Item = &'a [u8]>) -> Option<Vec<u8>> {
    let real = |folder: &[u8]| {
        let folder = OsStr::from_bytes(folder.starts_with(b"/").then_some(folder)?);
        let real = fs::canonicalize(folder).ok()?.join("");
        Some(real.into_os_string().into_vec())
    };
    let real_folders: Vec<_> = folders.filter_map(|f| Some((f, real(f)?))).collect();
    // Each folder above the file is tried, since a link below the allowed one may lead elsewhere.
    (1..full.len())
        .filter(|&at| full[at - 1] == b'/')
        .map_while(|at| Some((real(&full[..at])?, &full[at..])))
        .find_map(|(parent, rest)| {
            real_folders.iter().find_map(|(folder, real)| {
                Some([folder, parent.strip_prefix(real.as_slice())?, rest].concat())
            })
        })
}

/// Returns the size and modification time of a regular file. Links are followed.
pub fn stat(path: &[u8]) -> std::io::Result<(i64, i64)> {
    let metadata = fs::metadata(OsStr::from_bytes(path))?;
    match metadata.is_file() {
        true => Ok((metadata.len() as i64, crate::checks::modified_ns(&metadata))),
        false => Err(std::io::ErrorKind::NotFound.into()),
    }
}

pub fn hash(path: &[u8], seed: u64) -> u64 {
    twox_hash::XxHash3_64::oneshot_with_seed(seed, path)
}

/// Finds `words.len()` fields in a line, as byte ranges. All but the first are single words, so
/// that the first may hold spaces. Returns whether the line has enough words.
pub fn split_words(line: &[u8], words: &mut [std::ops::Range<usize>]) -> bool {
    let start = line.len() - line.trim_ascii_start().len();
    let mut rest = line.trim_ascii();
    for number in (1..words.len()).rev() {
        let Some(space) = rest.iter().rposition(u8::is_ascii_whitespace) else {
            return false;
        };
        words[number] = start + space + 1..start + rest.len();
        rest = rest[..space].trim_ascii_end();
    }
    if let Some(first) = words.first_mut() {
        *first = start..start + rest.len();
    }
    true
}
