//! Numbers the distinct keys of a column, for joins and for grouping rows.
//!
//! A hash only says where to look. Two keys get the same number only if all their bytes are equal.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use twox_hash::XxHash3_64;

/// The most distinct keys that a table holds.
pub const MAX_KEYS: usize = i32::MAX as usize;
const EMPTY: u64 = u64::MAX;
const WRITE_BYTES: usize = 1 << 20;

/// The bytes of all keys. The first `memory_limit` or so are in memory, and the rest in a file.
struct Keys {
    /// The start of each key, followed by the end of the last.
    offsets: Vec<usize>,
    memory: Vec<u8>,
    memory_limit: usize,
    path: PathBuf,
    file: Option<File>,
    file_bytes: usize,
    /// The keys that follow those in the file.
    unwritten: Vec<u8>,
}

impl Keys {
    fn push(&mut self, key: &[u8]) -> io::Result<()> {
        if self.memory.len() < self.memory_limit {
            self.memory.extend_from_slice(key);
        } else {
            self.unwritten.extend_from_slice(key);
        }
        self.offsets
            .push(self.memory.len() + self.file_bytes + self.unwritten.len());
        if self.unwritten.len() >= WRITE_BYTES {
            let mut file = match self.file.take() {
                Some(file) => file,
                None => self.create_file()?,
            };
            file.write_all(&self.unwritten)?;
            self.file = Some(file);
            self.file_bytes += self.unwritten.len();
            self.unwritten.clear();
        }
        Ok(())
    }

    /// Removes the file's name at once, so that nothing is left if the process is killed.
    fn create_file(&self) -> io::Result<File> {
        self.path.parent().map(fs::create_dir_all).transpose()?;
        let file = File::create_new(&self.path)?;
        fs::remove_file(&self.path)?;
        Ok(file)
    }

    fn equals(&self, number: usize, key: &[u8], scratch: &mut Vec<u8>) -> io::Result<bool> {
        let start = self.offsets[number];
        if self.offsets[number + 1] - start != key.len() {
            return Ok(false);
        }
        let Some(start) = start.checked_sub(self.memory.len()) else {
            return Ok(self.memory[start..].starts_with(key));
        };
        match &self.file {
            Some(file) if start < self.file_bytes => {
                scratch.resize(key.len(), 0);
                file.read_exact_at(scratch, start as u64)?;
                Ok(scratch == key)
            }
            _ => Ok(self.unwritten[start - self.file_bytes..].starts_with(key)),
        }
    }
}

/// A hash table that numbers keys from 0, in the order in which they are first added.
pub struct KeyTable {
    /// Each slot has 32 bits of a key's hash above the key's number.
    slots: Vec<u64>,
    keys: Keys,
    /// It is random, so that no file can be made to collide. The numbers do not depend on it.
    seed: u64,
    scratch: Vec<u8>,
}

impl KeyTable {
    /// Keys beyond the first `memory_limit` bytes go into a temporary file at `path`.
    pub fn new(memory_limit: usize, path: PathBuf) -> Self {
        let keys = Keys {
            offsets: vec![0],
            memory: Vec::new(),
            memory_limit,
            path,
            file: None,
            file_bytes: 0,
            unwritten: Vec::new(),
        };
        Self {
            slots: vec![EMPTY; 16],
            keys,
            seed: RandomState::new().hash_one(0),
            scratch: Vec::new(),
        }
    }

    pub fn hash(&self, key: &[u8]) -> u32 {
        XxHash3_64::oneshot_with_seed(self.seed, key) as u32
    }

    /// Loads the slots of some hashes into the processor's cache, many at a time.
    pub fn warm(&self, hashes: &[u32]) {
        let slot = |&hash: &u32| self.slots[hash as usize & (self.slots.len() - 1)];
        std::hint::black_box(hashes.iter().map(slot).fold(0, |all, slot| all ^ slot));
    }

    /// Returns the key's number. An unknown key is given the next one if `add` is true.
    pub fn number(&mut self, key: &[u8], hash: u32, add: bool) -> io::Result<Option<u32>> {
        let mask = self.slots.len() - 1;
        let mut place = hash as usize & mask;
        while self.slots[place] != EMPTY {
            let (slot_hash, number) = ((self.slots[place] >> 32) as u32, self.slots[place] as u32);
            if slot_hash == hash && self.keys.equals(number as usize, key, &mut self.scratch)? {
                return Ok(Some(number));
            }
            place = (place + 1) & mask;
        }
        if !add {
            return Ok(None);
        }
        let number = self.keys.offsets.len() - 1;
        if number == MAX_KEYS {
            return Err(io::Error::other("there are over 2**31 distinct keys"));
        }
        self.keys.push(key)?;
        self.slots[place] = u64::from(hash) << 32 | number as u64;
        if number >= self.slots.len() / 4 * 3 {
            self.grow();
        }
        Ok(Some(number as u32))
    }

    fn grow(&mut self) {
        let mut slots = vec![EMPTY; 2 * self.slots.len()];
        let mask = slots.len() - 1;
        for &slot in self.slots.iter().filter(|&&slot| slot != EMPTY) {
            let mut place = (slot >> 32) as usize & mask;
            while slots[place] != EMPTY {
                place = (place + 1) & mask;
            }
            slots[place] = slot;
        }
        self.slots = slots;
    }
}

/// Appends one field of a key. With `as_number`, digits lose their leading zeros.
///
/// A field that is not the last is preceded by its length, so ("ab", "c") differs from ("a", "bc").
pub fn append_field(key: &mut Vec<u8>, mut field: &[u8], as_number: bool, is_last: bool) {
    if as_number && field.iter().all(u8::is_ascii_digit) {
        while let [b'0', _, ..] = field {
            field = &field[1..];
        }
    }
    if !is_last {
        key.extend_from_slice(&field.len().to_le_bytes());
    }
    key.extend_from_slice(field);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_with_one_hash_stay_apart_in_memory_and_on_disk() {
        let path = std::env::temp_dir().join(format!("stoker-keys-{}", std::process::id()));
        let mut table = KeyTable::new(100_000, path.clone());
        let key = |number: u32| format!("{number:020000}").into_bytes();
        for add in [true, true, false] {
            for number in 0..100 {
                assert_eq!(table.number(&key(number), 7, add).unwrap(), Some(number));
            }
        }
        assert_eq!(table.number(&key(100), 7, false).unwrap(), None);
        assert!(table.keys.file_bytes > 0 && !table.keys.unwritten.is_empty() && !path.exists());
    }
}
