"""Tables that pyarrow reads: Parquet, Arrow, Hugging Face datasets and tables in memory.

These modules import pyarrow at the top, so import them on use.
"""
