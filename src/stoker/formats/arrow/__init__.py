"""Tables that pyarrow reads: Parquet, Arrow, Hugging Face datasets and tables in memory.

Importing pyarrow is slow, so other packages import these modules only when they need them.
"""
