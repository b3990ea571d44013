"""The `imagenet` workload from a real S3 server on loopback, with no data cached before an epoch.

The server and the proxy that adds latency share the cores with the contender.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks import image_peers as peers
from benchmarks import images
from benchmarks.harness import ROOT, Contender, Workload

LATENCIES = (0, 30)
RANKS = 4


@contextlib.contextmanager
def s3_server(work):
    sys.path.insert(0, str(ROOT / "tests"))
    from servers import s3

    with s3.running() as server, contextlib.ExitStack() as stack:
        url, endpoints = server.upload(work / "tar"), {}
        for latency in LATENCIES:
            proxy = stack.enter_context(s3.Bucket(server))
            proxy.latency = latency / 1000
            sign = s3.Server(proxy.server_port, server.kind).signed
            shards = [sign(f"{url}/{path.name}") for path in sorted((work / "tar").iterdir())]
            endpoints[latency] = {"url": url, "options": proxy.options, "signed": shards}
        (work / "s3.json").write_text(json.dumps(endpoints))
        yield
        size = sum(path.stat().st_size for path in (work / "tar").iterdir())
        print(f"Served by {server.kind}. Bytes downloaded, as a multiple of the data's size:")
        for title, multiple in downloads(proxy, url, server.folder(), size):
            print(f"- {multiple:.3f} {title}")
        print()


def downloads(proxy, url, index_dir, size):
    """Yields the bytes that each stage of a job downloads, as a multiple of `size`.

    The first `state_dict()` reads up to 64 MiB for the data's fingerprint, which is then stored
    with the index. That is a one-time cost, so it is counted as a stage of its own.
    """
    setup = f"""if True:
        import sys, stoker
        data = stoker.open({url!r}, storage_options={proxy.options!r}, index_dir={index_dir!r})
        data = data.decode(jpg=stoker.Raw())
        loader = stoker.Loader(data, 50, shuffle=True, rank=int(sys.argv[1]), world_size={RANKS})
        """
    epoch, save = "sum(1 for _ in loader)", "loader.state_dict()"
    for title, ranks, machines, work in (
        (f"for {RANKS} ranks on one machine, building the index", RANKS, 1, epoch),
        ("for the fingerprint, once", 1, 1, save),
        (f"for {RANKS} machines, with both in the bucket", RANKS, RANKS, f"{save}, {epoch}"),
    ):
        proxy.log.clear()
        with tempfile.TemporaryDirectory() as caches:
            jobs = [
                subprocess.Popen(
                    [sys.executable, "-c", setup + work, str(rank)],
                    env=os.environ | {"STOKER_CACHE": f"{caches}/{rank % machines}"},
                )
                for rank in range(ranks)
            ]
            assert [job.wait() for job in jobs] == [0] * ranks
        yield title, proxy.downloaded / size


def endpoint(work, latency):
    return json.loads((work / "s3.json").read_text())[str(latency)]


def stoker_loader(work, latency, cleared):
    import stoker

    source = endpoint(work, latency)
    image = stoker.Image(size=peers.SIZE, crop="random", flip=0.5)

    def make_loader():
        data = stoker.open(source["url"], storage_options=source["options"])
        data = data.select_columns(["jpg", "cls"]).decode(jpg=image)
        return stoker.Loader(data, peers.BATCH, shuffle=True)

    loader = make_loader()

    def epoch():
        for name in cleared:  # Deleting is timed too.
            shutil.rmtree(f"{os.environ['STOKER_CACHE']}/{name}")
        return (len(batch["jpg"]) for batch in (make_loader() if "indexes" in cleared else loader))

    return epoch


def webdataset(work, latency):
    return peers.webdataset(work, endpoint(work, latency)["signed"])


def at_each_latency(name, build, role, **options):
    return {
        f"{name}_{latency}ms": Contender(
            partial(build, latency=latency, **options),
            role if latency or role == "peer" else "reference",
        )
        for latency in LATENCIES
    }


WORKLOADS = [
    Workload(
        "s3",
        "imagenet from S3 with a cold cache; `unindexed` also lists and indexes in each epoch",
        "Images",
        images.prepare,
        {
            **at_each_latency("stoker", stoker_loader, "stoker", cleared=["chunks-v2"]),
            **at_each_latency(
                "unindexed", stoker_loader, "stoker", cleared=["chunks-v2", "indexes"]
            ),
            "stoker_cached": Contender(partial(stoker_loader, latency=30, cleared=[]), "reference"),
            **at_each_latency("webdataset", webdataset, "peer"),
        },
        folder="imagenet",
        context=s3_server,
    )
]
