"""The Python interface of Amazon's MLIO 0.9, on Stoker's parsers and decoders."""

from stoker.compat.mlio.csv import CsvReader
from stoker.compat.mlio.errors import (
    CorruptFooterError,
    CorruptHeaderError,
    CorruptRecordError,
    DataReaderError,
    InflateError,
    InvalidInstanceError,
    LogLevel,
    MLIOError,
    NotSupportedError,
    RecordError,
    RecordTooLargeError,
    SchemaError,
    StreamError,
    set_log_level,
)
from stoker.compat.mlio.example import Attribute, Example, Schema
from stoker.compat.mlio.images import ImageReader
from stoker.compat.mlio.lines import TextLineReader
from stoker.compat.mlio.params import (
    BadExampleHandling,
    CsvParams,
    DataReaderParams,
    ImageFrame,
    ImageReaderParams,
    LastExampleHandling,
    MaxFieldLengthHandling,
    ParserParams,
)
from stoker.compat.mlio.parquet import ParquetRecordReader, Record, RecordKind, RecordReader
from stoker.compat.mlio.protobuf import RecordIOProtobufReader
from stoker.compat.mlio.reader import DataReader
from stoker.compat.mlio.s3 import (
    S3Client,
    S3Object,
    deallocate_aws_sdk,
    initialize_aws_sdk,
    list_s3_objects,
)
from stoker.compat.mlio.stores import (
    Compression,
    DataStore,
    File,
    InMemoryStore,
    SageMakerPipe,
    list_files,
)
from stoker.compat.mlio.streams import InputStream
from stoker.compat.mlio.tensors import (
    CooTensor,
    DataType,
    DenseTensor,
    Device,
    DeviceArray,
    DeviceKind,
    Tensor,
)

__all__ = [
    "Attribute",
    "BadExampleHandling",
    "Compression",
    "CooTensor",
    "CorruptFooterError",
    "CorruptHeaderError",
    "CorruptRecordError",
    "CsvParams",
    "CsvReader",
    "DataReader",
    "DataReaderError",
    "DataReaderParams",
    "DataStore",
    "DataType",
    "DenseTensor",
    "Device",
    "DeviceArray",
    "DeviceKind",
    "Example",
    "File",
    "ImageFrame",
    "ImageReader",
    "ImageReaderParams",
    "InMemoryStore",
    "InflateError",
    "InputStream",
    "InvalidInstanceError",
    "LastExampleHandling",
    "LogLevel",
    "MLIOError",
    "MaxFieldLengthHandling",
    "NotSupportedError",
    "ParquetRecordReader",
    "ParserParams",
    "Record",
    "RecordError",
    "RecordIOProtobufReader",
    "RecordKind",
    "RecordReader",
    "RecordTooLargeError",
    "S3Client",
    "S3Object",
    "SageMakerPipe",
    "Schema",
    "SchemaError",
    "StreamError",
    "Tensor",
    "TextLineReader",
    "deallocate_aws_sdk",
    "initialize_aws_sdk",
    "list_files",
    "list_s3_objects",
    "set_log_level",
]
