"""Loaders beside real work on an NVIDIA GPU: training, a full memory, JAX and NCCL."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import stoker

from support import picture, run_python, write_tar

pytestmark = pytest.mark.gpu

NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    members = {}
    for row in range(64):
        size = 300 + 7 * row, 500 - 3 * row
        members[f"{row:02}.jpg"] = picture(row, size, subsampling=row % 3)
        members[f"{row:02}.cls"] = b"%d" % row
    return write_tar(tmp_path_factory.mktemp("shard") / "x.tar", members)


def crops(shard, count, format="torch", **options):
    image = stoker.Image(size=224, crop="random", flip=0.5, **options)
    data = stoker.open(shard).select_columns(["jpg", "cls"])
    return data.select([row % 64 for row in range(count)]).decode(jpg=image).with_format(format)


@pytest.mark.parametrize("normalize_on_device", [False, True])
@pytest.mark.parametrize("decoder", ["auto", "nvjpeg"])
def test_no_batch_changes_while_a_model_trains(shard, decoder, normalize_on_device):
    """Each batch is copied after its step, while the GPU is several steps behind the loop."""
    from torchvision.models import resnet18

    data = crops(shard, 2048, decoder=decoder, **NORMALIZATION)
    expected = [batch["jpg"].cpu() for batch in stoker.Loader(data, 64, threads=1, prefetch=0)]
    model, seen = resnet18().cuda(), []
    for batch in stoker.Loader(data, 64, device="cuda", normalize_on_device=normalize_on_device):
        torch.nn.functional.cross_entropy(model(batch["jpg"]), batch["cls"]).backward()
        torch.cuda._sleep(20_000_000)
        seen.append(batch["jpg"].clone())
    assert all(torch.equal(a.cpu(), b) for a, b in zip(seen, expected, strict=True))


@pytest.mark.parametrize("decoder", ["auto", "nvjpeg"])
def test_jax_receives_the_same_pictures(shard, decoder):
    import jax

    expected = list(stoker.Loader(crops(shard, 512, "numpy", decoder=decoder), 32))
    mesh = jax.make_mesh((1,), ("data",), devices=jax.devices("gpu")[:1])
    for device in ("gpu", jax.NamedSharding(mesh, jax.P("data"))):
        batches = list(stoker.Loader(crops(shard, 512, "jax", decoder=decoder), 32, device=device))
        for ours, theirs in zip(batches, expected, strict=True):
            assert [item.platform for item in ours["jpg"].devices()] == ["gpu"]
            assert np.array_equal(ours["jpg"], theirs["jpg"])


def test_a_cuda_graph_can_be_captured_during_a_loop(shard):
    data = crops(shard, 2048, decoder="nvjpeg")
    graph, totals = None, []
    for batch in stoker.Loader(data, 32, device="cuda"):
        if graph is None:
            graph, images = torch.cuda.CUDAGraph(), batch["jpg"].clone()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                total = images.sum()
        images.copy_(batch["jpg"])
        graph.replay()
        totals.append(int(total))
    assert totals == [int(batch["jpg"].sum()) for batch in stoker.Loader(data, 32)]


@pytest.mark.parametrize("first_use", [False, True])
def test_a_full_gpu_raises_and_never_changes_pixels(shard, first_use):
    """The GPU is filled and then freed in steps, before or after its decoders are created."""
    code = """
        import json, sys, zlib, torch, stoker

        image = stoker.Image(size=224, crop="random", decoder="nvjpeg")
        data = stoker.open(sys.argv[1]).decode(jpg=image).with_format("torch")

        def load():
            try:
                (batch,) = stoker.Loader(data, 64, device="cuda", on_error="skip")
            except Exception as error:
                return f"{type(error).__name__}: {error}"
            return zlib.crc32(batch["jpg"].cpu().numpy())

        torch.cuda.Stream()
        results = [] if sys.argv[2] == "True" else [load()]
        torch.cuda.empty_cache()
        for spare in (8, 32, 64, 128, 256, 512, 1024, 4096):
            size = torch.cuda.mem_get_info()[0] - (spare << 20)
            filler = torch.empty(size, dtype=torch.uint8, device="cuda")
            results.append(load())
            del filler
            torch.cuda.empty_cache()
        print(json.dumps([*results, load()]))
    """
    results = json.loads(run_python(code, shard, first_use).splitlines()[-1])
    print(*results, sep="\n")
    errors = [result for result in results if isinstance(result, str)]
    assert errors and all(error.startswith(("MemoryError", "OutOfMemoryError")) for error in errors)
    assert set(results) - set(errors) == {results[-1]}


def test_torchrun_with_nccl(shard, tmp_path):
    (script := tmp_path / "train.py").write_text("""
import sys, torch, stoker
import torch.distributed as dist

torch.cuda.set_device(0)
dist.init_process_group("nccl")
data = stoker.open(sys.argv[1]).decode(jpg=stoker.Image(size=8, mean=0.5, std=0.5))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(192, 1).cuda())
loader = stoker.Loader(data.with_format("torch"), 10, shuffle=True, device="cuda")
total = torch.zeros((), device="cuda")
for batch in loader:
    model(batch["jpg"].flatten(1)).sum().backward()
    total += batch["cls"].sum()
dist.all_reduce(total)
print(int(total))
dist.destroy_process_group()
""")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", script, shard]
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo"}
    result = subprocess.run(launch, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == str(sum(range(64)))
