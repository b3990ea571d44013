"""Folders with files that are not rows: tables with transaction logs, and leftovers of jobs."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.errors import OptionError, SourceNotFoundError

LOGS = {
    "a Delta Lake": ("_delta_log/00000000000000000000.json", "year=1"),
    "an Iceberg": ("metadata/00001-9a3f.metadata.json", "data/year=1"),
    "a Hudi": (".hoodie/hoodie.properties", "year=1"),
}


def write(folder, names):
    """Writes files that each hold one value, which is the file's position in `names`."""
    for number, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"x": [number]}), path)
        else:
            path.write_text(f"{number}\n")


@pytest.fixture(params=["local", "remote"])
def locate(request, tmp_path):
    """Returns a function that gives the current path or URL of `tmp_path`, and an opener for it."""
    if request.param == "local":
        return lambda: (str(tmp_path), stoker.open)
    s3 = request.getfixturevalue("s3")
    return lambda: (s3.upload(tmp_path), s3.open)


@pytest.mark.parametrize("kind", LOGS)
def test_a_table_with_a_log_opens_only_as_a_list_of_files(kind, tmp_path, locate):
    log, part = LOGS[kind]
    write(tmp_path / "t", [f"{part}/old.parquet", f"{part}/new.parquet", log])
    write(tmp_path, ["plain/a.parquet"])
    (tmp_path / "t" / log).write_text("{}\n" * 9999)  # Larger than the data.
    root, open = locate()
    patterns = ["t", "", f"t/{part}", "t/**/*.parquet", f"t/{part}/*", "**/*.parquet", "{plain,t}"]
    for pattern in patterns:
        with pytest.raises(OptionError, match=f"/t/ is {kind} table.* live files"):
            open(f"{root}/{pattern}")
    with pytest.raises(OptionError, match=kind):
        open(f"{root}/t", format="parquet")
    live = f"{root}/t/{part}/new.parquet"
    assert open(live)["x"].tolist() == open([live])["x"].tolist() == [1]
    assert open(f"{root}/t/{part}/{{new,old}}.parquet")["x"].tolist() == [1, 0]
    assert len(open(f"{root}/plain")) == len(open(f"{root}/plain/*")) == 1


def test_an_ordinary_metadata_folder_is_not_mistaken_for_iceberg(tmp_path):
    write(tmp_path, ["data/a.parquet", "metadata/a.metadata.json"])
    assert len(stoker.open(tmp_path)) == len(stoker.open(tmp_path / "data")) == 1


@pytest.mark.parametrize(("suffix", "format"), [(".parquet", None), ("", "text")])
def test_leftovers_are_not_rows(suffix, format, tmp_path, locate, caplog):
    data = [f"_0{suffix}", f"part-1{suffix}"]
    folders = ["_temporary/0", "a/_temporary", "__MACOSX", ".ipynb_checkpoints", "_spark_metadata"]
    marker_files = ["_SUCCESS", "_started_71", "_committed_71", "_metadata", f".part-1{suffix}.crc"]
    write(
        tmp_path / "d", [*data, *(f"{folder}/part-2{suffix}" for folder in folders), *marker_files]
    )
    root, open = locate()

    def rows(source):
        return [int(*row.values()) for row in open(source, format=format)]

    for pattern in ("d", "d/*", "d/**", "*", f"d/**/*{suffix}"):
        assert rows(f"{root}/{pattern}") == [0, 1]
    assert rows([f"{root}/d", f"{root}/d"]) == [0, 1, 0, 1]
    assert not caplog.text
    assert rows(f"{root}/d/_temporary") == [2]
    assert rows([f"{root}/d/{data[0]}", f"{root}/d/_temporary/0/part-2{suffix}"]) == [0, 2]
    with pytest.raises(SourceNotFoundError, match="no files but leftovers"):
        rows(f"{root}/d/a")


def test_a_folder_with_only_a_hidden_file_is_refused(tmp_path):
    write(tmp_path, [".ipynb_checkpoints/a-checkpoint.txt"])
    with pytest.raises(OptionError, match="only files that are not data"):
        stoker.open(tmp_path)
