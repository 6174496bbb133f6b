import pytest
from helpers.fake_openai import serve_fake_openai
from server_process import ServerProcess


@pytest.fixture(scope="session")
def brain():
    with serve_fake_openai() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def server(bundle, brain, tmp_path_factory):
    with ServerProcess(
        tmp_path_factory.mktemp("serve"),
        f'[brain]\nurl = "{brain.url}"\nledger = "ledger"\nsend_frames = true',
    ) as server:
        yield server


@pytest.fixture(autouse=True)
def isolate_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
