"""Write the demo's text into a folder: Python's reference topics, and some of its standard library's source."""

import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

MODULES = (
    "argparse ast base64 calendar configparser csv dataclasses difflib enum fractions ftplib functools gzip heapq "
    "inspect ipaddress pickle random shutil smtplib statistics subprocess tarfile textwrap threading"
)

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
(folder / "reference.txt").write_text("\n\n".join(topics.values()), encoding="utf-8")
for name in MODULES.split():
    (folder / f"{name}.txt").write_bytes((Path(sysconfig.get_path("stdlib")) / f"{name}.py").read_bytes())
