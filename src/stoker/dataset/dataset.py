"""`Dataset`, the public interface to a tree of nodes."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from stoker import tensors
from stoker.columns import Ints
from stoker.dataset.config import CONFIG_VERSION, fields_to_json_data, to_json_data
from stoker.dataset.features import Features, features_of
from stoker.dataset.node import Node
from stoker.dataset.ops import segments
from stoker.dataset.ops.balance import balance, has_balance
from stoker.dataset.ops.blend.node import check_fully_drawn
from stoker.dataset.ops.bucket import bucket, preserve_bucketing
from stoker.dataset.ops.join.build import join
from stoker.dataset.ops.join.pairs import Duplicates, Missing
from stoker.dataset.ops.mapping import Map
from stoker.dataset.ops.mixup import Mixup, MixupOptions, has_mixup
from stoker.dataset.ops.pack.flat import check_rows_are_documents, flat_pack
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.pack.options import Columns, Method, Overlong, PackOptions, Size, Token
from stoker.dataset.ops.pack.plan import counted_pack
from stoker.dataset.ops.pack.samples import sample_pack
from stoker.dataset.ops.pack.text import text_pack
from stoker.dataset.ops.split import split
from stoker.dataset.ops.stack import stack
from stoker.dataset.ops.tokenize import tokenize
from stoker.dataset.ops.views import Rename, Select, SelectColumns, as_range
from stoker.dataset.request import Request, Table, check_fields
from stoker.dataset.scan import probe, scan, scan_keys
from stoker.dataset.seek import build_seek_indexes
from stoker.errors import OptionError, printable
from stoker.storage.cache import progress
from stoker.tensors import model_check
from stoker.tensors.base import Formatter, format_fields
from stoker.tokenizing.tokenizer import load_tokenizer

# Iteration reads this many rows at a time. It is small because a row can be a whole video.
_CHUNK_ROWS = 64
_NOTEBOOK_ROWS = 6


class Dataset:
    """An immutable sequence of rows, each of which is decoded when it is read.

    Create one with `stoker.open` or `stoker.blend`, and not by calling this class. Its methods
    return views, which are new datasets over the same files. A dataset supports `len`, iteration,
    pickling, and indexing by row number, field name, slice, list of rows or boolean mask.

    To train on it, pass it to a `stoker.Loader`. It also works as a map-style dataset in torch's
    `DataLoader`, but then every read uses fresh random numbers, and a run cannot be resumed
    exactly.

    Example:
        >>> data = stoker.open({"x": [1, 2, 3], "name": ["a", "b", "c"]})
        >>> len(data), data[0]["name"]
        (3, 'a')
        >>> data["x"]
        array([1, 2, 3])
        >>> data[[2, 0]]
        {'x': array([3, 1]), 'name': ['c', 'a']}
    """

    def __init__(self, node: Node, formatter: Formatter | None = None) -> None:
        self._node = node
        self._formatter = formatter or Formatter()
        if packs := _packs_in(node):
            self._formatter = self._formatter.for_packs(any(pack.options.overlap for pack in packs))
            model_check.install()

    def _with_node(self, node: Node) -> Dataset:
        return Dataset(node, self._formatter)

    def __len__(self) -> int:
        """Returns the number of rows."""
        return len(self._node)

    @property
    def features(self) -> Features:
        """The feature of each field, which says how the field is decoded.

        After `map`, reading this property runs the function on the first good row to find its
        fields.

        Example:
            >>> list(stoker.open("photos").features)
            ['image', 'label']
        """
        if not self._node.opaque or not len(self):
            return features_of(self._node, self._node.features)
        table = probe(self._node, self._formatter.channels_first)
        table.raise_first_error()
        return features_of(self._node, table.features)

    def __getitem__(self, key: Any) -> Any:
        """Reads one row, one column or a batch.

        Args:
            key: A row number, a field name, a slice, a list of row numbers, or one boolean for each
                row. Negative numbers count from the end.

        Returns:
            A dict of values for a row number, a whole column for a field name, and otherwise a dict
            of columns. A column is one array if its values have the same shape and dtype, or else a
            list.

        Raises:
            IndexError: If a row is out of range.
            KeyError: If the field does not exist.
            DataError: If a row is damaged.

        Example:
            >>> stoker.open({"x": [1, 2, 3]})[1:]
            {'x': array([2, 3])}
        """
        if isinstance(key, str):
            column = self.select_columns([key])._read(np.arange(len(self)))
            return format_fields(self._formatter, column.batch(), column.features)[key]
        if not isinstance(key, slice | Iterable) or getattr(key, "ndim", 1) == 0:
            return self.__getitems__([operator.index(key)])[0]
        table = self._read(np.asarray(self._row_numbers(key), np.int64))
        return self._formatter.batch(table.batch(), table.features)

    def __getitems__(self, rows: Iterable[int]) -> list[dict[str, Any]]:
        """Returns a list of rows. torch's `DataLoader` uses this method to read a batch at once."""
        table = self._read(np.asarray(self._row_numbers(rows), np.int64))
        return self._formatter.rows(table.rows(), table.features)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields each row in order, as a dict of decoded values."""
        for start in range(0, len(self), _CHUNK_ROWS):
            yield from self.__getitems__(range(start, min(start + _CHUNK_ROWS, len(self))))

    def _read(self, rows: Ints) -> Table:
        # Forked workers would share a generator's state, so the keys come from `os.urandom`.
        keys = np.frombuffer(os.urandom(8 * len(rows)), np.uint64)
        channels_first = self._formatter.channels_first
        table = self._node.fetch_decoded(Request(rows, keys, channels_first=channels_first))
        table.raise_first_error()
        return table

    def _row_numbers(self, key: slice | Iterable[int]) -> Ints | range:
        """Converts a slice, row numbers or a boolean mask to valid, non-negative row numbers."""
        count = len(self)
        if isinstance(key, slice):
            return range(count)[key]
        if not isinstance(key, Iterable):
            raise OptionError(f"Rows are a list, a range or a slice, not {key!r}.")
        if isinstance(key, range) and key and 0 <= key[0] < count and 0 <= key[-1] < count:
            return key
        rows = np.asarray(key if hasattr(key, "__array__") else list(key))
        if rows.dtype == bool and rows.shape == (count,):
            return np.flatnonzero(rows)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise OptionError("Rows are whole numbers, a slice, or one boolean for every row.")
        if rows.size and not -count <= int(rows.min()) <= int(rows.max()) < count:
            invalid = rows.max() if rows.max() >= count else rows.min()
            raise IndexError(f"Row {invalid} is out of range for {count:,} rows.")
        return rows.astype(np.int64) % max(count, 1)

    def _checked_names(self, names: str | Iterable[str]) -> list[str]:
        """Returns field names as a list without repeats, and checks that the fields exist."""
        unique = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        if not self._node.opaque:  # After `map`, names are checked when the function runs.
            check_fields(unique, self._node.features)
        return unique

    def select(self, rows: slice | Iterable[int]) -> Dataset:
        """Selects rows.

        Args:
            rows: A slice, a range, a list of row numbers, or one boolean for each row. Numbers can
                repeat, and negative ones count from the end.

        Returns:
            A dataset of those rows, in the given order.

        Raises:
            IndexError: If a row is out of range.
            ValueError: If `rows` is of any other type, or if this is a blend that reads only part
                of a source in an epoch.

        Example:
            >>> stoker.open({"x": [10, 20, 30]}).select([2, 0])["x"]
            array([30, 10])
        """
        _check_rows_can_be_fixed(self._node, "select")
        return self._select(rows)

    def _select(self, rows: slice | Iterable[int], filtered: bool = False) -> Dataset:
        select = Select(self._node, as_range(self._row_numbers(rows)), filtered)
        return self._with_node(preserve_bucketing(select))

    def select_columns(self, names: str | Iterable[str]) -> Dataset:
        """Selects fields. The other fields are not read, unless an earlier `map` needs them.

        Args:
            names: The name of one field, or the names of several.

        Returns:
            A dataset of those fields, in the given order.

        Raises:
            KeyError: If a field does not exist.

        Example:
            >>> stoker.open({"x": [1], "name": ["a"]}).select_columns("name")[0]
            {'name': 'a'}
        """
        return self._with_node(SelectColumns(self._node, self._checked_names(names)))

    def rename_columns(self, mapping: Mapping[str, str]) -> Dataset:
        """Renames fields.

        Args:
            mapping: A dict from old names to new names.

        Returns:
            A dataset with the same fields in the same order, under the new names.

        Raises:
            KeyError: If a field does not exist.
            ValueError: If two fields would have the same name.

        Example:
            >>> stoker.open({"name": ["a"]}).rename_columns({"name": "title"})[0]
            {'title': 'a'}
        """
        if not isinstance(mapping, Mapping):
            raise OptionError(f"Pass a dict from old names to new ones, not {mapping!r}.")
        self._checked_names(mapping)
        node = Rename(self._node, dict(mapping))
        # This call raises if two fields would have the same name.
        node.renamed(dict.fromkeys(mapping if self._node.opaque else self._node.features))
        return self._with_node(node)

    def decode(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> Dataset:
        """Changes how some fields are decoded.

        Each override is a feature such as `stoker.Image(size=224)`, a function of the stored value,
        or a dict of overrides for the parts of a nested field. A function receives text as UTF-8
        bytes. `stoker.Raw()` leaves a field as it is stored. An option that names another field, as
        in `Audio(start="offset")`, uses the name that the field has at this point.

        Args:
            fields: A dict from field names to overrides, for names that are not valid keywords.
            **named: Overrides by field name.

        Returns:
            A dataset with the same rows, decoded in the new way.

        Raises:
            KeyError: If a field does not exist.
            ValueError: If an override is not a feature, a function or a suitable dict.

        Example:
            >>> photos = stoker.open("photos").decode(image=stoker.Image(size=32))
            >>> photos[:4]["image"].shape
            (4, 32, 32, 3)
        """
        if not isinstance(fields, Mapping | None):
            raise OptionError(f"Name the field, as in decode(image={fields!r}).")
        return self._with_node(segments.with_overrides(self._node, {**(fields or {}), **named}))

    def filter(
        self,
        fn: Callable[[dict[str, Any]], Any],
        columns: Sequence[str] | None = None,
        *,
        batched: bool = False,
    ) -> Dataset:
        """Selects the rows for which a function returns true.

        The function runs immediately on the whole dataset, so that the result has an exact length.

        Args:
            fn: A function that takes a row as a dict, and returns whether to keep it.
            columns: The fields that `fn` needs. Only these are read. The default is all fields.
            batched: Whether `fn` takes a dict of columns, and returns one boolean for each row.

        Returns:
            A dataset of the rows that passed, with all their fields.

        Raises:
            DataError: If a row is damaged.
            ValueError: If `fn` is not callable, or a batched `fn` returns the wrong number of
                values.

        Example:
            >>> stoker.open({"x": [1, 2, 3, 4]}).filter(lambda row: row["x"] % 2 == 0)["x"]
            array([2, 4])
        """
        _check_function("filter", fn)
        _check_rows_can_be_fixed(self._node, "filter")
        data = self if columns is None else self.select_columns(columns)
        masks = []
        with progress("Filtering", len(self), " rows") as bar:
            for table in scan(data._node, self._formatter.channels_first):
                table.raise_first_error()
                if batched:
                    mask = fn(format_fields(self._formatter, table.batch(), table.features))
                else:
                    rows = (format_fields(self._formatter, r, table.features) for r in table.rows())
                    mask = [bool(fn(row)) for row in rows]
                masks.append(np.asarray(mask, bool))
                if masks[-1].shape != table.slots.shape:
                    raise OptionError("A batched filter must return one boolean per row.")
                bar.update(len(table.slots))
        return self._select(np.concatenate(masks) if masks else [], filtered=True)

    def join(
        self,
        other: Dataset,
        on: str | Sequence[str],
        *,
        other_on: str | Sequence[str] | None = None,
        missing: Missing = "error",
        duplicates: Duplicates = "error",
        many_to_one: bool = False,
        replace: bool = False,
        suffix: str | None = None,
    ) -> Dataset:
        """Adds to each row the fields of the row of another dataset that has the same key.

        Only the keys are read now, and the pairs are cached until either dataset's files change.
        The rows keep this dataset's order and shuffle, so call it on the one with the media.

        Args:
            other: The dataset to look rows up in. Those that match no key are ignored.
            on: The field of text or integers that holds the key, an entry such as "json.uid", or a
                list of those. If one side has integers, the other's "007" matches 7.
            other_on: The key's name in `other`, if it differs.
            missing: What to do with a row whose key is null or is not in `other`: "error", "drop",
                or "null" to keep it with nulls in the new fields.
            duplicates: What to do if several rows of `other` have a row's key: "error", "first",
                "last", or "all" to repeat the row for each.
            many_to_one: Whether several rows of this dataset may match the same key.
            replace: Whether fields of `other` replace those with the same names.
            suffix: Text to add to the names of such fields, so that both are kept.

        Returns:
            A dataset with the fields of both.

        Raises:
            KeyError: If a key's field does not exist.
            DataError: If a key is missing or repeated, and no option allows that.
            ValueError: If an option is invalid, or both have a field and no option says what to do.

        Example:
            >>> pets = stoker.open({"id": [7, 3], "name": ["Tom", "Rex"]})
            >>> ages = stoker.open({"id": [3, 5, 7], "age": [2, 9, 4]})
            >>> pets.join(ages, on="id")[:]
            {'id': array([7, 3]), 'name': ['Tom', 'Rex'], 'age': array([4, 2])}
        """
        if not isinstance(other, Dataset):
            raise OptionError(f"join takes a dataset from stoker.open, not {type(other).__name__}.")
        for node in (self._node, other._node):
            _check_rows_can_be_fixed(node, "join")
        options = on, other_on, missing, duplicates, many_to_one, replace, suffix
        return self._with_node(join(self._node, other._node, *options))

    def split(
        self,
        size: float | Sequence[float],
        *,
        seed: int = 0,
        stratify: str | Sequence[str] | None = None,
        group: str | Sequence[str] | None = None,
    ) -> tuple[Dataset, ...]:
        """Holds out random rows, such as a validation set.

        The same rows, options and seed give the same parts on every machine.

        Args:
            size: The share of the rows to hold out, such as 0.1, or their number. A list holds out
                several parts.
            seed: A whole number that chooses the rows.
            stratify: A field of classes, or a list of fields. Every part gets each class in the
                proportion that it has in the whole.
            group: A field, or a list of fields. Rows with the same value stay in one part, so the
                sizes and proportions are approximate.

        Returns:
            The remaining rows, and then each part that was held out. Rows keep their order.

        Raises:
            KeyError: If a field does not exist.
            DataError: If a row has no value in `group`.
            ValueError: If an option is invalid, a part would be empty, or the dataset is balanced
                or is a blend that reads only part of a source in an epoch.

        Example:
            >>> data = stoker.open({"label": [0] * 15 + [1] * 5})
            >>> train, validation = data.split(0.2, stratify="label")
            >>> len(train), validation["label"]
            (16, array([0, 0, 0, 1]))
        """
        _check_rows_can_be_fixed(self._node, "split")
        return tuple(map(self._with_node, split(self._node, size, seed, stratify, group)))

    def balance(
        self,
        column: str | Sequence[str],
        *,
        power: float = 0.0,
        weights: Mapping[Any, float] | None = None,
        length: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Dataset:
        """Draws every class equally often, by repeating the rows of small ones.

        With `shuffle=True`, a class that is larger than its share goes on in the next epoch, so all
        its rows are used. The labels are read once, and cached until the files change. In a
        loader's batches, `source_ids` holds the rows' numbers in this dataset.

        Args:
            column: The field of classes, or a list of fields whose combinations are the classes.
            power: A class's share is its size to this power. 0 makes the classes equal, 1 keeps
                their proportions, and 0.5 lies between.
            weights: A dict from labels to numbers that multiply their shares. Other classes have a
                weight of 1, and 0 leaves a class out.
            length: The number of rows in an epoch. The default is the number in this dataset.
            on_error: "raise" refuses rows whose label is null or bad, and "skip" leaves them out.

        Returns:
            A dataset of the drawn rows.

        Raises:
            KeyError: If a field does not exist.
            DataError: If a row has no label, unless `on_error` is "skip".
            ValueError: If an option is invalid, or the dataset is already balanced.

        Example:
            >>> data = stoker.open({"label": [0] * 9 + [1]})
            >>> np.bincount(data.balance("label")["label"])
            array([5, 5])
        """
        if has_balance(self._node):
            raise OptionError("The dataset is already balanced. Pass balance a list of fields.")
        check_fully_drawn(self._node, "balance")
        return self._with_node(balance(self._node, column, power, weights, length, on_error))

    def map(self, fn: Callable[..., Any], batched: bool = False, random: bool = False) -> Dataset:
        """Applies a function to each row as it is read.

        The function receives decoded values, in the format that `with_format` set before this call.
        A loader calls it from several threads at once, so it must be thread-safe.

        Args:
            fn: A function that takes a row as a dict, and returns a dict of fields to add or
                replace. To remove a field, `pop` it from the argument.
            batched: Whether `fn` takes a dict of columns, and returns columns of the same length.
            random: Whether to call `fn(sample, rng)`, where `rng` is a NumPy generator. In a
                loader, it is seeded from the seed, the epoch and the sample's position, so runs are
                reproducible.

        Returns:
            A dataset of the transformed rows. The results are not cached.

        Raises:
            ValueError: If `fn` is not callable.

        Example:
            >>> stoker.open({"x": [1, 2, 3]}).map(lambda row: {"y": row["x"] * 2})["y"]
            array([2, 4, 6])
        """
        _check_function("map", fn)
        return self._with_node(Map(self._node, fn, batched, random, self._formatter))

    def mixup(
        self,
        image: str,
        label: str,
        *,
        alpha: float = 0.8,
        cutmix: float = 1.0,
        smoothing: float = 0.1,
        num_classes: int | None = None,
        p: float = 1.0,
        switch: float = 0.5,
        mode: Literal["batch", "pair"] = "batch",
    ) -> Dataset:
        """Mixes the samples of each batch in pairs, by mixup or cutmix, as timm's `Mixup` does.

        Mixup blends two pictures, and cutmix swaps a box between them. The labels become float32
        probabilities, mixed in the same proportion. The first sample is paired with the last, and
        so on inwards. A filler, a replacement for a bad row and the middle one of an odd number
        are not mixed. A row with a null picture or without a valid label is a bad sample.

        Args:
            image: The field of pictures, videos or other arrays, which have one shape in a batch.
            label: The field of class numbers, or of `num_classes` probabilities for each row.
            alpha: The share of a blend is drawn from Beta(alpha, alpha). 0 turns blending off.
            cutmix: The same for the area of the box. 0 turns cutmix off.
            smoothing: The share of each target that is spread evenly over all classes.
            num_classes: The number of classes. The default is that of the field's `ClassLabel`.
            p: The probability of mixing at all. The labels are smoothed in any case.
            switch: The probability of cutmix rather than a blend, if both are on.
            mode: "batch" draws once for each batch, and "pair" once for each pair.

        Returns:
            A dataset whose `label` has the shape (num_classes,). Its other fields are unchanged.

        Raises:
            KeyError: If a field does not exist.
            ValueError: If an option is invalid, the number of classes is unknown, or the dataset is
                already mixed.

        Example:
            >>> photos = stoker.open("photos").decode(image=stoker.Image(size=32))
            >>> batch = next(iter(stoker.Loader(photos.mixup("image", "label"), 4)))
            >>> batch["image"].shape, batch["label"].shape
            ((4, 32, 32, 3), (4, 2))
        """
        self._checked_names([image, label])
        options = MixupOptions(alpha, cutmix, smoothing, num_classes, p, switch, mode)
        return self._with_node(Mixup(self._node, image, label, options))

    def stack(
        self,
        name: str,
        columns: Iterable[str],
        dtype: Any = "float32",
        *,
        fill: float | None = None,
    ) -> Dataset:
        """Replaces several numeric columns with one row-major matrix.

        CSV files are parsed directly into the matrix. A row is a bad sample if one of its values
        does not fit `dtype`.

        Args:
            name: The name of the new field.
            columns: The fields to combine, in order. Each holds numbers, or arrays of one shape.
            dtype: The matrix's numeric dtype.
            fill: The number that replaces nulls. Without it, a row with a null is a bad sample.

        Returns:
            A dataset with the field `name` in place of `columns`.

        Raises:
            KeyError: If a column does not exist.
            ValueError: If a column is text, another field is called `name`, `dtype` is not numeric,
                or `fill` does not fit it.

        Example:
            >>> stoker.open({"a": [1, 2], "b": [0.5, None]}).stack("x", ["a", "b"], fill=0)["x"]
            array([[1. , 0.5],
                   [2. , 0. ]], dtype=float32)
        """
        return self._with_node(stack(self._node, name, self._checked_names(columns), dtype, fill))

    def build_index(self, *, jpeg: bool = True) -> Dataset:
        """Builds the JPEG seek index in one pass over the data, and stores it in the cache.

        The index makes crops faster to decode, and does not change any pixel. Any later
        `stoker.open` of the same files uses it automatically.

        Args:
            jpeg: Whether to build the JPEG seek index. If it is false, nothing is built.

        Returns:
            This dataset.

        Raises:
            ValueError: If the dataset has no image field.
            StorageError: If the files cannot be read, or the cache cannot be written.

        Example:
            >>> len(stoker.open("photos").build_index())
            8
        """
        if jpeg:
            build_seek_indexes(self._node)
        return self

    def tokenize(
        self,
        tokenizer: Any,
        column: str | Sequence[str] = "text",
        *,
        prompt: str | None = None,
        template: str | os.PathLike[str] | None = None,
        tools: str | Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        backend: Literal["auto", "tokenizers", "fastokens"] = "auto",
    ) -> Dataset:
        """Replaces a column of text or of chats with "input_ids", as each row is read.

        Text gets the special tokens that the tokenizer's `encode` adds, and is never truncated or
        padded. A chat gets the tokenizer's template, and "labels" that are -100 outside the
        assistant's turns. A row that cannot be tokenized is a bad sample.

        Args:
            tokenizer: A name on the Hugging Face Hub, a folder, the path of a tokenizer.json, or a
                tokenizer of `tokenizers`, `transformers` or `tiktoken`.
            column: The field that holds text or lists of messages. With several fields, each
                one's name is the prefix of its results, as in "chosen_input_ids".
            prompt: A field that is put before each column, and whose labels are -100.
            template: A Jinja chat template, its path, or the name of one that the tokenizer has.
            tools: The field that holds each chat's tools, or a list of JSON schemas for all chats.
                The default is the field "tools", if there is one.
            variables: Further variables for the template, such as `{"enable_thinking": False}`.
            backend: The library that encodes. "auto" uses `fastokens` for the kinds of tokenizer on
                which it gives the same ids as `tokenizers`.

        Returns:
            A dataset with int32 lists in place of the fields that were read.

        Raises:
            KeyError: If a field does not exist.
            FileNotFoundError: If the tokenizer is not found.
            ValueError: If an option is invalid, or there are chats but no template.

        Example:
            >>> from tokenizers import Tokenizer, models, pre_tokenizers
            >>> words = Tokenizer(models.WordLevel({"red": 0, "fox": 1}))
            >>> words.pre_tokenizer = pre_tokenizers.Whitespace()
            >>> stoker.open({"text": ["red fox", "fox"]}).tokenize(words)[0]
            {'input_ids': array([0, 1], dtype=int32)}
        """
        columns = self._checked_names(column)
        self._checked_names([] if prompt is None else [prompt])
        loaded = load_tokenizer(tokenizer, backend)
        options = prompt, template, tools, variables
        return self._with_node(tokenize(self._node, loaded, columns, *options))

    def pack(
        self,
        column: Columns,
        length: int,
        *,
        method: Method | None = None,
        overlong: Overlong | None = None,
        overlap: int = 0,
        pad: Token = 0,
        separator: Token | None = None,
        keep: bool | str | Sequence[str] = False,
        size: Size = None,
        key: str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Dataset:
        """Joins sequences of tokens into rows of exactly `length` tokens.

        Three fields are added. "position_ids" counts from 0 in each original row's segment,
        "segment_ids" numbers the segments from 1, and "mask" is false in padding. A field called
        "labels" is packed along with "input_ids", and is -100 in padding and at the start of each
        segment. Other fields are dropped, unless they are kept. Every row is measured once, and
        the lengths are cached until the files change.

        Args:
            column: A field that holds lists of numbers or of arrays, or a list of such fields with
                equal lengths in each row. A dict such as `{"input_ids": ["chosen", "rejected"]}`
                makes one field from several, which become consecutive segments of the same pack.
                None packs no tokens, and only groups the samples by `size`.
            length: The number of tokens in a pack.
            method: "concat" joins all rows and cuts the result every `length` tokens. "best_fit"
                keeps rows whole, and puts each one into the fullest pack that has room. The
                default is "concat", or "best_fit" with `keep`, `size` or a dict of fields.
            overlong: What to do with a row that is longer than a pack: "error", "split", "truncate"
                or "drop". The default is "split" for "concat", and "error" for "best_fit".
            overlap: With 1, a pack's last token is also the first of the pack that continues it, so
                that `tokens[:, :-1]` and `tokens[:, 1:]` lose no target.
            pad: The padding value, or a dict of values by field. The dtype is widened if necessary.
            separator: A token to add after each row that does not end in it, or a dict by field.
            keep: Other fields to keep, or True for all. Each becomes a list with one value for each
                of the pack's samples. They may be decoded randomly.
            size: The room that a sample needs, if its tokens should not be counted: the name of a
                field, or a function of a row. Both see the row as it is before any `map`, and a
                picture is not decoded, but has a `width` and a `height`.
            key: A name under which to cache lengths that depend on your own code or on data in
                memory. Without it, those are measured at every call. Change it whenever the code
                changes.
            on_error: "raise" stops at a bad row during measuring, and "skip" leaves such rows out.

        Returns:
            A dataset of packs. A loader with `shuffle=True` fills them with other rows in each
            epoch, and their number stays the same.

        Raises:
            DataError: If a row is bad or too long, unless `on_error` or `overlong` handles it.
            ValueError: If an option is invalid, a field does not hold tokens, the tokens come from
                a random `map` or feature, or the lengths cached under `key` are stale.

        Example:
            >>> packs = stoker.open({"ids": [[1, 2, 3], [4, 5, 6, 7], [8, 9]]}).pack("ids", 5)
            >>> packs["ids"].tolist()
            [[1, 2, 3, 4, 5], [6, 7, 8, 9, 0]]
            >>> packs["segment_ids"].tolist()
            [[1, 1, 1, 2, 2], [1, 1, 2, 2, 0]]
        """
        if has_mixup(self._node):
            raise OptionError("mixup works on the batches of a loader, so pack cannot follow it.")
        if has_balance(self._node):
            raise OptionError(
                "pack plans its rows once, so it cannot follow balance. Pack each class, and mix "
                "the packs with stoker.blend."
            )
        options = PackOptions.checked(
            self._node,
            column,
            length,
            method=method,
            overlong=overlong,
            overlap=overlap,
            pad=pad,
            separator=separator,
            keep=keep,
            size=size,
            key=key,
            on_error=on_error,
        )
        if options.whole:
            return self._with_node(sample_pack(self._node, options))
        if (packs := text_pack(self._node, options)) is not None:  # `or` would count the packs.
            return self._with_node(packs)
        if (windows := flat_pack(self._node, options)) is not None:
            return self._with_node(windows)
        check_rows_are_documents(self._node, options.inputs)
        return self._with_node(counted_pack(self._node, options))

    def bucket(
        self, column: str, *, window: int = 8192, group: int | None = None, key: str | None = None
    ) -> Dataset:
        """Makes a loader put rows of similar length in the same batch, to reduce padding.

        The loader cuts each epoch into windows, and sorts each window by length. The rows
        themselves, and `data[i]`, stay the same. This call measures every row once, and caches the
        lengths.

        Args:
            column: The field to sort by. Lists, text and bytes are sorted by length, arrays by
                size, and numbers by value.
            window: The number of rows that are sorted together. A larger window gives less padding.
            group: With `shuffle=True`, groups of this many sorted rows are shuffled within a
                window. Set it to the total batch size over all ranks.
            key: A name under which to cache lengths that depend on your own code or on data in
                memory, as for `pack`.

        Returns:
            A dataset with the same rows.

        Raises:
            KeyError: If the field does not exist.
            ValueError: If an option is invalid, the values have no length, the rows come from a
                random `map`, or the lengths cached under `key` are stale.

        Example:
            >>> words = stoker.open({"word": ["a", "dddd", "bb", "ccc"]}).bucket("word")
            >>> [batch["word"] for batch in stoker.Loader(words, 2)]
            [['dddd', 'ccc'], ['bb', 'a']]
        """
        self._checked_names([column])
        return self._with_node(bucket(self._node, column, window, group, key))

    def with_format(self, type: str | None = "numpy", **tensor_kwargs: Any) -> Dataset:
        """Chooses the array library in which values are returned.

        torch and JAX convert integers and floats to their usual dtypes, and torch puts an image's
        channels first. Strings, bytes and None are never converted.

        "transformers" gives torch batches that are the arguments of a Hugging Face causal model,
        made from `input_ids` and any `labels`. `model(**batch)` then attends only within each
        document of a pack, and learns nothing from padding or fillers.

        Args:
            type: "numpy", "torch", "jax" or "transformers". None means "numpy".
            **tensor_kwargs: The format's options, such as `dtype`, `device` and `keep_dtypes`.

        Returns:
            A dataset with the same rows, in that format.

        Raises:
            ValueError: If the format or an option is unknown.
            ImportError: If the library is not installed.

        Example:
            >>> stoker.open({"x": [1, 2]}).with_format("torch")["x"]
            tensor([1, 2])
        """
        return Dataset(self._node, tensors.formatter(type or "numpy", tensor_kwargs))

    def config(self) -> dict[str, Any]:
        """Describes the dataset as JSON data, for an experiment log.

        The result contains no credentials, and functions appear by name only.

        Returns:
            A dict with the keys "version", "rows", "features", "tensors", "source" (the format, the
            paths and every option) and "views" (the operations that were applied, in order).

        Example:
            >>> config = stoker.open("photos").select_columns("label").config()
            >>> config["source"]["format"], config["views"]
            ('images', [{'view': 'select_columns', 'names': ['label']}])
        """
        return {
            "version": CONFIG_VERSION,
            "rows": len(self),
            "features": to_json_data(self._node.features),
            "tensors": {"format": self._formatter.name, **fields_to_json_data(self._formatter)},
            **self._node.config(),
        }

    def __repr__(self) -> str:
        fields = "".join(
            f"\n    {name}: {feature!r}" for name, feature in self._node.features.items()
        )
        if self._node.opaque:  # Printing a dataset must not run the user's function.
            fields += "\n    and any fields that map adds, which `features` lists"
        # Packs of raw text are not counted just to be printed.
        rows = f"{len(self):,} rows" if self._node.as_stream() is None else "packs of raw text"
        return printable(f"Dataset of {rows}, as {self._formatter.name}:{fields}")

    def _repr_html_(self) -> str:
        """Returns the HTML for notebooks, which shows the fields and the first few rows."""
        from stoker.dataset.samples import samples_of
        from stoker.preview import html

        node = self._node.as_stream() or self._node
        rows = np.arange(min(len(node), _NOTEBOOK_ROWS))
        return html.fragment(repr(self), list(samples_of(node, Request(rows, scan_keys(rows)))))


def _check_function(method: str, fn: object) -> None:
    if not callable(fn):
        raise OptionError(f"{method} takes a function of a dict of fields, not {fn!r}.")


def _check_rows_can_be_fixed(node: Node, operation: str) -> None:
    """Raises if the unshuffled rows are only some of those that a loader would read."""
    if has_balance(node):
        raise OptionError(
            f"{operation} would fix the rows of one balanced epoch, which repeats some rows and "
            f"leaves others out. Call {operation} before balance."
        )
    check_fully_drawn(node, operation)


def _packs_in(node: Node) -> list[Pack]:
    if isinstance(node, Pack):
        return [node]
    return [pack for child in node.children for pack in _packs_in(child)]
