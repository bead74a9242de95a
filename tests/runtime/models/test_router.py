import numpy as np
import pytest

from tests.support import tiny
from tests.support.bare import Bare, prompt, reference_logits


@pytest.mark.parametrize(
    "family", ["granitemoe", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "deepseek_v2"]
)
def test_a_scaling_factor_counts_only_in_families_where_transformers_reads_it(family):
    model = tiny.safetensors(family, routed_scaling_factor=3.0)
    expected = reference_logits(model, prompt(12))
    np.testing.assert_allclose(Bare(model).logits(prompt(12)), expected, atol=1e-4, rtol=0)
