//! Checks that any rows, parsed with the type inferred from them, give columns of consistent
//! lengths.
#![no_main]

use libfuzzer_sys::fuzz_target;
use stoker_text::json::array;
use stoker_text::json::columns::{self, Column, Values};
use stoker_text::json::infer::TypeInference;

fn check(column: &Column, length: usize) {
    assert_eq!(column.valid.len(), length);
    let valid_count = column.valid.iter().filter(|&&valid| valid).count();
    let count = match &column.values {
        Values::Booleans(values) => values.len(),
        Values::Int64(values) => values.len(),
        Values::UInt64(values) => values.len(),
        Values::Float64(values) => values.len(),
        Values::Text(text, offsets) | Values::Json(text, offsets) => {
            assert_eq!(offsets[valid_count] as usize, text.len());
            offsets.len() - 1
        }
        Values::Lists(items, offsets) => {
            check(items, offsets[valid_count] as usize);
            offsets.len() - 1
        }
        Values::Records(fields, _) => {
            fields.iter().for_each(|field| check(field, valid_count));
            valid_count
        }
    };
    assert_eq!(count, valid_count);
}

fuzz_target!(|data: &[u8]| {
    assert!(array::split(data).0.used <= data.len());
    assert!(array::split_values(data).0.used <= data.len());
    let rows: Vec<&[u8]> = data.split(|&byte| byte == b'\n').collect();
    let mut inference = TypeInference::default();
    let is_malformed: Vec<bool> = rows.iter().map(|row| inference.add(row).is_err()).collect();
    // Merging what was seen in two halves gives the same type, and any bytes are safe to merge.
    let mut merged = TypeInference::default();
    for half in rows.chunks(rows.len().div_ceil(2)) {
        let mut part = TypeInference::default();
        for row in half {
            let _ = part.add(row);
        }
        assert!(merged.merge(&part.to_bytes()).is_some());
    }
    assert!(merged.row_type() == inference.row_type());
    let _ = TypeInference::default().merge(data);
    let (column, errors) = columns::parse(&rows, &inference.row_type());
    check(&column, rows.len());
    let errors: Vec<usize> = errors.into_iter().map(|(row, _)| row).collect();
    assert!((0..rows.len()).all(|row| !is_malformed[row] || errors.binary_search(&row).is_ok()));
});
