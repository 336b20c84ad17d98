"""Which interpreter `scripts/install` picks."""

import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

# The real interpreter, which claims another version and C library, and says so instead of making a venv.
IMPOSTOR = """#!/bin/sh
[ "$1" = -m ] && echo "picked {name}" && exit 3
exec {python} -c "import platform, sys; sys.version_info = {version}; sys.platform = 'linux'
platform.libc_ver = lambda: {libc}
$2"
"""
GLIBC = ("glibc", "2.36")


@pytest.mark.parametrize(
    ("installed", "said"),
    [
        ({"python3": ((3, 15), GLIBC), "python3.14": ((3, 14), GLIBC)}, "picked python3.14"),
        ({"python3": ((3, 12), GLIBC), "python3.14": ((3, 14), GLIBC)}, "picked python3\n"),
        ({"python3": ((3, 10), GLIBC)}, "CPython 3.11 to 3.14 is needed"),
        ({"python3": ((3, 13), ("musl", "1.2"))}, "not Alpine"),
    ],
)
def test_it_picks_one_that_every_dependency_has_a_wheel_for(tmp_path, installed, said):
    for folder in ("scripts", "bin"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "scripts" / "install", tmp_path / "scripts")
    for program in ("dirname", "cmp"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    for name, (version, libc) in installed.items():
        script = tmp_path / "bin" / name
        script.write_text(IMPOSTOR.format(name=name, python=sys.executable, version=version, libc=libc))
        script.chmod(0o755)
    ran = subprocess.run(
        [tmp_path / "scripts" / "install"], env={"PATH": tmp_path / "bin"}, capture_output=True, text=True
    )
    assert said in ran.stdout + ran.stderr
