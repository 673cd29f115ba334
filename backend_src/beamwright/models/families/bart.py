"""BART and the models that share its layers, Whisper among them."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from beamwright.kernels.transfers import upload
from beamwright.models.families.stacks import Attention, FeedForward, Stack, Stacks, describes
from beamwright.models.step_inputs import StepInputs, put_given

_SCALED_OUTSIDE_THE_EMBEDDING = ("marian", "pegasus")


@describes("bart", "blenderbot", "m2m_100", "marian", "mbart", "pegasus", "plbart", "whisper")
def describe_bart(model: Any) -> Stacks:
    head, bias = model.get_output_embeddings(), getattr(model, "final_logits_bias", None)

    def logits(hidden: Tensor) -> Tensor:
        return head.project(hidden) if bias is None else head.project(hidden).add_(bias)

    encoder, decoder = _stack(model.get_encoder()), _stack(model.get_decoder())
    return Stacks(encoder=encoder, decoder=decoder, logits=logits)


def _stack(stock: Any) -> Stack:
    first, layers = stock.layers[0].self_attn, stock.layers
    crossing = [each for each in layers if hasattr(each, "encoder_attn")]
    return Stack(
        embed=partial(_embed_audio if hasattr(stock, "conv1") else _embed_tokens, stock),
        attentions=[_attention(each.self_attn_layer_norm, each.self_attn) for each in layers],
        cross_attentions=[_attention(e.encoder_attn_layer_norm, e.encoder_attn) for e in crossing],
        feed_forwards=[
            FeedForward(norm=e.final_layer_norm, up=e.fc1, activation=e.activation_fn, down=e.fc2)
            for e in layers
        ],
        final_norm=getattr(stock, "layer_norm", None),
        heads=first.num_heads,
        head_dim=first.head_dim,
        scale=first.head_dim**-0.5,
    )


def _attention(norm: Any, inner: Any) -> Attention:
    return Attention(
        norm=norm, query=inner.q_proj, key=inner.k_proj, value=inner.v_proj, output=inner.out_proj
    )


def _embed_tokens(stock: Any, step: StepInputs) -> Tensor:
    config, table = stock.config, stock.embed_positions
    hidden = stock.embed_tokens(step.ids_within(config.vocab_size))
    if config.model_type in _SCALED_OUTSIDE_THE_EMBEDDING:
        hidden = hidden * stock.embed_scale
    if config.model_type == "m2m_100":  # It counts on from the padding token, which has no place.
        pad = table.padding_idx
        places = table.weights[(step.positions + 1) * (step.token_ids != pad) + pad]
    else:
        places = table.weight[step.positions + getattr(table, "offset", 0)]
    hidden = put_given(hidden, step.given_embeddings).add_(places)
    return stock.layernorm_embedding(hidden) if hasattr(stock, "layernorm_embedding") else hidden


def _embed_audio(stock: Any, step: StepInputs) -> Tensor:
    table, clips = stock.embed_positions.weight, []
    for source in step.sources:
        hidden = upload(source.inputs, np.float32, table.device).to(table.dtype).T[None]
        for convolution in (stock.conv1, stock.conv2):
            hidden = functional.gelu(convolution(hidden))
        clips.append(hidden[0].T)
    return torch.cat(clips).contiguous().add_(table[step.positions])
