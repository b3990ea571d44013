"""Tables that pyarrow reads: Parquet, Arrow, Hugging Face datasets and tables in memory.

These modules import pyarrow, which is slow, so other packages import them only when needed.
"""
