"""Writes folders and zip archives of small pictures whose grey level identifies them."""

import functools
import io
import zipfile

import numpy as np
import PIL.Image


@functools.cache
def png(level, mode="RGB"):
    file = io.BytesIO()
    image = PIL.Image.new("L", (8, 6), level).convert(mode)
    image.save(file, "PNG")
    return file.getvalue()


def levels(column):
    return [None if value is None else int(np.ravel(value)[0]) for value in column]


def _content(value):
    return (
        png(value)
        if isinstance(value, int)
        else value.encode()
        if isinstance(value, str)
        else value
    )


def write_folder(root, files):
    """Writes files that are given as bytes, as text, or as the level of a picture."""
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(_content(value))
    return root


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    """Writes an archive of files as `write_folder` takes them. "mixed" alternates the methods."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for number, (name, value) in enumerate(files.items()):
            archive.writestr(
                name, _content(value), 8 * (number % 2) if method == "mixed" else method
            )
    return path


def files_under(root):
    paths = sorted(path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def captioned(count=24, bad=()):
    """Class folders in which two of three pictures have a caption."""
    files = {f"{'ab'[n % 2]}/{n:02}.png": b"broken" if n in bad else n for n in range(count)}
    return files | {f"{'ab'[n % 2]}/{n:02}.txt": f"text {n}" for n in range(count) if n % 3}


def segmented(count=24, bad=()):
    files = {f"images/{n:02}.png": b"broken" if n in bad else n for n in range(count)}
    return files | {f"masks/{n:02}.png": png(n + 100, "L") for n in range(count)}


def described(count=24, bad=()):
    files = {f"{n:02}.png": b"broken" if n in bad else n for n in range(count)}
    rows = "".join(f"{n:02}.png,{n}\n" for n in range(count))
    return files | {"metadata.csv": f"file_name,number\n{rows}"}
