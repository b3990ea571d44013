//! A batch of messages into columns.

use std::ops::Range;

use foldhash::HashMap;

use crate::column::{Column, Fault, Kind};
use crate::message::{Field, GROUPS, Group, Message, entries};
use crate::table::Table;

/// Names that nobody wants are remembered up to this number, so that they too are predicted.
const MOST_UNWANTED: usize = 1 << 14;

/// A field to fill from the entries of this name in any of these groups.
pub struct Wanted<'a> {
    pub name: &'a [u8],
    pub groups: &'a [Group],
    pub kind: Kind,
}

#[derive(Debug, PartialEq)]
pub struct Bad {
    pub record: usize,
    /// The wanted field at fault, unless it is the record as a whole.
    pub field: Option<usize>,
    pub fault: Fault,
}

/// The wanted fields of the records, which lie in `buffer`. A bad record lacks every key.
pub fn parse(
    message: Message,
    buffer: &[u8],
    records: &[Range<usize>],
    wanted: &[Wanted],
) -> (Vec<Field>, Vec<Bad>) {
    let mut names = Names::default();
    let mut fields = Vec::with_capacity(wanted.len());
    for (number, wanted) in wanted.iter().enumerate() {
        for &group in wanted.groups {
            names.insert(group, wanted.name, Some(number));
        }
        fields.push(Field {
            values: Column::new(wanted.kind, records.len()),
            ..Field::default()
        });
    }
    let most = names.len() + MOST_UNWANTED;
    let (origin, mut bad) = (buffer.as_ptr().addr(), Vec::new());
    let (mut table, mut declined) = (Table::default(), 0_usize);
    for (record, range) in records.iter().enumerate() {
        if table.accept(&buffer[range.clone()], record, &mut fields) {
            continue;
        }
        // Ever more rarely, so that records which are no table pay next to nothing.
        declined += 1;
        if declined.is_power_of_two() && matches!(message, Message::Example) {
            let field_of = |name: &[u8]| names.find(Group::Context, name).flatten();
            table = Table::like(&buffer[range.clone()], &fields, field_of).unwrap_or(table);
        }
        let mut culprit = None;
        let outcome = entries(message, &buffer[range.clone()], |group, name, value| {
            match names.find(group, name) {
                Some(Some(number)) => fields[number]
                    .set(record, group, value, origin)
                    .inspect_err(|_| culprit = Some(number))?,
                None if names.len() < most => names.insert(group, name, None),
                _ => {}
            }
            Ok(())
        });
        if let Err(fault) = outcome {
            fields.iter_mut().for_each(|field| field.resize(record));
            bad.push(Bad {
                record,
                field: culprit,
                fault,
            });
        }
    }
    table.flush(records.len(), &mut fields);
    for field in &mut fields {
        field.resize(records.len());
    }
    (fields, bad)
}

struct Slot<'a, T> {
    group: Group,
    name: &'a [u8],
    item: T,
    /// The slot whose name followed this one last time.
    next: usize,
}

/// A map from names that guesses each from the one before, since most writers keep one order.
pub(crate) struct Names<'a, T> {
    slots: Vec<Slot<'a, T>>,
    places: [HashMap<&'a [u8], usize>; GROUPS],
    last: usize,
}

impl<T> Default for Names<'_, T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            places: Default::default(),
            last: 0,
        }
    }
}

impl<'a, T: Copy> Names<'a, T> {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn insert(&mut self, group: Group, name: &'a [u8], item: T) {
        self.last = self.len();
        self.places[group as usize].insert(name, self.last);
        self.slots.push(Slot {
            group,
            name,
            item,
            next: 0,
        });
    }

    #[inline(always)]
    pub fn find(&mut self, group: Group, name: &[u8]) -> Option<T> {
        let mut place = self.slots.get(self.last)?.next;
        let guess = &self.slots[place];
        if guess.group != group || !same(guess.name, name) {
            place = *self.places[group as usize].get(name)?;
            self.slots[self.last].next = place;
        }
        self.last = place;
        Some(self.slots[place].item)
    }
}

/// Equality, without a call to `memcmp` for short names.
#[inline(always)]
pub(crate) fn same(a: &[u8], b: &[u8]) -> bool {
    fn ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    a.len() == b.len()
        && match a.len() {
            2..=4 => ends::<2>(a, b),
            5..=8 => ends::<4>(a, b),
            9..=16 => ends::<8>(a, b),
            _ => a == b,
        }
}
