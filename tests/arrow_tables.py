"""Random Arrow tables, and helpers that turn pyarrow's and Stoker's values into plain Python."""

import decimal

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LEAVES = [
    *map(pa.type_for_alias, [*INTEGERS, "float32", "float64", "bool", "null", "date32"]),
    *(pa.string(), pa.large_string(), pa.binary(), pa.binary(3), pa.decimal128(30, 4)),
    *(pa.timestamp("ns", "Asia/Tokyo"), pa.timestamp("ms"), pa.duration("us"), pa.time32("ms")),
    pa.dictionary(pa.int32(), pa.string()),
]
TYPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        inner.map(lambda item: pa.list_(item, 2)),
        inner.map(lambda item: pa.map_(pa.string(), item)),
        st.tuples(inner, inner).map(lambda pair: pa.struct({"a": pair[0], "b.c": pair[1]})),
    ),
    max_leaves=4,
)


def random_value(type, random, nulls):
    arrow_types = pa.types
    if arrow_types.is_null(type) or random.random() < nulls:
        return None
    if arrow_types.is_struct(type):
        return {part.name: random_value(part.type, random, nulls) for part in type}
    if arrow_types.is_map(type):
        keys = range(random.integers(3))
        return [(f"k{key}", random_value(type.item_type, random, nulls)) for key in keys]
    if arrow_types.is_nested(type):
        count = getattr(type, "list_size", None) or random.integers(3)
        return [random_value(type.value_type, random, nulls) for _ in range(count)]
    if arrow_types.is_integer(type):
        dtype = np.dtype(str(type))
        return int(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, dtype=dtype))
    if arrow_types.is_floating(type):
        return random.normal()
    if arrow_types.is_boolean(type):
        return bool(random.integers(2))
    if arrow_types.is_temporal(type):
        return int(random.integers(80_000))
    if arrow_types.is_decimal(type):
        return decimal.Decimal(int(random.integers(-(2**62), 2**62))).scaleb(-4)
    if arrow_types.is_binary(type) or arrow_types.is_fixed_size_binary(type):
        return random.bytes(3 if arrow_types.is_fixed_size_binary(type) else random.integers(5))
    return str(random.choice(["", "null", "NA", "007", "żółw", "two\nlines"]))


def random_table(types, rows, seed, nulls=0.0):
    random = np.random.default_rng(seed)
    return pa.table(
        {
            f"c.{i}": pa.array([random_value(type, random, nulls) for _ in range(rows)], type)
            for i, type in enumerate(types)
        }
    )


def expected(scalar):
    """Converts a pyarrow scalar to plain Python. Times become integers in their unit."""
    arrow_types, type = pa.types, scalar.type
    if not scalar.is_valid:
        return None
    if arrow_types.is_dictionary(type):
        return expected(scalar.value)
    if arrow_types.is_struct(type):
        return {part.name: expected(scalar[i]) for i, part in enumerate(type)}
    if arrow_types.is_nested(type):
        return [expected(item) for item in scalar.values]
    return python(scalar.value if arrow_types.is_temporal(type) else scalar.as_py())


def expected_rows(table):
    columns = [[expected(value) for value in column] for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def python(value):
    """Converts Stoker's values to plain Python. NaN becomes "NaN", so that it equals itself."""
    if isinstance(value, np.ndarray | np.generic):
        value = (value.view(np.int64) if value.dtype.kind in "mM" else value).tolist()
    if isinstance(value, dict):
        return {name: python(item) for name, item in value.items()}
    if isinstance(value, list):
        return [python(item) for item in value]
    return "NaN" if value != value else value


def rows_of(batch):
    columns = python(dict(batch))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def write_arrow(path, table, rows=None, stream=True, **options):
    open_writer = pa.ipc.new_stream if stream else pa.ipc.new_file
    with open_writer(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path
