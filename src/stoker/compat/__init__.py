"""Integrations with other libraries. Import the module that you need.

- `stoker.compat.accelerate` wraps a loader for Hugging Face Accelerate.
- `stoker.compat.lightning` keeps loaders in step with Lightning's `Trainer`.
- `stoker.compat.transformers` has the trainers of Hugging Face and TRL, for loaders.
- `stoker.compat.ray` turns a dataset into a Ray Data dataset.
- `stoker.compat.mlio` provides the interface of MLIO.

Importing `stoker` is enough to use `with_format("stoker")` on a Hugging Face dataset.
"""
