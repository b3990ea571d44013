//! Collects the names, types and lengths in a batch of messages, so that a schema can be inferred.

use crate::column::KINDS;
use crate::message::{Field, Group, Message, entries};
use crate::parse::NameMap;

pub const MAX_FIELDS: usize = 1 << 14;
/// A shape is truncated to `MAX_RANK + 1` dimensions, which is enough for the caller to reject it.
pub const MAX_RANK: usize = 32;

/// The minimum and maximum of some counts, or `None` if there were no counts.
pub type MinMax = Option<(i64, i64)>;

#[derive(Debug)]
pub struct FieldStats<'a> {
    pub group: Group,
    pub name: &'a [u8],
    /// The number of records that have the name.
    pub records: usize,
    /// For each of `KINDS`, the number of records with values of that kind, and the number with an
    /// empty list of that kind.
    pub kinds: [(usize, usize); KINDS.len()],
    /// The number of values in a record or, for a feature list, in a step.
    pub counts: MinMax,
    pub sparse: bool,
    /// The first shape that a tensor declared.
    pub shape: Vec<i64>,
}

#[derive(Debug, Default)]
pub struct Survey<'a> {
    pub fields: Vec<FieldStats<'a>>,
    /// The number of well-formed records. Malformed records are ignored.
    pub records: usize,
}

#[derive(Debug)]
pub struct TooManyFields;

pub fn survey<'a>(message: Message, records: &[&'a [u8]]) -> Result<Survey<'a>, TooManyFields> {
    let mut survey = Survey::default();
    let (mut names, mut last_seen) = (NameMap::default(), Vec::new());
    let (mut record_entries, mut field) = (Vec::new(), Field::default());
    let mut read = |group, value: &[u8], stats: Option<&mut FieldStats>| {
        field.resize(0);
        field.values.kind = None;
        let outcome = field.set(0, group, value, 0);
        if let Some(stats) = stats {
            stats.update(&field);
        }
        outcome
    };
    for record in records {
        record_entries.clear();
        let outcome = entries(message, record, |group, name, value| {
            record_entries.push((group, name, value));
            read(group, value, None)
        });
        if outcome.is_err() {
            continue;
        }
        survey.records += 1;
        // Iterate backwards, because the last of several entries with the same name is the one
        // used.
        for &(group, name, value) in record_entries.iter().rev() {
            let number = names.find(group, name).unwrap_or_else(|| {
                names.insert(group, name, last_seen.len());
                survey.fields.push(FieldStats::new(group, name));
                last_seen.push(0);
                last_seen.len() - 1
            });
            if number >= MAX_FIELDS {
                return Err(TooManyFields);
            }
            if std::mem::replace(&mut last_seen[number], survey.records) != survey.records {
                _ = read(group, value, Some(&mut survey.fields[number]));
            }
        }
    }
    Ok(survey)
}

impl<'a> FieldStats<'a> {
    fn new(group: Group, name: &'a [u8]) -> Self {
        Self {
            group,
            name,
            records: 0,
            kinds: Default::default(),
            counts: None,
            sparse: false,
            shape: Vec::new(),
        }
    }

    fn update(&mut self, field: &Field) {
        let (count, sizes) = (field.values.value_count() as i64, &field.sizes.ints);
        self.records += 1;
        if let Some(kind) = field.values.kind {
            let (filled, empty) = &mut self.kinds[kind as usize];
            *(if count > 0 { filled } else { empty }) += 1;
        }
        if self.group == Group::FeatureLists {
            return sizes.iter().for_each(|&size| self.include_count(size));
        }
        self.include_count(count);
        self.sparse |= field.keys.value_count() > 0 || (count == 0 && !sizes.is_empty());
        if self.shape.is_empty() {
            self.shape.extend(sizes.iter().take(MAX_RANK + 1));
        }
    }

    fn include_count(&mut self, count: i64) {
        let (min, max) = self.counts.unwrap_or((count, count));
        self.counts = Some((min.min(count), max.max(count)));
    }
}
