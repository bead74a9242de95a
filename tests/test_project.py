"""What the checkout as a whole promises."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest

import woodstar
from tests.support.places import REPO


def test_the_package_knows_its_version_and_the_changelog_begins_with_it():
    assert woodstar.__version__ == version("woodstar")
    assert (REPO / "CHANGELOG.md").read_text().split("## ")[1].startswith(woodstar.__version__)


@pytest.mark.parametrize(
    ("skipping", "status"),
    [
        ("def test():\n    pytest.skip('needs llama.cpp')", 0),
        ("def test():\n    pytest.skip('needs chromium')", 1),
        ("pytest.importorskip('no_such_library')", 2),
    ],
)
def test_an_unexpected_skip_fails_in_ci(skipping, status, tmp_path):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{skipping}\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", tmp_path]
    ran = subprocess.run(command, cwd=REPO, env=os.environ | {"CI": "true"}, capture_output=True)
    assert ran.returncode == status, ran.stdout
