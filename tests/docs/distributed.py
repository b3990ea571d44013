from ray_cluster import ray_cluster


def setting(folder, monkeypatch):
    with ray_cluster():
        yield
