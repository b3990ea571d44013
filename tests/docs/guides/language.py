"""A model's folder, raw text, chats, preference pairs and a flat file of tokens."""

from language_files import write_data, write_model


def set_up(folder, monkeypatch, request):
    write_model(folder / "models" / "base", weights=request.node.get_closest_marker("peer"))
    write_data(folder)
    yield
