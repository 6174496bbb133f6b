import threading

import pytest
from helpers.fake_openai import serve_fake_openai
from helpers.harness import open_assistant_sync

from duplexrt import Config
from duplexrt.config import BrainSettings, Visitors

KEY = "a-key-that-must-reach-no-log"
# The audio clock runs on while a test waits for the brain, so by default neither clock may time anything out.
UNREACHABLE_TIMEOUT_S = 600
NO_IDLE_RESET = Visitors(forget_after_s=0)


@pytest.fixture(scope="module", autouse=True)
def key():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUPLEXRT_BRAIN_KEY", KEY)
        yield KEY


@pytest.fixture(scope="module")
def assistant_and_endpoint(bundle, tmp_path_factory, key):
    with serve_fake_openai() as endpoint:
        ledger = tmp_path_factory.mktemp("ledger") / "ledger.sqlite"
        settings = BrainSettings(url=endpoint.url, ledger=str(ledger), timeout_s=UNREACHABLE_TIMEOUT_S)
        config = Config(facts="We close at 9pm every day.", brain=settings, visitors=NO_IDLE_RESET)
        with open_assistant_sync(config) as assistant:
            yield assistant, endpoint


@pytest.fixture
def endpoint(assistant_and_endpoint):
    """The fake OpenAI server. Its script can block on the event `gate`."""
    endpoint = assistant_and_endpoint[1]
    endpoint.requests.clear()
    endpoint.gate = threading.Event()
    yield endpoint
    endpoint.gate.set()


@pytest.fixture
def kiosk_assistant(assistant_and_endpoint):
    """An assistant whose brain is `endpoint`."""
    return assistant_and_endpoint[0]


@pytest.fixture
def make_brain_config(tmp_path, bundle):
    return lambda url, **settings: Config(
        brain=BrainSettings(url=url, ledger=str(tmp_path / "ledger.sqlite"), **settings),
        visitors=NO_IDLE_RESET,
    )
