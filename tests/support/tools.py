"""Programs that some tests need. CI installs them all, so there a skip would hide a fault."""

import os
import shutil

import pytest


def lack(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def find_tool(name):
    return shutil.which(name) or lack(f"{name} on PATH")
