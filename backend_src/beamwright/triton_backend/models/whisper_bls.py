"""`whisper_bls` and its unary twin: samples in, and their transcript out."""

from collections.abc import Iterator

import triton_python_backend_utils as pb_utils

from beamwright.errors import ConfigError, InvalidRequestError
from beamwright.media.audio import check_samples
from beamwright.media.transcription import EXACT_FEATURES, Call, TranscriptionJob
from beamwright.models.generation_config import GenerationSettings
from beamwright.models.whisper import Whisper
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.models import bls
from beamwright.triton_backend.pipelines.tokenizer_steps import TOKENIZER_PARAMETERS, tokenizer_from
from beamwright.triton_backend.relay.relay import RelayedRequest, Tensors
from beamwright.triton_backend.wire import arrays
from beamwright.triton_backend.wire import request_decoding as decoding
from beamwright_client.inputs import request_tensors
from beamwright_client.results import read_result
from beamwright_client.transport import ModelMetadata, TensorMetadata

_CORE_INPUTS = {
    spec.name: TensorMetadata(spec.wire_type.replace("STRING", "BYTES"), (-1, *spec.dims))
    for spec in tensors.CORE_INPUTS
}
_CORE_OUTPUTS = [spec.name for spec in tensors.RESULT_OUTPUTS]


class TritonPythonModel(bls.TritonPythonModel):
    own_parameters = TOKENIZER_PARAMETERS

    def _load(self) -> None:
        parameters = self._parameters
        name, tokenizer = parameters["tokenizer_dir"], tokenizer_from(parameters)
        model = Whisper.of(GenerationSettings.read(name, parameters.get("revision")), tokenizer)
        if model is None:
            raise ConfigError(f"The whisper pipeline needs a Whisper model, and {name} is none.")
        self._model = model

    def _route(self, relayed: RelayedRequest) -> Iterator[Tensors]:
        job, text = self._job({name: each.as_numpy() for name, each in relayed.inputs.items()}), ""
        if job.is_streamed and relayed.parameters[decoding.CALLER_IS_UNARY]:
            allowed = "false on a model that is not decoupled"
            raise InvalidRequestError.for_field("stream", True, allowed)
        relayed.reply.tally.audio_seconds = job.duration
        for call in job.calls():
            for response in relayed.generate(self._core, self._inputs_for(call), _CORE_OUTPUTS):
                added = job.take(read_result({each.name(): each.as_numpy() for each in response}))
                if added and job.is_streamed:
                    yield _response(text := text + added, "")
        result = job.result()
        relayed.reply.tally.finish_reasons = [result.finish_reason]
        yield _response(result.text, result.finish_reason)

    def _job(self, inputs: decoding.Inputs) -> TranscriptionJob:
        if "WAV" not in inputs:
            raise InvalidRequestError("WAV is required.")
        if (rows := len(inputs["WAV"])) > 1:
            raise InvalidRequestError(f"WAV has {rows} rows, but a request holds one recording.")
        row = {name: tensor[0] for name, tensor in inputs.items()}
        samples = check_samples("WAV", decoding.unpadded(row, "WAV", "WAV_LENS"))
        prefix = arrays.decode_text("TEXT_PREFIX", row.get("TEXT_PREFIX", [b""])[0])
        token_ids = self._model.tokenizer.encode(prefix, add_special_tokens=False)
        fields, language = decoding.fields_in(row), None if token_ids else "en"
        return TranscriptionJob(self._model, samples, fields, language=language, prefix=token_ids)

    def _inputs_for(self, call: Call) -> Tensors:
        core = ModelMetadata(
            name=self._core, inputs=_CORE_INPUTS, outputs={}, is_decoupled=True, parameters={}
        )
        fields = call.fields | {EXACT_FEATURES: call.features}
        made = request_tensors(core, call.token_ids, fields, stream=call.stream)
        return [pb_utils.Tensor(name, array) for name, array in made.items()]


def _response(text: str, finish_reason: str) -> Tensors:
    named = {"TRANSCRIPTS": text, "finish_reason": finish_reason}
    return [pb_utils.Tensor(name, arrays.encode_texts([each])) for name, each in named.items()]
