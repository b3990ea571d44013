"""Names and values from the data reach a terminal as text, never as control characters."""

import json
import logging
import pickle
import traceback

import pytest
from click.testing import CliRunner

import stoker
from stoker import errors
from stoker.cli.main import main
from stoker.storage import cache

from support import picture

# This name sets the window's title, starts a C1 sequence, rewrites the line and reverses the text.
HOSTILE = "a\x1b]0;x\x07\x9b2J\r\u202e"


def is_harmless(text):
    return "\\x1b]0;x" in text and text.replace("\n", "").isprintable()


@pytest.fixture
def sources(tmp_path):
    rows = [{HOSTILE: HOSTILE, "n": 1}, {HOSTILE: "b", "n": 2}]
    (table := tmp_path / f"{HOSTILE}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder := tmp_path / "photos" / HOSTILE).mkdir(parents=True)
    (folder / "good.jpg").write_bytes(picture())
    (folder / f"{HOSTILE}.jpg").write_bytes(b"no picture")
    return {"TABLE": str(table), "PHOTOS": str(folder.parent)}


@pytest.mark.parametrize(
    "command", ["inspect TABLE", "inspect TABLE --columns m", "inspect PHOTOS", "check PHOTOS"]
)
def test_commands(sources, command):
    result = CliRunner().invoke(main, [sources.get(w, w) for w in command.split()], color=True)
    assert is_harmless(result.output)


def test_a_line_feed_in_a_field_name_is_escaped(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"a\nRows    99": 1}))
    assert "\nRows    99" not in CliRunner().invoke(main, ["inspect", str(path)]).output


def test_errors_and_their_notes(sources):
    kinds = errors.DataError, errors.StorageError, errors.FieldError, errors.OptionError
    for error in (*(kind(HOSTILE) for kind in kinds), errors.SplitError(HOSTILE, [HOSTILE])):
        error.add_note(HOSTILE)
        assert is_harmless("".join(traceback.format_exception(pickle.loads(pickle.dumps(error)))))
    with pytest.raises(stoker.DataError) as raised:
        stoker.open(sources["PHOTOS"])[:]
    assert is_harmless(str(raised.value))


def test_log_messages(sources, caplog):
    list(stoker.Loader(stoker.open(sources["PHOTOS"]), 1, on_error="skip"))
    logging.getLogger("stoker").warning("100%% of %s", HOSTILE)
    assert len(caplog.messages) > 1 and all(map(is_harmless, caplog.messages))


def test_progress_bars(monkeypatch):
    monkeypatch.setattr(cache, "_progress_bar_class", lambda: dict)
    assert is_harmless(cache.progress(f"Reading {HOSTILE}", None)["desc"])


def test_letters_of_any_script_are_left_alone():
    assert str(errors.DataError("größe 大小 حجم")) == "größe 大小 حجم"
