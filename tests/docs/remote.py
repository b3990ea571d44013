"""Uploads the shards to the tests' S3 server, and points the AWS variables at it."""

from servers import s3


def set_up(folder, monkeypatch, s3_server):
    s3_server.upload(folder / "imagenet", "s3://bucket/imagenet")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.SECRET)
    yield
