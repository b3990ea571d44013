//! Which names a batch of messages holds, and with what, so that a schema can be inferred.

use crate::column::KINDS;
use crate::message::{Field, Group, Message, entries};
use crate::parse::Names;

pub const MAX_FIELDS: usize = 1 << 14;
/// A shape is reported with one size more than this at most, which is enough to refuse it.
pub const MAX_RANK: usize = 32;

/// The least and the most of some counts; `None` if there were none.
pub type Span = Option<(i64, i64)>;

#[derive(Debug)]
pub struct Seen<'a> {
    pub group: Group,
    pub name: &'a [u8],
    /// The number of records that have the name.
    pub records: usize,
    /// For each of `KINDS`, the records that have values of it, and those with an empty list.
    pub kinds: [(usize, usize); KINDS.len()],
    /// The number of values in a record or, for a feature list, in a step.
    pub counts: Span,
    pub sparse: bool,
    /// The first shape that a tensor declared.
    pub shape: Vec<i64>,
}

#[derive(Debug, Default)]
pub struct Survey<'a> {
    pub fields: Vec<Seen<'a>>,
    /// The number of records that are well formed. The others are not looked at.
    pub records: usize,
}

#[derive(Debug)]
pub struct TooManyFields;

pub fn survey<'a>(message: Message, records: &[&'a [u8]]) -> Result<Survey<'a>, TooManyFields> {
    let mut survey = Survey::default();
    let (mut names, mut last_seen) = (Names::default(), Vec::new());
    let (mut found, mut field) = (Vec::new(), Field::default());
    let mut read = |group, value: &[u8], seen: Option<&mut Seen>| {
        field.resize(0);
        field.values.kind = None;
        let outcome = field.set(0, group, value, 0);
        if let Some(seen) = seen {
            seen.note(&field);
        }
        outcome
    };
    for record in records {
        found.clear();
        let outcome = entries(message, record, |group, name, value| {
            found.push((group, name, value));
            read(group, value, None)
        });
        if outcome.is_err() {
            continue;
        }
        survey.records += 1;
        // Backwards, because of two entries with one name it is the later that counts.
        for &(group, name, value) in found.iter().rev() {
            let number = names.find(group, name).unwrap_or_else(|| {
                names.insert(group, name, last_seen.len());
                survey.fields.push(Seen::new(group, name));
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

impl<'a> Seen<'a> {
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

    fn note(&mut self, field: &Field) {
        let (count, sizes) = (field.values.values() as i64, &field.sizes.ints);
        self.records += 1;
        if let Some(kind) = field.values.kind {
            let (filled, empty) = &mut self.kinds[kind as usize];
            *(if count > 0 { filled } else { empty }) += 1;
        }
        if self.group == Group::FeatureLists {
            return sizes.iter().for_each(|&size| self.widen(size));
        }
        self.widen(count);
        self.sparse |= field.keys.values() > 0 || (count == 0 && !sizes.is_empty());
        if self.shape.is_empty() {
            self.shape.extend(sizes.iter().take(MAX_RANK + 1));
        }
    }

    fn widen(&mut self, count: i64) {
        let (least, most) = self.counts.unwrap_or((count, count));
        self.counts = Some((least.min(count), most.max(count)));
    }
}
