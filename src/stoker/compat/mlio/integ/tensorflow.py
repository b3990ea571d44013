"""Tensors and readers for TensorFlow."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stoker.compat.mlio.integ.numpy import to_numpy
from stoker.compat.mlio.reader import DataReader
from stoker.compat.mlio.tensors import CooTensor, DenseTensor, coordinates


def to_tf(tensor: DenseTensor | CooTensor) -> Any:
    """Returns a copy of a tensor as a `tf.Tensor`, or as a `tf.SparseTensor` if it is sparse.

    Args:
        tensor: A dense or sparse tensor.
    """
    if not isinstance(tensor, CooTensor):
        return tf.convert_to_tensor(to_numpy(tensor))
    indices = np.column_stack(coordinates(tensor)).astype(np.int64)
    return tf.sparse.reorder(tf.SparseTensor(indices, np.array(tensor.data), tensor.shape))


def make_tf_dataset(data_reader: DataReader, features: Sequence[str], dtypes: Sequence[Any]) -> Any:
    """Returns a `tf.data.Dataset` that yields a dict of tensors for each example.

    Args:
        data_reader: The reader. It is reset whenever an iteration reaches its end.
        features: The names of the tensors to include.
        dtypes: The TensorFlow dtype to which each of `features` is cast.
    """
    schema = data_reader.read_schema()
    attributes = {item.name: item for item in schema.attributes} if schema else {}
    signature = {}
    for name, dtype in zip(features, dtypes, strict=True):
        attribute = attributes.get(name)
        spec = tf.SparseTensorSpec if attribute and attribute.sparse else tf.TensorSpec
        signature[name] = spec(attribute and (None, *attribute.shape[1:]), dtype)

    def examples() -> Iterator[dict[str, Any]]:
        for example in data_reader:
            yield {n: tf.cast(to_tf(example[n]), spec.dtype) for n, spec in signature.items()}
        data_reader.reset()

    return tf.data.Dataset.from_generator(examples, output_signature=signature)
