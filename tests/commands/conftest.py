import pytest

from duplexrt.commands.parser import create_command_parser
from duplexrt.models.sentence_encoder import SentenceEncoder


@pytest.fixture(scope="session")
def parser(bundle, engine):
    return create_command_parser(SentenceEncoder(engine, bundle.get_model_directory("retriever")).encode)
