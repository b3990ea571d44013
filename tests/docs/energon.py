from pathlib import Path

from prepared import CAPTIONS, captioned, prepare

PAGE = Path(__file__).parents[2] / "docs" / "formats" / "energon.md"


def set_up(folder, monkeypatch):
    for name in ("coco", "laion"):
        shards = {"0.tar": captioned(range(16)), "1.tar": captioned(range(16, 20))}
        config = CAPTIONS | {"subflavors": {"source": name}}
        prepare(folder / name, shards, config, {"train": ["0.tar"], "val": ["1.tar"]})
    (folder / "mix.yaml").write_text(PAGE.read_text().split("```yaml\n")[1].split("```")[0])
    yield
