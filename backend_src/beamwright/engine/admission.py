"""Resolves a request against the loaded model, once, on the caller's thread."""

import hashlib
import secrets
from dataclasses import replace
from functools import partial

from beamwright.constraints.guides import GuideCompiler
from beamwright.decoding.processors import PROCESSORS
from beamwright.engine.active_request import ActiveRequest, Deliver
from beamwright.engine.beam_search import SearchRequest
from beamwright.engine.prompts import PromptReader
from beamwright.engine.sequences import SequenceRequest
from beamwright.engine_config import BLOCK_SIZE, DEFAULT_MAX_BEAM_WIDTH, EngineConfig
from beamwright.engine_limits import EngineLimits
from beamwright.errors import InvalidRequestError
from beamwright.field_checks import check_token_ids
from beamwright.models.checkpoint_defaults import CheckpointDefaults
from beamwright.request import Request
from beamwright.sampling_config import SamplingConfig
from beamwright.scheduling.block_pool import blocks_for
from beamwright.scheduling.group import count_blocks
from beamwright.scheduling.plan import RowSettings
from beamwright.text.tokenizer import Tokenizer
from beamwright.worker.kv_transfer import pack_context, unpack_context
from beamwright.worker.runner import ModelRunner


class Admission:
    def __init__(self, config: EngineConfig, runner: ModelRunner, tokenizer: Tokenizer) -> None:
        self._config, self._runner, self._tokenizer = config, runner, tokenizer
        widest = min(
            DEFAULT_MAX_BEAM_WIDTH,
            config.max_batch_size,
            self._count_columns(),
            runner.spec.num_slots or config.max_batch_size,
        )
        self.limits = EngineLimits(
            vocab_size=runner.vocab_size,
            max_seq_len=runner.max_seq_len,
            max_beam_width=config.max_beam_width or widest,
            max_batch_size=config.max_batch_size,
            max_num_tokens=runner.max_num_tokens,
            logits_processors=tuple(config.logits_processors),
        )
        self.adapters = runner.model.adapters
        self.defaults = CheckpointDefaults.load(config, tokenizer, runner.vocab_size)
        self._prompts = PromptReader(self.limits, runner.model.encoder, self.defaults, tokenizer)
        catalogs = config.catalogs, self._prompts.writes_space
        self.guides = GuideCompiler(tokenizer, runner.vocab_size, self.defaults.end_ids, *catalogs)

    def admit(self, request: Request, deliver: Deliver) -> ActiveRequest:
        """What passes is sure to fit the engine alone. Its guide has begun to compile."""
        config, runner, settings = self._config, self._runner, self._resolve(request)
        sampling, prompt, imported = settings.sampling, settings.prompt, None
        conditioning = runner.conditioning_for(sampling)
        num_table_rows = conditioning.num_table_rows if conditioning else 0
        self._check_input_ids(settings, num_table_rows)
        adapter_id = conditioning.adapter.id if conditioning and conditioning.adapter else 0
        settings = replace(settings, adapter_id=adapter_id, has_table=num_table_rows > 0)
        is_transfer = request.context_only or request.context_phase_params is not None
        if is_transfer and (runner.model.obstacle or settings.source):
            kind = "is an encoder-decoder" if settings.source else "runs on the fallback"
            raise InvalidRequestError(
                f"request_type must be context_and_generation: this model {kind}, "
                "whose cache cannot move between engines."
            )
        if request.context_only:
            settings = replace(settings, max_new_tokens=0, most_drafts=0, given_drafts=())
        salt = conditioning.cache_salt if conditioning else b""
        if request.context_phase_params is not None:
            imported = unpack_context(request.context_phase_params, runner, prompt, salt)
        # Only the blocks of requests that speculate hold the draft model's keys and values too.
        prefix_salt = salt + b"drafts" * bool(config.draft_model and settings.most_drafts)
        if settings.source:
            prefix_salt += hashlib.sha256(settings.source.inputs.data).digest()
        if sampling.cache_salt:
            prefix_salt += hashlib.sha256(sampling.cache_salt.encode()).digest()
        tokenizer = self._tokenizer.for_request(sampling)
        asked = sampling.exclude_input_in_output
        excluded = config.exclude_input_in_output if asked is None else asked
        shown = prompt[prompt < runner.vocab_size].tolist()
        searches = sampling.is_beam_search and not request.context_only
        active = (SearchRequest if searches else SequenceRequest)(
            settings=settings,
            cache_salt=prefix_salt
            if config.enable_kv_cache_reuse and not runner.model.obstacle
            else None,
            imported=imported,
            request=request,
            deliver=deliver,
            prompt_text=None if excluded or sampling.stream else tokenizer.shown_text(shown),
            conditioning=conditioning,
            export=partial(pack_context, runner, prompt, salt) if request.context_only else None,
        )
        if sampling.is_guided and not (request.context_only or request.is_cancelled):
            end_ids = sorted(settings.end_ids)
            limit, after_space = settings.max_new_tokens, settings.drops_first_space
            active.guide = self.guides.submit(sampling, end_ids, limit, after_space)
        return active

    def _resolve(self, request: Request) -> RowSettings:
        sampling, read = self.defaults.fill(request.sampling), self._prompts.read(request)
        prompt = read.token_ids
        self.limits.check(sampling, len(prompt))
        most = min(sampling.max_tokens, self.limits.max_seq_len - len(prompt))
        short_until = self._runner.model.short_rope_until
        # One step checks the caller's drafts, so they end where LongRoPE changes positions.
        room = min(most - 1, short_until - len(prompt)) if len(prompt) <= short_until else most - 1
        given = sampling.draft_input_ids[:room]
        end_ids = self.defaults.end_ids if sampling.end_id is None else [sampling.end_id]
        end_ids = [*(() if sampling.ignore_eos else end_ids), *sampling.stop_token_ids]
        settings = RowSettings(
            sampling=sampling,
            prompt=prompt,
            source=read.source,
            drops_first_space=read.drops_first_space,
            timestamps=read.timestamps,
            vocab_size=self.limits.vocab_size,
            max_new_tokens=len(given) + 1 if sampling.draft_input_ids else most,
            seed=secrets.randbits(64) if sampling.seed is None else sampling.seed,
            end_ids=frozenset(each for each in end_ids if 0 <= each < self.limits.vocab_size),
            position_rules=self.defaults.position_rules(sampling, len(prompt), most),
            most_drafts=self._count_drafts(request, sampling, len(prompt), most),
            given_drafts=given,
            short_rope_until=short_until,
            renormalizes=sampling.guided_decoding_guide_type == "catalog"
            and self._config.catalog_scores == "renormalized",
        )
        self._check_cache_room(settings)
        controls = tuple(each.prepare(settings, self._tokenizer) for each in PROCESSORS)
        return replace(settings, controls=controls)

    def _check_input_ids(self, settings: RowSettings, num_table_rows: int) -> None:
        """In an encoder-decoder, a prompt table applies to the encoder's ids."""
        model, source = self._runner.model, settings.source
        if source is None:
            check_token_ids("input_ids", settings.prompt, model.vocab_size + num_table_rows)
            return
        is_text = source.inputs.ndim == 1
        if num_table_rows and not (
            is_text and model.input_vocab_size == model.vocab_size and not model.obstacle
        ):
            raise InvalidRequestError(
                "With an encoder, prompt_embedding_table needs a paged model that reads text, "
                "and has one vocabulary."
            )
        if is_text:
            check_token_ids("input_ids", source.inputs, model.input_vocab_size + num_table_rows)

    def _count_drafts(
        self, request: Request, sampling: SamplingConfig, length: int, most: int
    ) -> int:
        """As many as were asked for, or fewer where the cache could not take them back."""
        spec, model, asked = self._runner.spec, self._runner.model, sampling.num_draft_tokens
        if asked and model.obstacle:
            allowed = "0, as this model runs on the fallback"
            raise InvalidRequestError.for_field("num_draft_tokens", asked, allowed)
        # Its sequences start again together, so none may be ahead.
        changes_rope = sampling.num_rows > 1 and length <= model.short_rope_until < length + most
        # The draft model would have to compute the prompt into blocks and states that are gone.
        is_imported = self._config.draft_model and request.context_phase_params is not None
        if (
            not sampling.may_speculate
            or changes_rope
            or (is_imported and (spec.has_windows or spec.num_slots))
        ):
            return 0
        drafts = self._config.num_draft_tokens if asked is None else asked
        return (
            max(min(drafts, spec.num_slots // sampling.num_rows - 1), 0)
            if spec.num_slots
            else drafts
        )

    def _count_columns(self) -> int:
        return self._runner.spec.num_blocks // len(self._runner.spec.tables)

    def _check_cache_room(self, settings: RowSettings) -> None:
        spec, sampling = self._runner.spec, settings.sampling
        name = "beam_width" if sampling.is_beam_search else "num_return_sequences"
        if 0 < spec.num_slots < sampling.num_rows:
            allowed = f"at most {spec.num_slots}, the recurrent states that the server holds"
            raise InvalidRequestError.for_field(name, sampling.num_rows, allowed)
        # The last token is never fed back, so it has no cache entry.
        longest = len(settings.prompt) + settings.max_new_tokens - 1
        shared, own = count_blocks(settings, [longest] * sampling.num_rows)
        needed = spec.blocks_needed(shared, own, settings.most_drafts + len(settings.given_drafts))
        needed += blocks_for(settings.source.length) if settings.source else 0
        if needed > spec.num_blocks:
            raise InvalidRequestError(
                f"{name} {sampling.num_rows} with max_tokens {sampling.max_tokens} can need "
                f"{-(-needed // len(spec.tables)) * BLOCK_SIZE} tokens of KV cache, "
                f"but the server has {self._count_columns() * BLOCK_SIZE}."
            )
