from servers import s3


def setting(folder, monkeypatch):
    with s3.running() as server:
        server.upload(folder / "imagenet", "s3://bucket/imagenet")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.SECRET)
        yield
