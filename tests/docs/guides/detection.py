from annotated import write_scenes
from detection_files import coco_files, write_files


def set_up(folder, monkeypatch):
    write_scenes(folder)
    write_files(folder / "coco", coco_files())
    yield
