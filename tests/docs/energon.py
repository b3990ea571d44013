from prepared import CAPTIONS, captioned, metadataset, prepare


def setting(folder, monkeypatch):
    for name in ("coco", "laion"):
        shards = {"0.tar": captioned(range(16)), "1.tar": captioned(range(16, 20))}
        config = CAPTIONS | {"subflavors": {"source": name}}
        prepare(folder / name, shards, config, {"train": ["0.tar"], "val": ["1.tar"]})
    entries = [{"path": "./coco", "weight": 3}, {"path": "./laion", "weight": 1}]
    metadataset(folder / "mix.yaml", train={"blend": entries})
    yield
