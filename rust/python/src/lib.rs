//! `stoker._native`: thin bindings, one file for each family of kernels.

use pyo3::prelude::*;

mod audio;
mod augment;
mod blend;
mod checks;
mod chunks;
mod coco;
mod csv;
mod flac;
mod gather;
mod image;
mod join;
mod json;
mod members;
mod mixing;
mod mixup;
mod order;
mod pack_windows;
mod paths;
mod policy;
mod ranges;
mod records;
mod row_file;
mod streams;
mod strings;
mod support;
mod tar;
mod video;
mod zip;

// No binding relies on the GIL: statics are atomic or thread-local, and shared objects have locks.
#[pymodule(gil_used = false)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    augment::register(module)?;
    blend::register(module)?;
    checks::register(module)?;
    chunks::register(module)?;
    flac::register(module)?;
    gather::register(module)?;
    csv::register(module)?;
    image::register(module)?;
    json::register(module)?;
    members::register(module)?;
    mixing::register(module)?;
    mixup::register(module)?;
    order::register(module)?;
    pack_windows::register(module)?;
    policy::register(module)?;
    ranges::register(module)?;
    records::register(module)?;
    row_file::register(module)?;
    streams::register(module)?;
    strings::register(module)?;
    tar::register(module)?;
    video::register(module)?;
    paths::register(module)?;
    zip::register(module)?;
    coco::register(module)?;
    join::register(module)?;
    audio::register(module)?;
    Ok(())
}
