"""The public data sets that `--data` knows by name."""

from typing import NamedTuple, Sequence


class Download(NamedTuple):
    sites: Sequence[str]
    """Tried in order."""

    file: str

    md5: str
    """As published. For a single gzipped file it is of the content, which any packing keeps."""

    most_bytes: int
    members: Sequence[str]

    @property
    def is_single_file(self) -> bool:
        return self.file == f"{self.members[0]}.gz"


class PublicSet(NamedTuple):
    credit: str
    downloads: Sequence[Download]


_MEGABYTE = 10**6
# The authors' own site no longer has the files. TensorFlow and PyTorch use these copies.
_MNIST_SITES = (
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist",
)
_MNIST_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
_CIFAR_FILES = (*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin", "batches.meta.txt")


def _movielens(edition: str, md5: str, megabytes: int, *files: str) -> PublicSet:
    site = "https://files.grouplens.org/datasets/movielens"
    members = [f"{edition}/{one}" for one in files]
    return PublicSet(
        f"by GroupLens Research, University of Minnesota. Its terms are in {files[-1]}.",
        [Download([site], f"{edition}.zip", md5, megabytes * _MEGABYTE, members)],
    )


PUBLIC_SETS = {
    "mnist": PublicSet(
        "by Yann LeCun, Corinna Cortes and Christopher Burges.",
        [
            Download(_MNIST_SITES, f"{name}.gz", md5, 20 * _MEGABYTE, [name])
            for name, md5 in _MNIST_MD5.items()
        ],
    ),
    "cifar10": PublicSet(
        "by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton.",
        [
            Download(
                ["https://www.cs.toronto.edu/~kriz"],
                "cifar-10-binary.tar.gz",
                "c32a1d4ab5d03f1284b67883e8d87530",
                200 * _MEGABYTE,
                [f"cifar-10-batches-bin/{name}" for name in _CIFAR_FILES],
            )
        ],
    ),
    "movielens-100k": _movielens(
        "ml-100k", "0e33842e24a9c977be4e0107933c0723", 10, "u.data", "README"
    ),
    "movielens-1m": _movielens(
        "ml-1m", "c4d9eecfca2ab87c1945afe126590906", 10, "ratings.dat", "README"
    ),
    "movielens-20m": _movielens(
        "ml-20m", "cd245b17a1ae2cc31bb14903e1204af3", 250, "ratings.csv", "README.txt"
    ),
}
