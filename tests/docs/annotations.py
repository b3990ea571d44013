from annotated import write_scenes


def set_up(folder, monkeypatch):
    write_scenes(folder)
    yield
