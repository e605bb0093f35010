import os
import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import settings

# Without a GPU, Triton's kernels run under its interpreter. It reads this when it is first imported.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # it is given tensors on the CPU

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A model with no random_state takes its seed from this generator, so every test repeats."""
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("platformdirs.user_cache_dir", lambda _: folder)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support import tiny_language_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("tiny-model")
    tiny_language_model("neox", trained=True).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def run(tiny_model, tmp_path_factory):
    from support import TEXTS

    import fewbits as fb

    return fb.features(tiny_model, TEXTS, tmp_path_factory.mktemp("run"), n_components=200, k=6, context=32)


@pytest.fixture(scope="session")
def layers(tiny_model, tmp_path_factory):
    """A sweep with a transcoder for each layer."""
    from support import TEXTS

    import fewbits as fb

    options = {"n_components": 96, "k": 4, "context": 32, "max_epochs": 4, "verbose": False}
    return fb.features(tiny_model, TEXTS, tmp_path_factory.mktemp("layers"), site="transcoder", layer="all", **options)


@pytest.fixture
def command(capsys):
    """Runs `fewbits ...` and returns its status, output and errors."""
    from fewbits.cli import main

    def call(*arguments):
        capsys.readouterr()
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        yield page
        assert not faults
