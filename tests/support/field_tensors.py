"""Hypothesis strategies for any tensors that Triton would let through to a model."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tritonclient.utils import triton_to_np_dtype

from beamwright.sampling_config import GUIDE_TYPES

_TEXTS = st.binary(max_size=6) | (st.text(max_size=6) | st.sampled_from(GUIDE_TYPES)).map(
    str.encode
)


@st.composite
def any_tensors(draw, specs, num_rows, most):
    """Up to `most` of the inputs, by name."""
    chosen = draw(st.lists(st.sampled_from(specs), min_size=1, max_size=most, unique=True))
    return {spec.name: draw(_any_tensor(spec, num_rows)) for spec in chosen}


def _any_tensor(spec, num_rows):
    sizes = (st.integers(0, 4) if size < 0 else st.just(size) for size in spec.dims)
    shape = st.tuples(st.just(num_rows), *sizes)
    if spec.wire_type == "STRING":
        return arrays(object, shape, elements=_TEXTS)
    dtype = np.dtype(triton_to_np_dtype(spec.wire_type))
    # Most of a type's range is refused at once, so small values are drawn as often.
    small = st.integers(-1 if dtype.kind in "if" else 0, 1 if dtype.kind == "b" else 4)
    return arrays(dtype, shape) | arrays(dtype, shape, elements=small)
