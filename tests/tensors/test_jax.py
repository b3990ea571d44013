"""The JAX format: dtypes, options, and batches that are sharded across processes."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import stoker

from support import comparable


def test_stored_dtypes_are_kept_where_jax_has_them():
    data = stoker.open({"a": np.ones(1, np.uint8), "b": [2], "c": [0.5], "s": ["x"]})
    batch = data.with_format("jax", device="cpu")[:]
    assert isinstance(batch["a"], jax.Array)
    assert comparable(batch) == {
        "a": ("uint8", (1,), [1]),
        "b": ("int32", (1,), [2]),
        "c": ("float32", (1,), [0.5]),
        "s": ["x"],
    }
    assert data.with_format("jax", dtype=jax.numpy.bfloat16)["c"].dtype == jax.numpy.bfloat16


@pytest.mark.parametrize("options", [{}, {"dtype": "int64"}])
def test_integer_overflow_is_an_error(options):
    with pytest.raises(stoker.DataError, match=r"does not fit int32.*jax_enable_x64"):
        stoker.open({"x": [2**40]}).with_format("jax", **options)[0]


@pytest.mark.parametrize("options", [{"dtype": "half float"}, {"device": "cpu:99"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(stoker.errors.OptionError, match=f"{next(iter(options))}="):
        stoker.open({"x": [1]}).with_format("jax", **options)[0]


RANK_SCRIPT = """
import sys
import jax, numpy as np, pytest, stoker
from jax.sharding import Mesh, NamedSharding, PartitionSpec

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
# The test needs no collectives, and Gloo would listen on the address of the host name.
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = Mesh(np.array(jax.devices()), ["rows"])
split, copied = (NamedSharding(mesh, spec) for spec in (PartitionSpec("rows"), PartitionSpec()))
table = stoker.open({"x": np.arange(16), "t": [[1] * (n % 3) for n in range(16)]})
table = table.with_format("jax")
data = table.decode(t=stoker.Sequence(layout="padded", length=3))

steps = 0
for steps, batch in enumerate(stoker.Loader(data, 4, last="drop", device=split), 1):
    assert batch["x"].sharding == split and batch["t"]["values"].shape == (8, 3)
    shards = [(s.index[0].start, s.data.tolist()) for s in batch["x"].addressable_shards]
    assert shards == [(4 * rank + n, batch.ids[n : n + 2].tolist()) for n in (0, 2)]
assert steps == 2

whole = next(iter(stoker.Loader(data, 8, rank=0, world_size=1, device=split)))["x"]
assert whole.shape == (8,)
assert all(s.data.tolist() == [*range(8)[s.index[0]]] for s in whole.addressable_shards)

for wrong, options, message in [
    (data, {"last": "short"}, "last="),
    (data, {"on_error": "skip"}, "on_error="),
    (data, {"device": copied}, "divide the rows"),
    (table, {}, "Field 't'"),
    (table.decode(t=stoker.Sequence(layout="padded")), {}, "varying shape"),
]:
    with pytest.raises(stoker.errors.OptionError, match=message):
        list(stoker.Loader(wrong, 4, **{"last": "pad", "device": split, **options}))
"""


@pytest.mark.skipif(not hasattr(jax.config, "jax_num_cpu_devices"), reason="needs a newer JAX")
def test_ranks_share_a_global_batch():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: os.environ[name] for name in ("PATH", "STOKER_CACHE")}
    environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-c", RANK_SCRIPT, address]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
