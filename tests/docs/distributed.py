from ray_cluster import ray_cluster


def set_up(folder, monkeypatch):
    with ray_cluster():
        yield
