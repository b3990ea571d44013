"""Writes Lhotse's cut manifests, without Lhotse."""

import gzip
import json


def source(path, channels=(0,), type="file"):
    return {"type": type, "channels": list(channels), "source": str(path)}


def cut(id, start, duration, sources, channel=0, rate=16000, supervisions=(), transforms=()):
    recording = {"id": "talk", "sources": sources, "sampling_rate": rate}
    if transforms:
        recording["transforms"] = [{"name": name, "kwargs": kwargs} for name, kwargs in transforms]
    return {
        "id": id,
        "start": start,
        "duration": duration,
        "channel": channel,
        "supervisions": [{"id": id, "start": 0, "duration": duration, **s} for s in supervisions],
        "recording": recording,
        "type": "MultiCut" if isinstance(channel, list) else "MonoCut",
    }


def write_cuts(path, cuts):
    text = "".join(json.dumps(cut) + "\n" for cut in cuts).encode()
    path.write_bytes(gzip.compress(text, mtime=0) if path.suffix == ".gz" else text)
    return path
