"""python -m benchmarks.tar_index: times indexing 10 million samples, and resuming an epoch."""

import os
import tarfile
import tempfile
import time
from pathlib import Path

SHARDS, SAMPLES_PER_SHARD, KEY_BYTES = 1000, 10_000, 9


def write_shards(folder):
    """Writes one shard and links it under many names, each of which is indexed separately."""
    with tarfile.open(folder / "0.tar", "w") as tar:
        for key in range(SAMPLES_PER_SHARD):
            for extension in ("bin", "txt", "meta"):
                tar.addfile(tarfile.TarInfo(f"{key:0{KEY_BYTES}}.{extension}"))
    for shard in range(1, SHARDS):
        os.link(folder / "0.tar", folder / f"{shard}.tar")


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main():
    import stoker

    with tempfile.TemporaryDirectory() as shards, tempfile.TemporaryDirectory() as cache:
        os.environ["STOKER_CACHE"] = cache
        write_shards(Path(shards))
        data, building = timed(lambda: stoker.open(shards))
        data, opening = timed(lambda: stoker.open(shards))
        size = sum(path.stat().st_size for path in Path(cache).rglob("*") if path.is_file())
        print(f"{len(data):,} samples of 3 members: built in {building:.1f} s")
        print(f"opened from the cache in {opening * 1000:.0f} ms")
        print(f"{size / len(data) - KEY_BYTES:.1f} bytes per sample beyond its key")
        state = stoker.Loader(data, 256, shuffle=True).state_dict()

        def resume(position):
            loader = stoker.Loader(data, 256, prefetch=0)
            loader.load_state_dict(state | {"position": position})
            return next(iter(loader))

        for name, position in (("first", 0), ("last", len(data) - 256)):
            seconds = sorted(timed(lambda at=position: resume(at))[1] for _ in range(9))[4]
            print(f"resumed at the {name} step in {seconds * 1000:.1f} ms")


if __name__ == "__main__":
    main()
