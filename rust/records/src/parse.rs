//! Parses a batch of messages into columns.

use std::ops::Range;

use foldhash::HashMap;

use crate::column::{Column, Kind, ParseError};
use crate::message::{Field, GROUPS, Group, Message, entries};
use crate::template::RowTemplate;

/// Names that were not requested are added to the `NameMap` too, up to this number, so that it can
/// predict them.
const MAX_IGNORED_NAMES: usize = 1 << 14;

/// A field to read, from the entries that have this name in any of these groups.
pub struct FieldSpec<'a> {
    pub name: &'a [u8],
    pub groups: &'a [Group],
    pub kind: Kind,
}

#[derive(Debug, PartialEq)]
pub struct BadRecord {
    pub record: usize,
    /// The index of the field that failed, or `None` if the record as a whole is malformed.
    pub field: Option<usize>,
    pub error: ParseError,
}

/// Parses the requested fields of the records, which are ranges of `buffer`. In a bad record, every
/// field is missing.
pub fn parse(
    message: Message,
    buffer: &[u8],
    records: &[Range<usize>],
    specs: &[FieldSpec],
) -> (Vec<Field>, Vec<BadRecord>) {
    let mut names = NameMap::default();
    let mut fields = Vec::with_capacity(specs.len());
    for (number, spec) in specs.iter().enumerate() {
        for &group in spec.groups {
            names.insert(group, spec.name, Some(number));
        }
        fields.push(Field {
            values: Column::new(spec.kind, records.len()),
            ..Field::default()
        });
    }
    let max_names = names.len() + MAX_IGNORED_NAMES;
    let (base_address, mut bad_records) = (buffer.as_ptr().addr(), Vec::new());
    let (mut template, mut mismatches) = (RowTemplate::default(), 0_usize);
    for (record, range) in records.iter().enumerate() {
        if template.accept(&buffer[range.clone()], record, &mut fields) {
            continue;
        }
        // Try to build a template with exponential backoff, so that non-tabular data costs almost
        // nothing extra.
        mismatches += 1;
        if mismatches.is_power_of_two() && matches!(message, Message::Example) {
            let field_of = |name: &[u8]| names.find(Group::Context, name).flatten();
            template = RowTemplate::from_record(&buffer[range.clone()], &fields, field_of)
                .unwrap_or(template);
        }
        let mut failed_field = None;
        let outcome = entries(message, &buffer[range.clone()], |group, name, value| {
            match names.find(group, name) {
                Some(Some(number)) => fields[number]
                    .set(record, group, value, base_address)
                    .inspect_err(|_| failed_field = Some(number))?,
                None if names.len() < max_names => names.insert(group, name, None),
                _ => {}
            }
            Ok(())
        });
        if let Err(error) = outcome {
            fields.iter_mut().for_each(|field| field.resize(record));
            bad_records.push(BadRecord {
                record,
                field: failed_field,
                error,
            });
        }
    }
    template.flush(records.len(), &mut fields);
    for field in &mut fields {
        field.resize(records.len());
    }
    (fields, bad_records)
}

struct Slot<'a, T> {
    group: Group,
    name: &'a [u8],
    item: T,
    /// The slot whose name followed this one last time.
    next: usize,
}

/// A map keyed by name. It first tries the name that followed the previous one last time, since
/// most writers use the same order in every record.
pub(crate) struct NameMap<'a, T> {
    slots: Vec<Slot<'a, T>>,
    indices: [HashMap<&'a [u8], usize>; GROUPS],
    last: usize,
}

impl<T> Default for NameMap<'_, T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            indices: Default::default(),
            last: 0,
        }
    }
}

impl<'a, T: Copy> NameMap<'a, T> {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn insert(&mut self, group: Group, name: &'a [u8], item: T) {
        self.last = self.len();
        self.indices[group as usize].insert(name, self.last);
        self.slots.push(Slot {
            group,
            name,
            item,
            next: 0,
        });
    }

    #[inline(always)]
    pub fn find(&mut self, group: Group, name: &[u8]) -> Option<T> {
        let mut index = self.slots.get(self.last)?.next;
        let guess = &self.slots[index];
        if guess.group != group || !bytes_equal(guess.name, name) {
            index = *self.indices[group as usize].get(name)?;
            self.slots[self.last].next = index;
        }
        self.last = index;
        Some(self.slots[index].item)
    }
}

/// Compares two byte strings, avoiding a call to `memcmp` for short ones.
#[inline(always)]
pub(crate) fn bytes_equal(a: &[u8], b: &[u8]) -> bool {
    fn ends_equal<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    a.len() == b.len()
        && match a.len() {
            2..=4 => ends_equal::<2>(a, b),
            5..=8 => ends_equal::<4>(a, b),
            9..=16 => ends_equal::<8>(a, b),
            _ => a == b,
        }
}
