import functools

import pytest

from tests.fp8.checkpoints import write_decoded, write_fp8


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Gives (an FP8 checkpoint of a case, the same values in float32). Do not change them."""

    @functools.cache
    def make(case, **options):
        base = tmp_path_factory.mktemp(case)
        packed = write_fp8(case, base / "fp8", **options)
        return packed, write_decoded(case, packed, base / "decoded")

    return make
