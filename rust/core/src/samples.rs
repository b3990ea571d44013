//! Groups an archive's members into samples by WebDataset's naming rule.

use std::collections::{BTreeMap, HashMap};

use crate::tar::Error;

pub const MAX_FIELDS: usize = 4096;
const MAX_LINK_CHAIN: usize = 40;

/// A file in the archive, which is one field of one sample.
#[derive(Clone, Copy)]
pub struct Member {
    pub sample: u32,
    pub field: u16,
    /// Where the content starts, in 512-byte blocks.
    pub block: u32,
    pub size: u32,
}

/// The samples of one archive. Samples and fields are numbered in order of first appearance.
#[derive(Default)]
pub struct Samples {
    /// The keys of all samples, concatenated.
    pub keys: Vec<u8>,
    pub key_lengths: Vec<u32>,
    pub fields: Vec<String>,
    pub members: Vec<Member>,
    /// The number of members that belong to no sample, and the name of the first.
    pub skipped: u64,
    pub first_skipped: Vec<u8>,
    /// Whether a key ends at a name's last dot instead of its first.
    pub last_dot: bool,
    /// The name and the target of each member that is a link.
    links: BTreeMap<usize, (Vec<u8>, Option<Vec<u8>>)>,
    sample_numbers: HashMap<Vec<u8>, u32>,
    field_numbers: HashMap<String, u16>,
    member_numbers: HashMap<(u32, u16), usize>,
}

impl Samples {
    pub fn add(&mut self, name: &[u8], block: u64, size: u64) -> Result<(), Error> {
        let Some((key, field)) = split_name(name, self.last_dot) else {
            self.skip(name);
            return Ok(());
        };
        let (Ok(block), Ok(size)) = (block.try_into(), size.try_into()) else {
            return Err(Error::TooLarge {
                name: name.to_vec(),
            });
        };
        let field = match self.field_numbers.get(&field) {
            Some(&number) => number,
            None if self.fields.len() == MAX_FIELDS => {
                return Err(Error::TooManyFields {
                    name: name.to_vec(),
                });
            }
            None => {
                let number = self.fields.len() as u16;
                self.fields.push(field.clone());
                self.field_numbers.insert(field, number);
                number
            }
        };
        let sample = *self.sample_numbers.entry(key.to_vec()).or_insert_with(|| {
            self.keys.extend_from_slice(key);
            self.key_lengths.push(key.len() as u32);
            self.key_lengths.len() as u32 - 1
        });
        if self
            .member_numbers
            .insert((sample, field), self.members.len())
            .is_some()
        {
            return Err(Error::Duplicate {
                name: name.to_vec(),
            });
        }
        self.members.push(Member {
            sample,
            field,
            block,
            size,
        });
        Ok(())
    }

    /// Adds a link, whose content is filled in later by `resolve_links`. The target of a hard link
    /// is relative to the archive's root, and that of a symbolic link to the link's folder.
    pub fn link(&mut self, name: &[u8], target: &[u8], symbolic: bool) -> Result<(), Error> {
        let member = self.members.len();
        self.add(name, 0, 0)?;
        if self.members.len() > member {
            let target = match symbolic {
                true => resolve_symlink(name, target),
                false => Some(target.to_vec()),
            };
            self.links.insert(member, (name.to_vec(), target));
        }
        Ok(())
    }

    pub fn resolve_links(&mut self) -> Result<(), Error> {
        for (&link, (name, _)) in &self.links {
            let step = |member: &usize| self.find(self.links.get(member)?.1.as_ref()?);
            let content = std::iter::successors(Some(link), step)
                .take(MAX_LINK_CHAIN)
                .find(|member| !self.links.contains_key(member))
                .ok_or_else(|| Error::DanglingLink { name: name.clone() })?;
            let Member { block, size, .. } = self.members[content];
            (self.members[link].block, self.members[link].size) = (block, size);
        }
        Ok(())
    }

    fn find(&self, name: &[u8]) -> Option<usize> {
        let (key, field) = split_name(name, self.last_dot)?;
        let numbers = (
            *self.sample_numbers.get(key)?,
            *self.field_numbers.get(&field)?,
        );
        self.member_numbers.get(&numbers).copied()
    }

    /// Counts a member that belongs to no sample, unless it is hidden.
    pub fn skip(&mut self, name: &[u8]) {
        if name[basename_start(name)..].starts_with(b".") {
            return;
        }
        if self.skipped == 0 {
            self.first_skipped = name.to_vec();
        }
        self.skipped += 1;
    }
}

fn basename_start(name: &[u8]) -> usize {
    let slash = name.iter().rposition(|&byte| byte == b'/');
    slash.map_or(0, |slash| slash + 1)
}

/// Returns the name that a symbolic link points to, or `None` if it is outside the archive.
fn resolve_symlink(link: &[u8], target: &[u8]) -> Option<Vec<u8>> {
    let mut parts: Vec<_> = link.split(|&byte| byte == b'/').collect();
    parts.pop();
    for part in target.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => _ = parts.pop().filter(|&part| part != b".")?,
            _ => parts.push(part),
        }
    }
    (!target.starts_with(b"/")).then(|| parts.join(&b'/'))
}

/// Splits a member's name into its key and its lower-case field name.
///
/// The split is at the first dot of the base name. With `last_dot` it is at the last dot, ignoring
/// a `.gz` suffix. Returns `None` if the member belongs to no sample, because it has no dot, is
/// hidden, or lies under a top-level folder such as `__metadata__`.
fn split_name(name: &[u8], last_dot: bool) -> Option<(&[u8], String)> {
    let top_folder = name.split(|&byte| byte == b'/').next()?;
    let base = basename_start(name);
    let first_dot = base + name[base..].iter().position(|&byte| byte == b'.')?;
    let dot = match last_dot {
        true => {
            let without_gz = name.strip_suffix(b".gz").unwrap_or(name);
            let last = without_gz.iter().rposition(|&byte| byte == b'.');
            last.map_or(first_dot, |last| last.max(first_dot))
        }
        false => first_dot,
    };
    let field = String::from_utf8_lossy(&name[dot + 1..]).to_lowercase();
    let is_metadata =
        top_folder.len() >= 4 && top_folder.starts_with(b"__") && top_folder.ends_with(b"__");
    (first_dot > base && !is_metadata && field != "__key__").then_some((&name[..dot], field))
}
