"""Each row of the table of conflicts has its effect, on records that no engine has made."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.padding import LLAMA_3_8B
from tests.devices import config_of, tiny_spec
from tests.plans import ULTRA
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings
from vllm_qaic.features.spec_decode.methods import method_named
from vllm_qaic.graph.passes.prompt_embeds import PromptEmbeddings
from vllm_qaic.models.info import AttentionLayerInfo, EncoderInfo
from vllm_qaic.planner import combinations
from vllm_qaic.planner import features as f
from vllm_qaic.planner.combinations import CONFLICTS, resolve_conflicts
from vllm_qaic.planner.features import Engine, Feature
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.settings import (
    MAIN,
    CacheSettings,
    ContextRule,
    LoraSettings,
    MediaSettings,
    Precompiled,
    Settings,
    SpeculationSettings,
)

PLAIN = Engine(Settings(), replace(LLAMA_3_8B, prompt_embeds=PromptEmbeddings(4096)), ULTRA)
IMAGES = MediaSettings(("image",))
CONSUMER = mock.Mock(KVTransferSettings, consumes=True)


def arguments(**fields):
    return lambda engine: engine._replace(settings=replace(engine.settings, **fields))


def keys(**fields):
    return lambda engine: engine._replace(settings=engine.settings.with_keys(**fields))


def model(**fields):
    return lambda engine: engine._replace(model=replace(engine.model, **fields))


def device(**fields):
    return lambda engine: engine._replace(device=replace(engine.device, **fields))


def drafting(method, **fields):
    def switch_on(engine):
        before = engine.settings.speculation or SpeculationSettings(method_named("ngram"), 3)
        after = before._replace(method=method_named(method), **fields)
        return arguments(speculation=after)(engine)

    return switch_on


def consuming_images(engine):
    windows = model(attention_layers=(AttentionLayerInfo(16, 1),))
    return windows(arguments(media=IMAGES, transfer=CONSUMER)(engine))


SWITCH_ON = {
    f.LORA: arguments(lora=LoraSettings(1, 8)),
    f.PREFIX_CACHING: arguments(cache=CacheSettings(prefix_caching=True)),
    f.POOL_SIZE: arguments(cache=CacheSettings(kv_cache_memory_bytes=2**30)),
    f.SPECULATION: drafting("ngram"),
    f.DRAFT_MODEL: drafting("draft_model"),
    f.DRAFT_HEAD: drafting("eagle3"),
    f.DRAFT_REFINE: drafting("eagle3", config=config_of(mxfp6_refine=True)),
    f.RECURRENT_DRAFT: drafting("draft_model", model=replace(LLAMA_3_8B, recurrent_layers=1)),
    f.KV_TRANSFER: arguments(transfer=CONSUMER),
    f.PROMPT_EMBEDS: arguments(takes_prompt_embeds=True),
    f.PROCESSORS: arguments(has_logits_processors=True),
    f.CONTEXTS: keys(decode_contexts=(1024,)),
    f.BATCH_SIZES: keys(decode_batch_sizes=(2,)),
    f.PREFILL_ONLY: keys(prefill_only=True),
    f.SAMPLER: keys(include_sampler=True),
    f.NUCLEUS: keys(sample_without_top_k=True),
    f.NO_FLOAT32: keys(node_precision_info=False),
    f.BASELINE: keys(preset="baseline"),
    f.SUBFUNCTIONS: keys(subfunctions=True),
    f.DENSE_EXPERTS: keys(expert_form="dense"),
    f.DEVICE_POOLING: keys(pooling_device="qaic"),
    f.IMAGES: arguments(media=IMAGES),
    f.PAGED_KV: keys(paged_kv=True),
    f.MIXED_BATCHES: keys(mixed_batches=True),
    f.REFINE: keys(mxfp6_refine=True),
    f.STAGES: keys(stages=2),
    f.EXPERT_PARALLEL: keys(expert_parallel=True),
    f.MM_EMBEDS: arguments(media=MediaSettings((), enable_mm_embeds=True)),
    f.SKIP_VISION: keys(skip_vision=True),
    f.SKIP_LANG: keys(skip_lang=True),
    f.GENERATION: arguments(task="generate"),
    f.POOLING: arguments(task="encode"),
    f.TEXT_POOLING: arguments(task="pool"),
    f.MEDIA: arguments(media=IMAGES),
    f.PRIORITISED_MEDIA: arguments(media=IMAGES, has_priorities=True),
    f.CONSUMED_IMAGES: consuming_images,
    f.WHISPER: model(encoder=EncoderInfo(is_speech=True)),
    f.RECURRENT: model(recurrent_layers=1),
    f.NO_ATTENTION: model(size=replace(LLAMA_3_8B.size, layers=0)),
    f.REUSED_LAYERS: model(reuses_layers=True),
    f.JOINED_IMAGES: model(encoder=EncoderInfo(joined_tokens=256)),
    f.PIXELS_ONLY: model(encoder=EncoderInfo()),
    f.READS_TOKEN_IDS: model(prompt_embeds=None),
    f.NO_SLICES: device(can_transfer=False),
    f.VENDORS_PROGRAM: arguments(
        precompiled={MAIN: Precompiled(Path(), "card", tiny_spec(), {}, chips=None)}
    ),
}


def test_every_feature_is_in_the_table():
    listed = {feature for row in CONFLICTS for feature in (row.first, row.second, row.unless)}
    features = {value for value in vars(f).values() if isinstance(value, Feature)}
    assert listed - {None} == features == {*SWITCH_ON}


@pytest.mark.parametrize("row", CONFLICTS, ids=lambda row: f"{row.first.name}, {row.second.name}")
def test_a_conflict_needs_both_its_features(row, monkeypatch):
    monkeypatch.setattr(combinations, "CONFLICTS", (row,))
    assert resolve_conflicts(*PLAIN)[1] == []
    both = SWITCH_ON[row.second](SWITCH_ON[row.first](PLAIN))
    if row.gives_way:
        settings, (note,) = resolve_conflicts(*both)
        assert row.reason in note and not row.first.is_on(both._replace(settings=settings))
    else:
        with pytest.raises(UnsupportedError, match=row.reason):
            resolve_conflicts(*both)
    if row.unless:
        excused = SWITCH_ON[row.unless](both)
        assert resolve_conflicts(*excused) == (excused.settings, [])


def test_the_planner_consults_the_table_and_changes_no_record():
    engine = SWITCH_ON[f.SAMPLER](SWITCH_ON[f.SPECULATION](PLAIN))
    first = plan(*engine)
    assert not first.settings.config.sampler.include_sampler
    assert engine.settings.config.sampler.include_sampler and plan(*engine) == first


def test_an_engine_that_encodes_images_takes_the_flags_of_its_decoder():
    engine = PLAIN
    for feature in (f.SPECULATION, f.KV_TRANSFER, f.POOL_SIZE, f.PAGED_KV, f.JOINED_IMAGES):
        engine = SWITCH_ON[feature](engine)
    assert resolve_conflicts(*SWITCH_ON[f.POOLING](engine))[1] == []


@pytest.mark.parametrize(("window", "caches"), [(1024, False), (8192, True)])
def test_a_consumer_of_images_caches_prefixes_unless_its_context_gets_rings(window, caches):
    engine = SWITCH_ON[f.PREFIX_CACHING](consuming_images(PLAIN))
    engine = model(attention_layers=(AttentionLayerInfo(window, 1),))(engine)
    engine = arguments(context=2**17, context_rule=ContextRule.UNSET)(engine)
    assert resolve_conflicts(*engine)[0].cache.prefix_caching == caches
