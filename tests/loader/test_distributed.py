"""Real jobs of several processes."""

import subprocess
import sys

import pytest

from jobs import job_environment, run_job
from support import picture, write_tar

pytestmark = pytest.mark.peer

TRAIN = """
    import os, pathlib, signal, sys, torch, stoker
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    data = stoker.open("train-*.tar").decode(jpg=stoker.Image(size=8, crop="random"))
    loader = stoker.Loader(
        data.with_format("torch"), 2, shuffle=True, on_error=sys.argv[1], executor=sys.argv[2]
    )
    dist.init_process_group("gloo")
    model = torch.nn.Linear(3 * 8 * 8, 1)
    state = {"model": model, "loader": loader}
    if os.path.exists("checkpoint"):
        dcp.load(state, checkpoint_id="checkpoint")
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for step, batch in enumerate(loader):
        losses = parallel(batch["jpg"].flatten(1).float()).squeeze(1)
        (losses * torch.from_numpy(batch.valid)).sum().backward()
        report([dist.get_rank(), batch["cls"][batch.valid].tolist()])
        if dist.get_world_size() == 3 and step == 3:
            dcp.save(state, checkpoint_id="checkpoint")
            dist.barrier()
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()  # gloo can fail a rank whose peer leaves during the last collective.
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(("on_error", "executor"), [("skip", "threads"), ("replace", "processes")])
def test_killed_on_three_ranks_and_resumed_on_two(tmp_path, on_error, executor):
    bad = {0, 1, 2, 9, 17, 18, 30, 31, 44, 45, 46, 52}
    for shard, rows in enumerate([range(2), range(2, 42), range(42, 53)]):
        members = {}
        for row in rows:
            members[f"{row}.jpg"] = picture(row)[: 100 if row in bad else None]
            members[f"{row}.cls"] = b"%d" % row
        write_tar(tmp_path / f"train-{shard}.tar", members)
    first = run_job(tmp_path, TRAIN, on_error, executor, ranks=3, fails=True)
    second = run_job(tmp_path, TRAIN, on_error, executor, ranks=2)
    assert sorted(rank for rank, _ in first) == [0] * 4 + [1] * 4 + [2] * 4
    assert sorted(rank for rank, _ in second) == [0] * 8 + [1] * 8
    assert sorted(row for _, rows in first + second for row in rows) == sorted({*range(53)} - bad)


def test_tensor_parallel_ranks_share_their_batches(tmp_path):
    code = """
        import torch.distributed as dist, stoker
        from torch.distributed.device_mesh import init_device_mesh
        from support import numbers

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for group in (mesh["dp"], mesh.get_group("dp")):
            loader = stoker.Loader(numbers(8), 4, process_group=group)
            report([dist.get_rank(), next(iter(loader)).ids.tolist()])
        dist.destroy_process_group()
    """
    expected = [[rank, list(range(rank // 2, 8, 2))] for rank in range(4)]
    assert sorted(run_job(tmp_path, code, ranks=4)) == sorted(expected * 2)


def test_jax_processes():
    code = """if True:
        import os, sys, jax, stoker
        from support import numbers

        loader = stoker.Loader(numbers(6), 3)
        address = "127.0.0.1:" + os.environ["MASTER_PORT"]
        jax.distributed.initialize(
            address, 2, int(sys.argv[1]), coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        print(next(iter(loader)).ids.tolist())
    """
    environment = job_environment() | {
        "JAX_PLATFORMS": "cpu",
        "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo",
    }
    command = [sys.executable, "-c", code]
    processes = [
        subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    printed = [process.communicate(timeout=200)[0].splitlines()[-1] for process in processes]
    assert printed == ["[0, 2, 4]", "[1, 3, 5]"]


def test_ranks_whose_cache_sizes_give_different_lanes_are_refused(tmp_path):
    code = """
        import os, numpy as np, torch.distributed as dist, stoker
        from stoker import extend

        class Large(extend.Source):
            features, read = {"x": stoker.Value("int64")}, None
            __len__ = lambda self: 1000
            blocks = lambda self, fields: extend.Blocks(np.arange(1001), 10**8, 10**11)

        dist.init_process_group("gloo")
        if dist.get_rank():
            os.environ["STOKER_CACHE_SIZE"] = "2GB"
        try:
            stoker.Loader(stoker.open(Large()), 8, shuffle=True)
        except ValueError as error:
            report(str(error))
        dist.barrier()
        dist.destroy_process_group()
    """
    (message,) = run_job(tmp_path, code, ranks=2)
    assert "same STOKER_CACHE_SIZE" in message
