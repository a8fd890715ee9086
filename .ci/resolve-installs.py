"""Resolves each install that docs/gpu.md gives, and each extra, for Linux. Installs nothing."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESOLVE = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-python-downloads"]
RESOLVE += ["--only-binary=:all:", "--python-platform=x86_64-manylinux_2_28"]
SHOWN = r"^(?:torch|jax|tensorflow|cu(?:py|df|da-toolkit)[\w-]*|numpy|pyarrow)==\S+"


def resolve(python: str, ours: str, *others: str) -> dict[str, str] | None:
    extras = [f"--extra={name}" for name in re.findall(r"\w+", ours.partition("[")[2])]
    command = [*RESOLVE, f"--python-version={python}", *extras, ROOT / "pyproject.toml", "-"]
    done = subprocess.run(command, input="\n".join(others), capture_output=True, text=True)
    found = re.findall(SHOWN, done.stdout, re.MULTILINE)
    print(f"Python {python}:", ours, *others, "->", *found, done.stderr.strip(), flush=True)
    return None if done.returncode else dict(each.split("==") for each in found)


def main() -> None:
    page = (ROOT / "docs" / "gpu.md").read_text()
    installs = list(map(shlex.split, re.findall(r'`pip install ("\.\[.*?)`', page)))
    if not installs:
        sys.exit("docs/gpu.md has no install command in the form that this script looks for.")
    results = [resolve(python, *each) for python in ("3.11", "3.13") for each in installs]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [name for name in project["optional-dependencies"] if name != "dev"]
    results += [resolve("3.13", f".[{name}]") for name in extras]
    old = resolve("3.11", ".[tensorflow]", "tensorflow==2.16.*")
    if None in results or not old or int(old["pyarrow"].split(".")[0]) >= 26:
        sys.exit("An install does not resolve, or pairs NumPy 1 with a pyarrow that refuses it.")


if __name__ == "__main__":
    main()
