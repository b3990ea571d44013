"""Small datasets of each indexed format, and helpers that damage their cached files."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import records

from support import write_tar


def write_arrow(path, table):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, 50)


def write_parquet(path, table):
    pq.write_table(table, path, 50, compression="none", write_statistics=False)


def lines(text, head=""):
    return lambda path, words: path.write_text(head + "".join(f"{text(w)}\n" for w in words))


# Each suffix has the field that holds the words, and a function that writes them.
FORMATS = {
    "txt": ("text", lines(str)),
    "csv": ("word", lines(lambda word: f"{word},1", "word,n\n")),
    "jsonl": ("word", lines(lambda word: json.dumps({"word": word}))),
    "tar": ("txt", lambda p, words: write_tar(p, {f"{w}.txt": w.encode() for w in words})),
    "parquet": ("word", lambda path, words: write_parquet(path, pa.table({"word": words}))),
    "arrow": ("word", lambda path, words: write_arrow(path, pa.table({"word": words}))),
    "tfrecord": (
        "word",
        lambda p, words: records.write_tfrecord(p, [{"word": word.encode()} for word in words]),
    ),
}
WORDS = [f"w{n:03}" + "x" * (n % 10) for n in range(300)]


def write(folder, suffix, words=WORDS):
    """Writes a dataset with a fixed modification time, as reproducible archives have."""
    FORMATS[suffix][1](path := folder / f"data.{suffix}", words)
    os.utime(path, (0, 0))
    return path


def words_of(data, suffix):
    return [w.decode() if isinstance(w, bytes) else w for w in data[FORMATS[suffix][0]]]


def entries(folder, pattern="*"):
    """Returns the indexes or copies in a folder, without their lock and metadata files."""
    return sorted(path for path in folder.glob(pattern) if not path.suffix)


def replace_bytes(path, content):
    """Writes a new file at `path`. The old one is untouched, as a dataset may have mapped it."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def flipped(content, at):
    """Returns the content with one bit of the byte at offset `at` inverted."""
    return content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :]


def overwrite(path, content):
    """Rewrites a file in place, and restores its modification time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
