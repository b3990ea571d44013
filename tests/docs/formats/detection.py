from detection_files import coco_files, write_files, yolo_files


def set_up(folder, monkeypatch):
    write_files(folder / "coco", coco_files())
    write_files(folder / "pets", yolo_files(task="polygons"))
    yield
