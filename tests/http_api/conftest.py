import pytest

from beamwright.http_api.served_model import ServedModel
from beamwright.http_api.settings import OpenAISettings
from tests.support.agent_model import KEY
from tests.support.openai_api import SMOLLM2, save_tag_tokenizer, sdk_for


@pytest.fixture(scope="session")
def tag_model(tmp_path_factory):
    """A model whose template knows tools and reasoning, as the routes see it."""
    folder = tmp_path_factory.mktemp("tag-tokenizer")
    save_tag_tokenizer(folder)
    settings = OpenAISettings(served_model_name="tags", reasoning_end="</think>")
    return ServedModel.load(settings, {"tokenizer_dir": str(folder), "loras": '{"pirate": "x"}'})


@pytest.fixture(scope="session")
def plain_model():
    return ServedModel.load(OpenAISettings(), {"tokenizer_dir": SMOLLM2})


@pytest.fixture(scope="session")
def gpt2_sdk(gpt2_server):
    with sdk_for(gpt2_server) as sdk:
        yield sdk


@pytest.fixture(scope="session")
def chat_sdk(chat_server):
    with sdk_for(chat_server) as sdk:
        yield sdk


@pytest.fixture(scope="session")
def agent_sdk(agent_server):
    with sdk_for(agent_server, KEY) as sdk:
        yield sdk
