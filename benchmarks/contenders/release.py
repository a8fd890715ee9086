"""Our last release, unpacked from the repository's history."""

import importlib
import shutil
import subprocess
import sys

from benchmarks.workloads import DATA

COMMIT = "3de99fc"


def use_release():
    """Makes `import merlin.loader` find the release, in a process that has not imported it yet."""
    folder, archive = DATA / f"release-{COMMIT}", DATA / f"release-{COMMIT}.tar"
    if not folder.exists():
        DATA.mkdir(exist_ok=True)
        subprocess.run(["git", "archive", "-o", archive, COMMIT, "merlin"], check=True)
        shutil.unpack_archive(archive, folder)
        archive.unlink()
    sys.path.insert(0, str(folder))
    assert importlib.import_module("merlin.loader").__file__.startswith(str(folder))


def prepare(workload):
    use_release()
    return importlib.import_module("benchmarks.contenders.ours").prepare(workload, COMMIT)
