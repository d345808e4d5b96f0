"""Input pipelines: data formats, preprocessing, queues, and the roles of ranks."""

from gradwire.lazy import exports

__all__, __getattr__ = exports(
    __name__,
    {
        ".io.raw_records": [
            "MakeTFRecords",
            "make_tfrecords_from_arrs",
            "read_and_decode",
            "read_arrs_from_tfrecords",
        ],
        ".pipeline": ["Pipeline", "next_batch"],
        ".source": ["ExampleSource"],
        ".transport.runners": ["create_qr"],
    },
)
