"""T5, Flan-T5 and mT5: RMS norms, and positions as a learned bias on the scores."""

from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.interface import FLAT_BIASES
from beamwright.models.families.stacks import Attention, FeedForward, Stack, Stacks, describes
from beamwright.models.step_inputs import put_given


@describes("t5", "mt5")
def describe_t5(model: Any) -> Stacks:
    if model.dtype == torch.float16:
        raise ValueError("its activations overflow in float16: try another --dtype")
    scales = getattr(model.config, "scale_decoder_outputs", False)

    def logits(hidden: Tensor) -> Tensor:
        return model.lm_head.project(hidden * model.config.d_model**-0.5 if scales else hidden)

    return Stacks(encoder=_stack(model.encoder), decoder=_stack(model.decoder), logits=logits)


def _stack(stock: Any) -> Stack:
    config, layers = stock.config, [block.layer for block in stock.block]
    first = layers[0][0].SelfAttention
    reach = config.relative_attention_max_distance + FLAT_BIASES
    buckets = first._relative_position_bucket(
        torch.arange(-reach, reach + 1),
        not stock.is_decoder,
        config.relative_attention_num_buckets,
        config.relative_attention_max_distance,
    ).to(first.relative_attention_bias.weight.device)
    crossing = [each[1] for each in layers if stock.is_decoder]
    return Stack(
        embed=lambda step: put_given(
            stock.embed_tokens(step.ids_within(config.vocab_size)), step.given_embeddings
        ),
        attentions=[_attention(each[0], each[0].SelfAttention) for each in layers],
        cross_attentions=[_attention(each, each.EncDecAttention) for each in crossing],
        feed_forwards=[_feed_forward(each[-1]) for each in layers],
        final_norm=stock.final_layer_norm,
        heads=config.num_heads,
        head_dim=config.d_kv,
        scale=1.0,
        # Looked up in each step, since the weights can be updated.
        biases=lambda: first.relative_attention_bias(buckets).T.contiguous().float(),
    )


def _attention(layer: Any, inner: Any) -> Attention:
    return Attention(
        norm=layer.layer_norm, query=inner.q, key=inner.k, value=inner.v, output=inner.o
    )


def _feed_forward(layer: Any) -> FeedForward:
    inner = layer.DenseReluDense
    up, multiplier = (inner.wi, None) if hasattr(inner, "wi") else (inner.wi_0, inner.wi_1)
    return FeedForward(
        norm=layer.layer_norm, up=up, activation=inner.act, multiplier=multiplier, down=inner.wo
    )
