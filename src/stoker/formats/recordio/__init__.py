"""RecordIO: MXNet's image records and SageMaker's protobuf records.

`images` and `sagemaker` parse payloads from any buffer; `source` reads them from indexed files.
"""
