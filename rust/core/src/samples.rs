//! Groups an archive's members into samples by WebDataset's naming rule.

use std::collections::HashMap;

use crate::tar::Error;

pub const MAX_FIELDS: usize = 4096;

#[derive(Clone, Copy)]
pub struct Member {
    pub sample: u32,
    pub field: u16,
    /// Where the content starts, in 512-byte blocks.
    pub block: u32,
    pub size: u32,
}

/// Samples and fields are numbered in the order of their first appearance.
#[derive(Default)]
pub struct Samples {
    pub keys: Vec<u8>,
    pub key_lengths: Vec<u32>,
    pub fields: Vec<String>,
    pub members: Vec<Member>,
    pub skipped: u64,
    pub first_skipped: Vec<u8>,
    sample_numbers: HashMap<Vec<u8>, u32>,
    field_numbers: HashMap<String, u16>,
    member_numbers: HashMap<(u32, u16), usize>,
}

impl Samples {
    pub fn add(&mut self, name: &[u8], block: u64, size: u64) -> Result<(), Error> {
        let Some((key, field)) = split_name(name) else {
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

    /// A hard link, which `tar` writes in place of a second copy of a file.
    pub fn link(&mut self, name: &[u8], target: &[u8]) -> Result<(), Error> {
        let found = split_name(target).and_then(|(key, field)| {
            let place = (
                *self.sample_numbers.get(key)?,
                *self.field_numbers.get(&field)?,
            );
            Some(self.members[*self.member_numbers.get(&place)?])
        });
        match found {
            Some(member) => self.add(name, member.block.into(), member.size.into()),
            None => {
                self.skip(name);
                Ok(())
            }
        }
    }

    pub fn skip(&mut self, name: &[u8]) {
        if self.skipped == 0 {
            self.first_skipped = name.to_vec();
        }
        self.skipped += 1;
    }
}

/// Key and lower-case field, split at the first dot of the last component. `None` for names
/// that belong to no sample: dotless, hidden, or under a `__metadata__` folder.
fn split_name(name: &[u8]) -> Option<(&[u8], String)> {
    let top = name.split(|&byte| byte == b'/').next()?;
    let base = name
        .iter()
        .rposition(|&byte| byte == b'/')
        .map_or(0, |slash| slash + 1);
    let dot = base + name[base..].iter().position(|&byte| byte == b'.')?;
    let field = String::from_utf8_lossy(&name[dot + 1..]).to_lowercase();
    let metadata = top.len() >= 4 && top.starts_with(b"__") && top.ends_with(b"__");
    (dot > base && !metadata && field != "__key__").then_some((&name[..dot], field))
}
