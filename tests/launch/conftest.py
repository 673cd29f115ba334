import pytest

from tests.launch.serving import CONTEXT
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def model_flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / 'it\'s a "tiny" modèle'
    save_tiny_model(folder, max_position_embeddings=CONTEXT)
    return [f"--model={folder}", f"--kv-cache-tokens={4 * CONTEXT}"]
