import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fewbits

pytest.importorskip("triton")


def test_every_kernel_compiles_for_ampere_and_hopper():
    sources = Path(fewbits.__file__).parent.rglob("triton*.py")
    launched = {name for path in sources for name in re.findall(r" launch\((_\w+),", path.read_text())}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    options = {"env": os.environ | {"TRITON_INTERPRET": "0"}, "stdout": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen([*command, architecture], **options) for architecture in ("80", "90")]
    compiled = [set(job.communicate()[0].split()) for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0]
    assert compiled == [launched, launched]
    assert "_adam" in launched
