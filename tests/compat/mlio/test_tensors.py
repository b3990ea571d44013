import array
import pickle
import subprocess
import sys

import numpy as np
import pytest

from stoker.compat import mlio
from stoker.compat.mlio.integ import numpy as for_numpy
from stoker.compat.mlio.integ import scipy as for_scipy

from mlio_support import params
from support import TF_PYTHON


@pytest.fixture
def example():
    return mlio.CsvReader(params("n,s\n1,a\n2,b\n")).read_example()


def test_examples_are_indexed_by_name_or_position(example):
    assert len(example) == 2 and example["s"] is example[1] is [*example][1]
    assert ["s" in example, "t" in example, 1 in example, 2 in example] == [True, False] * 2
    with pytest.raises(KeyError):
        example["t"]
    with pytest.raises(IndexError):
        example[2]
    assert pickle.loads(pickle.dumps(example))["n"].data_type is mlio.DataType.INT64


def test_a_dense_tensor_is_a_buffer(example):
    tensor = example["n"]
    assert type(tensor) is mlio.DenseTensor and isinstance(tensor, mlio.Tensor)
    assert (tensor.shape, tensor.strides) == ((2, 1), (1, 1))
    assert memoryview(tensor).tolist() == [[1], [2]]
    assert memoryview(tensor.data).tolist() == [1, 2]
    assert tensor.data.device == mlio.Device(mlio.DeviceKind.cpu, 0)
    assert np.shares_memory(np.array(tensor, copy=False), tensor)
    for result in (np.array(tensor), tensor + 1, np.hstack([tensor, tensor])):
        assert type(result) is np.ndarray


def test_tensors_from_buffers():
    data = array.array("f", range(6))
    copied, shared = (mlio.DenseTensor([2, 3], data, copy=copy) for copy in (True, False))
    data[0] = 9
    assert (copied[0, 0], shared[0, 0], shared.data_type) == (0, 9, mlio.DataType.FLOAT32)
    strided = mlio.DenseTensor([2, 3], bytes(range(6)), strides=[-1, 2])
    assert strided.tolist() == [[1, 3, 5], [0, 2, 4]] and strided.strides == (-1, 2)
    with pytest.raises(ValueError):
        mlio.DenseTensor([7], data)
    with pytest.raises(ValueError):
        mlio.CooTensor([7], data, [[0]])


def test_numpy_and_scipy():
    source = np.arange(6, dtype=np.int16).reshape(2, 3).T
    for wrap, unwrap, shares in (
        (for_numpy.as_tensor, for_numpy.as_numpy, True),
        (for_numpy.to_tensor, for_numpy.as_numpy, False),
        (for_numpy.as_tensor, for_numpy.to_numpy, False),
    ):
        round_trip = unwrap(wrap(source))
        assert np.array_equal(round_trip, source) and np.shares_memory(round_trip, source) == shares
    row = mlio.CooTensor([3], [5.0], [[2]])
    again = for_scipy.to_tensor(for_scipy.to_coo_matrix(row))
    assert for_scipy.to_coo_matrix(again).toarray().tolist() == [[0, 0, 5]]
    with pytest.raises(ValueError):
        for_numpy.as_numpy(row)


def test_pandas(example):
    from stoker.compat.mlio.integ.pandas import to_pandas

    assert to_pandas(example).to_dict("list") == {"n": [1, 2], "s": ["a", "b"]}


def test_torch_and_dlpack_share_memory(example):
    import torch

    from stoker.compat.mlio.integ.dlpack import as_dlpack
    from stoker.compat.mlio.integ.torch import as_torch

    as_torch(example["n"])[0] = 7
    torch.from_dlpack(as_dlpack(example["n"]))[1] = 8
    assert example["n"].tolist() == [[7], [8]]


@pytest.mark.peer
def test_tensorflow():
    code = """
import sys
import tensorflow as tf

sys.path += sys.argv[1:]  # Stoker is not installed beside TensorFlow.
from stoker.compat import mlio
from stoker.compat.mlio.integ.tensorflow import make_tf_dataset, to_tf

store = mlio.InMemoryStore(b"n,s\\n1,a\\n2,b\\n3,c\\n")
reader = mlio.CsvReader(mlio.DataReaderParams([store], 2))
dataset = make_tf_dataset(reader, ["n", "s"], [tf.float32, tf.string]).repeat(2)
found = [(one["n"].numpy().tolist(), one["s"].numpy().tolist()) for one in dataset]
assert found == [([[1], [2]], [[b"a"], [b"b"]]), ([[3]], [[b"c"]])] * 2, found
sparse = to_tf(mlio.CooTensor([1, 3], [5.0, 6.0], [[0, 0], [2, 0]]))
assert tf.sparse.to_dense(sparse).numpy().tolist() == [[6, 0, 5]]
"""
    subprocess.run([TF_PYTHON, "-c", code, *sys.path], check=True)
