"""`config()` of tables that hold files prints what release 0.1.0 printed."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

import stoker

FILE = {"bytes": b"a", "path": "a"}


def resolver(root):
    return {"type": "Home", "store": {"type": "LocalStore"}, "roots": [root]}


def file_struct(root):
    fields = {"bytes": {"type": "Raw"}, "path": {"type": "Text"}}
    return {"type": "FileStruct", "fields": fields, "records": True, "home": resolver(root)}


def test_an_undeclared_file_column(tmp_path):
    table = pa.table({"x": [FILE], "many": [[FILE]]})
    pq.write_table(table, tmp_path / "a.parquet")
    data, root = stoker.open(tmp_path / "a.parquet"), f"{tmp_path}/"
    assert data.config()["features"]["x"] == file_struct(root)
    assert data.config()["features"]["many"]["feature"] == file_struct(root)
    assert stoker.open(table).config()["features"]["x"] == file_struct("")
    decoded = {"type": "_Content", "feature": {"type": "Text"}, "home": resolver(root)}
    config = data.decode(x=stoker.Text()).config()
    assert config["features"]["x"] == decoded
    assert config["views"] == [{"view": "decode", "features": {"x": decoded}}]


def test_a_hugging_face_image_column(tmp_path):
    metadata = {"huggingface": json.dumps({"info": {"features": {"x": {"_type": "Image"}}}})}
    pq.write_table(pa.table({"x": [FILE]}, metadata=metadata), tmp_path / "a.parquet")
    config = stoker.open(tmp_path / "a.parquet").config()
    assert config["views"] == []
    assert config["features"]["x"] == {
        "type": "Image",
        **dict.fromkeys(["mode", "size", "resize", "crop", "dtype", "mean", "std"]),
        "flip": 0.0,
        "decoder": "auto",
        "orient": True,
        "dct_scaling": True,
        "max_pixels": 268435456,
        "return_crop": False,
    }
