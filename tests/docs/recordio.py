"""MXNet images, and sparse SageMaker records."""

from records import image_record, sagemaker_record, tensor, write_recordio

from support import picture


def set_up(folder, monkeypatch):
    images = [image_record(picture(n), n % 2, n) for n in range(8)]
    write_recordio(folder / "train.rec", images, keys=range(8))
    rows = [tensor([1.0], keys=[n], shape=[1000]) for n in range(8)]
    labels = {"values": tensor([1.0])}
    write_recordio(folder / "ratings.pbr", [sagemaker_record({"values": r}, labels) for r in rows])
    yield
