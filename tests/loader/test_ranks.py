"""Rank detection under each launcher and framework, and each rank's share of the cores."""

import copy
import os
import pickle
import subprocess
import sys
import types
from pathlib import Path

import pytest

import stoker
from stoker.loader import cores

from support import comparable, numbers, ranks, run_python

SRUN = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0"}


@pytest.fixture
def launch(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "MASTER_")):
            monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(*item) for item in variables.items()]


def rows(loader):
    return [row for batch in loader for row in batch.ids[batch.valid].tolist()]


@pytest.mark.parametrize(
    ("variables", "rank", "world_size"),
    [
        ({}, 0, 1),
        ({"RANK": "1", "WORLD_SIZE": "3"}, 1, 3),
        ({"RANK": "1", "WORLD_SIZE": "3", **SRUN}, 1, 3),
        ({"RANK": "-1", "WORLD_SIZE": "-1"}, 0, 1),
        ({"RANK": "", "WORLD_SIZE": ""}, 0, 1),
        ({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"}, 1, 2),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", **SRUN}, 1, 2),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, 1, 2),
        (SRUN, 2, 4),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, 0, 1),
        ({**SRUN, "SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"}, 0, 1),
        ({**SRUN, "SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}, 0, 1),
    ],
)
def test_launchers(launch, variables, rank, world_size):
    launch(variables)
    assert rows(stoker.Loader(numbers(24), 2)) == list(range(rank, 24, world_size))


def test_a_variable_that_is_not_a_number_is_named_in_the_error(launch):
    launch({"RANK": "first", "WORLD_SIZE": "2"})
    with pytest.raises(stoker.StokerError, match=r"RANK must be a whole number"):
        stoker.Loader(numbers(4), 1)


def test_a_loader_joins_a_job_that_forms_later_and_chooses_its_lanes_then(launch):
    data = numbers(600, block=10)
    early = stoker.Loader(data, 4, shuffle=True)
    alone = stoker.Loader(data, 4, world_size=1)
    early.set_epoch(2)
    assert len(early) == 150
    launch({"RANK": "1", "WORLD_SIZE": "3"})
    expected = ranks(data, 4, 3, shuffle=True)[1]
    expected.set_epoch(2)
    assert (len(early), len(alone)) == (50, 150)
    assert early.state_dict() == expected.state_dict()
    assert rows(early) == rows(expected)


def test_a_state_loaded_before_the_job_forms_keeps_its_lanes(launch):
    data = numbers(600, block=10)
    saved = stoker.Loader(data, 4, shuffle=True, lanes=5)
    next(iter(saved))
    loader = stoker.Loader(data, 4, shuffle=True)
    loader.load_state_dict(saved.state_dict())
    launch({"RANK": "1", "WORLD_SIZE": "3"})
    assert loader.state_dict() == saved.state_dict()


def test_jax_processes(monkeypatch):
    jax = types.SimpleNamespace(process_index=lambda: 1, process_count=lambda: 2)
    jax.distributed = types.SimpleNamespace(is_initialized=lambda: True)
    monkeypatch.setitem(sys.modules, "jax", jax)
    assert rows(stoker.Loader(numbers(6), 2)) == [1, 3, 5]


@pytest.mark.parametrize(("client", "expected"), [(None, [0, 1, 2, 3]), (object(), [1, 3])])
def test_a_jax_without_is_initialized(monkeypatch, client, expected):
    jax = types.SimpleNamespace(process_index=lambda: 1, process_count=lambda: 2)
    jax.distributed = types.SimpleNamespace()
    private = types.SimpleNamespace(global_state=types.SimpleNamespace(client=client))
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setitem(sys.modules, "jax._src.distributed", private)
    assert rows(stoker.Loader(numbers(4), 2)) == expected


@pytest.mark.parametrize(
    ("key", "sizes", "rank", "world_size"),
    [
        ("device_mesh", {"dp_replicate": 2, "dp_shard": 4}, 5, 8),
        ("device_mesh", {"dp_shard": 2, "cp": 2, "tp": 2}, 1, 2),
        ("ds_device_mesh", {"tp": 2}, 2, 4),
    ],
)
def test_the_rank_follows_the_device_mesh_of_accelerate(
    launch, monkeypatch, key, sizes, rank, world_size
):
    launch({"RANK": "5", "WORLD_SIZE": "8"})
    mesh = types.SimpleNamespace(mesh_dim_names=tuple(sizes), shape=tuple(sizes.values()))
    state = types.SimpleNamespace(_shared_state={key: mesh})
    module = types.SimpleNamespace(AcceleratorState=state)
    monkeypatch.setitem(sys.modules, "accelerate.state", module)
    assert rows(stoker.Loader(numbers(16), 2)) == list(range(rank, 16, world_size))
    assert rows(stoker.Loader(numbers(16), 2, rank=5, world_size=8)) == [5, 13]


@pytest.mark.parametrize("options", [{"process_group": -100}, {"process_group": 1, "rank": 0}])
def test_a_wrong_process_group_is_refused(options):
    with pytest.raises(stoker.StokerError, match="process_group"):
        stoker.Loader(numbers(4), 1, **options)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))]
)
def test_a_copy_of_a_running_loader_continues_from_its_position(clone):
    loader = stoker.Loader(numbers(20), 3, shuffle=True)
    running = iter(loader)
    next(running)
    assert comparable(list(clone(loader))) == comparable(list(running))


def test_dataloader_workers_split_their_ranks_share():
    printed = run_python(
        """
        import os, torch, stoker
        from support import numbers

        class Batches(torch.utils.data.IterableDataset):
            def __init__(self, make):
                self.make = make
            def __iter__(self):
                return (batch.ids[batch.valid].tolist() for batch in self.make())

        def rows(make):
            options = {"num_workers": 2, "multiprocessing_context": "fork"}
            workers = torch.utils.data.DataLoader(Batches(make), None, **options)
            return sorted(row for batch in workers for row in batch)

        os.environ.update(RANK="1", WORLD_SIZE="3")
        data = numbers(25)
        outside = stoker.Loader(data, 2, rank=1, world_size=3)
        me = lambda: torch.utils.data.get_worker_info().id
        print(rows(lambda: outside) == rows(lambda: stoker.Loader(data, 2)) == [*range(1, 25, 3)])
        print(rows(lambda: stoker.Loader(data, 2, rank=me(), world_size=2)) == [*range(25)])
    """,
        cwd=Path(__file__).parents[1],
    )
    assert printed.split() == ["True", "True"]


@pytest.mark.parametrize(
    ("variables", "own_cores", "files", "threads"),
    [
        ({}, 64, {}, 64),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, {}, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, 8, {}, 8),
        ({"LOCAL_WORLD_SIZE": "128"}, 64, {}, 1),
        ({"LOCAL_WORLD_SIZE": "4"}, 64, {"cpu.max": "1200000 100000"}, 3),
        ({}, 64, {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ({}, 64, {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "10"}, 5),
        ({}, 64, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "10"}, 64),
        ({**SRUN, "SLURM_STEP_TASKS_PER_NODE": "1(x2),2", "SLURM_NODEID": "2"}, 64, {}, 32),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_TASKS_PER_NODE": "4"}, 64, {}, 64),
        ({"PMI_RANK": "1", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"}, 64, {}, 16),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, 64, {}, 32),
    ],
)
def test_cores_are_shared(launch, monkeypatch, tmp_path, variables, own_cores, files, threads):
    launch(variables)
    for name, text in {"groups": "2:cpu,cpuacct:/docker/a\n0::/pod/job", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_PROC_CGROUP", tmp_path / "groups")
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_affinity", lambda pid: set(range(64 if pid else own_cores)))
    assert cores.default_threads() == threads


@pytest.mark.parametrize(
    ("masks", "own_cores", "threads"),
    [
        (["0xFFF", "0xFFF000", "0xFFF000000", "0xFFF000000000"], 12, 12),
        (["0xFFFFFFFFFFFF"], 48, 12),
        (["0x00FF", "0xFF00", "0x00FF", "0xFF00"], 8, 4),
    ],
)
def test_slurm_cpu_masks_set_the_number_of_threads(launch, monkeypatch, masks, own_cores, threads):
    binding = {"SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": ",".join(masks)}
    launch(SRUN | binding | {"SLURM_STEP_TASKS_PER_NODE": "4"})
    monkeypatch.setattr(cores, "_cgroup_quotas", list)
    monkeypatch.setattr(cores, "_affinity", lambda pid: set(range(own_cores)))
    assert cores.default_threads() == threads


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("wrappers", [0, 2])
@pytest.mark.parametrize(
    "variables",
    [
        {**SRUN, "SLURM_STEP_TASKS_PER_NODE": "4"},
        {"PMI_RANK": "1", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"},
    ],
)
def test_wrappers_between_the_launcher_and_a_pinned_rank(launch, variables, wrappers):
    """This process is the launcher and has 48 cores. Its descendants are pinned to 12."""
    code = """if True:
        import sys
        from stoker.loader import cores

        cores._cgroup_quotas = list
        cores._affinity = lambda pid: set(range(48 if pid == int(sys.argv[1]) else 12))
        print(cores.default_threads())
    """
    wrapper = ["sh", "-c", '"$@"; exit', "wrapper"]
    command = [*wrapper * wrappers, sys.executable, "-c", code, str(os.getpid())]
    assert int(subprocess.check_output(command, env=os.environ | variables)) == 12
