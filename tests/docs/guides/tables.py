"""A click log in which some ages are missing."""


def set_up(folder, monkeypatch):
    lines = ["user,country,age,spend,visits,clicked"]
    for n in range(1000):
        age = "" if n % 10 == 1 else 31 + n % 40
        lines.append(f"{1000 + n},{('FR', 'DE', 'JP')[n % 3]},{age},{n % 97 / 4},{n % 7},{n % 2}")
    (folder / "clicks").mkdir()
    (folder / "clicks" / "0.csv").write_text("\n".join(lines) + "\n")
    yield
