"""Helpers for tests that use third-party programs, which tools/test.sh installs."""

import shutil
import socket

import pytest


def require_program(name):
    """Return the path of the program `name`, or skip the test."""
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return server_socket.getsockname()[1]
