import pytest

from tests.support.paged import assert_equals_oracle, load_oracle, load_runner
from tests.support.tiny_models import ARCHITECTURES, save_tiny_model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_paged_logits_equal_transformers(tmp_path, architecture):
    model = save_tiny_model(tmp_path, architecture)
    assert_equals_oracle(load_runner(model), load_oracle(model))
