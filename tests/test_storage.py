import resource

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import planted

import fewbits as fb
from fewbits.io.model_files import load_arrays, save_arrays


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.safetensors"
    fb.SparseAutoencoder(8, 2, max_epochs=1).fit(planted(100, 4)[0]).save(path)
    return path


@given(st.floats(0, 0.999), st.integers(0, 7), st.booleans())
def test_damage_is_refused(saved, where, bit, truncate):
    content = bytearray(saved.read_bytes())
    place = int(where * len(content))
    content[place] ^= 1 << bit
    damaged = saved.with_name("damaged")
    damaged.write_bytes(content[:place] if truncate else content)
    with pytest.raises(fb.InputError, match="damaged"):
        fb.load(damaged)


@pytest.mark.parametrize(
    ("facts", "arrays", "message"),
    [
        ({"format_version": 99}, {}, "Upgrade"),
        ({"class": "load"}, {}, "does not have"),
        ({}, {"encoder_": np.zeros((1, 1), np.float32)}, "encoder_"),
    ],
)
def test_files_that_do_not_add_up_are_refused(saved, tmp_path, facts, arrays, message):
    old_facts, old_arrays = load_arrays(saved)
    save_arrays(tmp_path / "odd", old_facts | facts, old_arrays | arrays)
    with pytest.raises(fb.InputError, match=message):
        fb.load(tmp_path / "odd")


def test_any_memory_order_and_the_usual_permissions(tmp_path):
    array = np.arange(12.0).reshape(3, 4).T
    save_arrays(tmp_path / "file", {}, {"array": array})
    np.testing.assert_array_equal(load_arrays(tmp_path / "file")[1]["array"], array)
    (tmp_path / "plain").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save_arrays(path, {}, {"array": np.zeros(1000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]
