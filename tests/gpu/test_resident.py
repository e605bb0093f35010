import numpy as np
import pytest
import torch

from fewbits.io.shards import RowFile, ShardedRows
from fewbits.training import resident
from fewbits.training.streams import StoredRows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def streams(tmp_path):
    generator = np.random.default_rng(0)
    file = RowFile(tmp_path, 50, 7, half=True)
    with file.writing() as opened:
        file.write(opened, np.arange(50), generator.standard_normal((50, 7)), 2.0 ** generator.integers(-40, 40, 50))
    inputs, targets = ShardedRows(file, 5, 50, ""), np.float32(generator.standard_normal((45, 6)))[::-1, ::2]
    return [StoredRows(inputs, targets), StoredRows(inputs)]


def test_batches_gathered_on_the_device_are_those_of_the_host(streams, monkeypatch):
    monkeypatch.setattr(resident, "_free_bytes", lambda _: 10**6)
    monkeypatch.setattr(resident, "UPLOAD_BYTES", 100)
    paired, alone = resident.resident(streams, DEVICE)
    for actual, expected in zip(paired.shuffled(3, 1)(10, 30), streams[0].shuffled(3, 1)(10, 30), strict=True):
        np.testing.assert_array_equal(actual.cpu().numpy(), expected, strict=True)
    assert alone.inputs is paired.inputs
    assert alone.shuffled(3, 1)(10, 30)[1] is None


def test_rows_that_would_crowd_the_device_stay_on_the_host(streams, monkeypatch):
    monkeypatch.setattr(resident, "_free_bytes", lambda _: 2000)
    assert resident.resident(streams, DEVICE) == streams
