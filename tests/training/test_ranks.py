import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fewbits as fb
from fewbits.io.model_files import load_arrays
from fewbits.training import loop

JOB = Path(__file__).with_name("rank_job.py")
SHARD_JOB = JOB.with_name("shard_job.py")
job, shard_job = runpy.run_path(str(JOB)), runpy.run_path(str(SHARD_JOB))


def launch(script, n_ranks, folder, *arguments):
    """What torchrun would start, but meeting through a file and on loopback alone."""
    meeting = folder / f"meeting{n_ranks}"
    shared = {"WORLD_SIZE": str(n_ranks), "TORCHELASTIC_RUN_ID": "test", "FEWBITS_RENDEZVOUS": meeting.as_uri()}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, folder, *map(str, arguments)]
    started = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in map(str, range(n_ranks))
    ]
    try:
        return [(process.communicate(timeout=300)[1], process.returncode) for process in started]
    finally:
        for process in started:
            process.kill()


def test_two_ranks_give_the_result_of_one(tiny_model, tmp_path):
    job["fit_all"](tmp_path / "one", tiny_model)
    for errors, status in launch(JOB, 2, tmp_path, tiny_model):
        assert status == 0, errors
    for name, _, data in job["cases"]():
        one, two = (fb.load(folder / name) for folder in (tmp_path / "one", tmp_path))
        if isinstance(one, fb.SparseAutoencoder):
            np.testing.assert_allclose(two.components_, one.components_, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_allclose(two.score_samples(data), one.score_samples(data), rtol=1e-3, err_msg=name)
    for name in "run", "stream":
        one, two = (fb.load(folder / name).dictionary.components_ for folder in (tmp_path / "one", tmp_path))
        np.testing.assert_allclose(two, one, atol=1e-3)


def test_a_dead_rank_ends_the_job_and_one_process_resumes_it(tmp_path, command):
    np.save(tmp_path / "rows.npy", job["ROWS"])
    options = "--components", 64, "-k", 3, "--max-epochs", 6, "--seed", 0
    words = "fit", "sae", tmp_path / "rows.npy", *options, "--out", tmp_path / "model"
    (errors, status), _ = launch(JOB, 2, tmp_path, "die", *words)
    assert status == 1 and "another process of this job has stopped" in errors and "Traceback" not in errors
    assert load_arrays(tmp_path / "model.checkpoint")[0]["position"]["step"] > 10
    assert command(*words)[0] == 0
    unbroken = job["autoencoder"]().fit(job["ROWS"])
    np.testing.assert_allclose(fb.load(tmp_path / "model").components_, unbroken.components_, atol=1e-4)


def test_three_ranks_with_shared_out_features_give_the_result_of_one(tiny_model, tmp_path):
    shard_job["fit_all"](tmp_path / "one", tiny_model)
    for errors, status in launch(SHARD_JOB, 3, tmp_path, tiny_model):
        assert status == 0, errors
    for name, _, data in shard_job["cases"]():
        one, three = (fb.load(folder / name) for folder in (tmp_path / "one", tmp_path))
        assert one.encoder_bias_.min() > -10, "every killed feature is revived"
        assert three.metrics(*data) == pytest.approx(one.metrics(*data), abs=0.01), name
        if name != "shortlisted":  # rounding to 8 bits magnifies the last digits
            for weights in "encoder_", "encoder_bias_", "components_", "decoder_bias_":
                np.testing.assert_allclose(getattr(three, weights), getattr(one, weights), atol=2e-4, err_msg=name)
    one, three = (fb.load(folder / "run") for folder in (tmp_path / "one", tmp_path))
    np.testing.assert_allclose(three.dictionary.components_, one.dictionary.components_, atol=1e-3)
    assert three.metrics["loss_recovered"] == pytest.approx(one.metrics["loss_recovered"], abs=1e-3)
    assert three.examples(31)[0].activation == pytest.approx(one.examples(31)[0].activation, rel=1e-3)


def test_shards_that_are_killed_resume_on_two_ranks_and_then_on_one(tmp_path, command):
    np.save(tmp_path / "rows.npy", job["ROWS"])
    options = "--components", 64, "-k", 3, "--max-epochs", 6, "--seed", 0, "--shard-features"
    words = "fit", "sae", tmp_path / "rows.npy", *options, "--out", tmp_path / "model"
    for n_ranks, first, last in (3, 0, 0.3), (2, 0.25, 0.6):
        errors, status = launch(SHARD_JOB, n_ranks, tmp_path, "die", first, last, *words)[0]
        assert status == 1 and "another process of this job has stopped" in errors, errors
        facts, arrays = load_arrays(tmp_path / "model.checkpoint")
        assert facts["position"]["step"] / 36 == pytest.approx(last, abs=0.03)
        assert "0.encoder_moments" not in arrays
        assert len(list((tmp_path / "model.checkpoint.pieces").iterdir())) == len(facts["pieces"])
    assert command(*words)[0] == 0
    unbroken = job["autoencoder"]().fit(job["ROWS"])
    np.testing.assert_allclose(fb.load(tmp_path / "model").components_, unbroken.components_, atol=1e-4)
    assert not list(tmp_path.glob("model.*"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_twenty_kills_each_resume_to_the_unbroken_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", np.inf)  # a save after every step, so that most kills meet one
    model, generator = job["autoencoder"]("jumprelu").set_params(max_epochs=20), np.random.default_rng(0)
    unbroken, kills, during_saves = model.fit(job["ROWS"]).components_.copy(), 0, 0
    for attempt in range(500):
        checkpoint = tmp_path / str(attempt) / "checkpoint"
        if not (child := os.fork()):
            try:
                model.fit(job["ROWS"], checkpoint=checkpoint)
            finally:
                os._exit(0)
        while not checkpoint.exists():
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.1))
        os.kill(child, signal.SIGKILL)
        kills += os.WIFSIGNALED(os.waitpid(child, 0)[1])
        during_saves += any(checkpoint.parent.glob(".*.partial"))
        with monkeypatch.context() as patch:
            patch.setattr(loop, "CHECKPOINT_SECONDS", 100)
            assert np.array_equal(model.fit(job["ROWS"], checkpoint=checkpoint).components_, unbroken)
        assert list(checkpoint.parent.iterdir()) == [checkpoint]
        if kills >= 20 and during_saves >= 3:
            return
    pytest.fail("too few kills")
