"""W1 from a real S3 server on loopback, with nothing downloaded before an epoch starts.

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
def serving(work):
    sys.path.insert(0, str(ROOT / "tests"))
    from servers import s3

    with s3.running() as server, contextlib.ExitStack() as stack:
        url, places = server.upload(work / "tar"), {}
        for latency in LATENCIES:
            proxy = stack.enter_context(s3.Bucket(server))
            proxy.latency = latency / 1000
            sign = s3.Server(proxy.server_port, server.kind).signed
            shards = [sign(f"{url}/{path.name}") for path in sorted((work / "tar").iterdir())]
            places[latency] = {"url": url, "options": proxy.options, "signed": shards}
        (work / "s3.json").write_text(json.dumps(places))
        yield
        size = sum(path.stat().st_size for path in (work / "tar").iterdir())
        print(f"Served by {server.kind}. {RANKS} ranks download this many times the data:")
        for title, times in downloads(proxy, url, server.folder(), size):
            print(f"- {times:.3f} {title}")
        print()


def downloads(proxy, url, index_dir, size):
    rank = f"""if True:
        import sys, stoker
        data = stoker.open({url!r}, storage_options={proxy.options!r}, index_dir={index_dir!r})
        data = data.decode(jpg=stoker.Raw())
        loader = stoker.Loader(data, 50, shuffle=True, rank=int(sys.argv[1]), world_size={RANKS})
        loader.state_dict(), sum(1 for _ in loader)
    """
    for title, machines in (
        ("on one machine, building the index", 1),
        ("on a machine each, with that index in the bucket", RANKS),
    ):
        proxy.log.clear()
        with tempfile.TemporaryDirectory() as caches:
            jobs = [
                subprocess.Popen(
                    [sys.executable, "-c", rank, str(number)],
                    env=os.environ | {"STOKER_CACHE": f"{caches}/{number % machines}"},
                )
                for number in range(RANKS)
            ]
            assert [job.wait() for job in jobs] == [0] * RANKS
        yield title, proxy.downloaded / size


def place(work, latency):
    return json.loads((work / "s3.json").read_text())[str(latency)]


def ours(work, latency, forget):
    import stoker

    where = place(work, latency)
    image = stoker.Image(size=peers.SIZE, crop="random", flip=0.5)

    def make():
        data = stoker.open(where["url"], storage_options=where["options"])
        data = data.select_columns(["jpg", "cls"]).decode(jpg=image)
        return stoker.Loader(data, peers.BATCH, shuffle=True)

    loader = make()

    def epoch():
        for name in forget:  # Deleting is timed too.
            shutil.rmtree(f"{os.environ['STOKER_CACHE']}/{name}")
        return (len(batch["jpg"]) for batch in (make() if "indexes" in forget else loader))

    return epoch


def webdataset(work, latency):
    return peers.webdataset(work, place(work, latency)["signed"])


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
        "W1 from S3 with a cold cache; `unindexed` also lists and indexes the shards each epoch",
        "Images",
        images.prepare,
        {
            **at_each_latency("stoker", ours, "stoker", forget=["chunks-v2"]),
            **at_each_latency("unindexed", ours, "stoker", forget=["chunks-v2", "indexes"]),
            "stoker_cached": Contender(partial(ours, latency=30, forget=[]), "reference"),
            **at_each_latency("webdataset", webdataset, "peer"),
        },
        folder="w1",
        around=serving,
    )
]
