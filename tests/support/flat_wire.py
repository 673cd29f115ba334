"""Calls a model whose tensors have no batch axis, as the llmapi and vllm wires' clients do."""

import numpy as np

from tests.support.wire import EntryPoint

OUR_FIELDS = [
    {"beam_width": 3, "num_return_sequences": 2, "length_penalty": 2, "min_tokens": 3},
    {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{3}"},
    {
        "guided_decoding_guide_type": "choice",
        "guided_decoding_guide": '["a", "b"]',
        "beam_width": 2,
    },
    {"temperature": 50, "top_k": 9, "seed": 2**63, "num_return_sequences": 3},
    {
        "allowed_token_ids": list(range(50, 60)),
        "no_repeat_ngram_size": 2,
        "bad_words_list": [[50], [1]],
    },
    {"logit_bias_ids": [70], "logit_bias_values": [999], "stop_words": ["zz"], "top_k": 1},
]
"""One of each type and shape."""


class FlatModel(EntryPoint):
    def responses(self, prompt, **inputs):
        return [
            {name: _plain(array) for name, array in response.items()}
            for response in self.start(text_input=prompt, **inputs)
        ]

    def only(self, prompt, **inputs):
        (response,) = self.responses(prompt, **inputs)
        return response

    def _add_input(self, request, name, value, num_rows):
        super()._add_input(request, name, np.array(value, object, ndmin=1), num_rows)


def _plain(array):
    return [text.decode() for text in array] if array.dtype == object else array.tolist()
