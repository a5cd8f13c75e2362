"""What goes wrong for a user when each patch is off. A test's name starts with its patch's."""

import argparse
import asyncio
import base64
import dataclasses
import io
import json
import os
import pickle
import re
import socket
import stat
import sys
import time
import types
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import vllm.envs
import vllm.v1.core.sched.output
from PIL import Image
from pydantic.dataclasses import rebuild_dataclass
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE
from vllm import AsyncEngineArgs, EngineArgs, SamplingParams
from vllm.config import CacheConfig, KVTransferConfig, PoolerConfig, StructuredOutputsConfig
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models import registry
from vllm.multimodal.media import AudioEmbeddingMediaIO, ImageEmbeddingMediaIO
from vllm.renderers.embed_utils import safe_load_prompt_embeds
from vllm.sampling_params import StructuredOutputsParams
from vllm.triton_utils import HAS_TRITON
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests import stand_in
from tests.adapters import adapted_oracle, make_adapter
from tests.engines import (
    ALWAYS_DRAFT,
    ONE_PROCESS,
    TINY_ENGINE,
    assert_logprobs_match,
    engine,
    generate,
)
from tests.families import load_oracle, make_checkpoint, random_tokens
from tests.heads.blocks import block_draft
from tests.models import heads, vision
from tests.patch import switch
from tests.patch.switch import patch_off
from tests.releases import needs_the_pinned_release
from tests.server.models import make_chat_model
from tests.servers import FORK, serve
from tests.speech import WHISPER, as_file, speak
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.patch import PATCHES, states

pytestmark = pytest.mark.usefixtures("inspected")
needs_no_triton = pytest.mark.skipif(HAS_TRITON, reason="needs a host with no Triton")
MENDED = "later releases have mended the fault, so nothing goes wrong with the patch off"
ONE_IMAGE_SIZE = {"override_qaic_config": dict(height=[24], width=[48])}


def test_every_patch_has_a_test():
    modules = Path(__file__).parent.glob("test_*_off.py")
    tests = re.findall(r"^def (test_patch_\w+)", "".join(map(Path.read_text, modules)), re.M)
    untested = [p.name for p in PATCHES if not any(t.startswith(f"test_{p.name}_") for t in tests)]
    assert untested == []


@pytest.fixture
def off(request):
    """`with off():` switches off the patch that the test is named after."""
    (name,) = (p.name for p in PATCHES if request.node.name.startswith(f"test_{p.name}_"))
    (state,) = (state for state in states() if state.name == name)

    def switch_off():
        if not state.active:
            pytest.skip(f"{name} is not needed: {state.reason}")
        return patch_off(name)

    return switch_off


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama")


def configure(model, **arguments):
    return EngineArgs(str(model), **TINY_ENGINE | arguments).create_engine_config()


# Engine arguments


def test_patch_engine_args_refuses_what_would_be_ignored(off, model):
    with pytest.raises(UnsupportedError, match="cpu_offload_gb"):
        configure(model, cpu_offload_gb=4)
    with off():
        configure(model, cpu_offload_gb=4, max_num_batched_tokens=64)


def test_patch_kv_cache_dtype_adds_mxint8(model):
    """It changes a class in place, so there is no swap to undo."""
    assert configure(model, kv_cache_dtype="mxint8").qaic_plan.spec.formats.mxint8_kv
    field = CacheConfig.__pydantic_fields__["cache_dtype"]
    widened = field.annotation

    def annotate(literal):
        CacheConfig.__dataclass_fields__["cache_dtype"].type = literal
        CacheConfig.__annotations__["cache_dtype"] = field.annotation = literal
        rebuild_dataclass(CacheConfig, force=True)

    annotate(typing.Literal[tuple(set(typing.get_args(widened)) - {"mxint8"})])
    try:
        with pytest.raises(ValueError, match="cache_dtype"):
            configure(model, kv_cache_dtype="mxint8")
    finally:
        annotate(widened)


def test_patch_suffix_decoding_needs_no_other_package(off, model):
    suffix = dict(method="suffix", num_speculative_tokens=3)
    configure(model, speculative_config=dict(suffix))
    with off(), pytest.raises(ImportError, match="Arctic"):
        configure(model, speculative_config=suffix)


def test_patch_model_config_takes_xlm_roberta(off, tiny):
    arguments = EngineArgs(tiny("xlm-roberta", "embed"), runner="pooling", **TINY_ENGINE)
    with off(), pytest.raises(AttributeError, match="position_embedding_type"):
        arguments.create_model_config()
    arguments.create_model_config()


def test_patch_model_files_reads_a_byte_order_mark(off, tmp_path):
    make_checkpoint(tmp_path, "bert", task="embed")
    modules = [dict(idx=0, name="0", path="", type="sentence_transformers.models.Transformer")]
    (tmp_path / "modules.json").write_text(json.dumps(modules), encoding="utf-8-sig")
    arguments = EngineArgs(str(tmp_path), runner="pooling", **TINY_ENGINE)
    with off(), pytest.raises(ValueError, match="BOM"):
        arguments.create_model_config()
    arguments.create_model_config()


def test_patch_model_modules_imports_llava(off, byte_tokenizer, tmp_path, monkeypatch):
    arguments = EngineArgs(vision.make_vision_model(tmp_path, "llava", byte_tokenizer))
    arguments.create_model_config()
    registry.ModelRegistry.models["LlavaForConditionalGeneration"].load_model_cls()
    needs_the_pinned_release(MENDED)
    # Forget that the modules were ever imported, mended or inspected.
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.delattr("transformers.models.pixtral.modeling_pixtral.position_ids_in_meshgrid")
    for name in ("llava", "pixtral"):
        monkeypatch.delitem(sys.modules, f"vllm.model_executor.models.{name}")
    uncached = registry._try_inspect_model_cls.__wrapped__
    monkeypatch.setattr(registry, "_try_inspect_model_cls", uncached)
    with off(), pytest.raises(ValueError, match="failed to be inspected"):
        arguments.create_model_config()


@pytest.mark.parametrize("field", ["prompt_embeds", "image_embeds", "audio_embeds"])
def test_patch_damaged_tensors_blames_the_request(off, field):
    config = mock.Mock(dtype=torch.float32, get_hidden_size=lambda: 4)
    config.hf_text_config = types.SimpleNamespace()
    load = {
        "prompt_embeds": lambda text: safe_load_prompt_embeds(config, text),
        "image_embeds": lambda text: ImageEmbeddingMediaIO().load_base64("", text),
        "audio_embeds": lambda text: AudioEmbeddingMediaIO().load_base64("", text),
    }[field]
    file, tensor = io.BytesIO(), torch.rand(3, 4)
    torch.save(tensor, file)
    assert load(base64.b64encode(file.getvalue())).equal(tensor)
    unreadable = [*map(base64.b64encode, (b"", b"no tensor", file.getvalue()[:200]))]
    for damaged in unreadable:
        with pytest.raises(VLLMValidationError, match=field):
            load(damaged)
    nested = io.BytesIO()
    torch.save(torch.nested.nested_tensor([tensor, tensor[:2]]), nested)
    for bad in (base64.encodebytes(file.getvalue()), base64.b64encode(nested.getvalue())):
        with pytest.raises(VLLMValidationError, match=f"{field}.*no line breaks"):
            load(bad)
    needs_the_pinned_release(MENDED)
    for damaged in unreadable:
        with off(), pytest.raises((EOFError, pickle.UnpicklingError, RuntimeError)):
            load(damaged)


def test_patch_usage_errors_hides_a_password(off, capsys):
    def usage_error():
        with pytest.raises(SystemExit):
            parser.parse_args(['--kv-transfer-config={"store": "redis://:s3cret@host"'])
        return capsys.readouterr().err

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    assert "redis://HIDDEN@host" in usage_error()
    with off():
        assert "s3cret" in usage_error()


@pytest.mark.parametrize(
    ("flags", "environ", "named"),
    [
        (dict(), dict(VLLM_USE_RUST_FRONTEND="1"), "Rust"),
        (dict(grpc_port=1), {}, "Rust"),
        (dict(grpc=True, api_key=["key"]), {}, "gRPC"),
        (dict(grpc=True), dict(VLLM_API_KEY="key"), "gRPC"),
    ],
)
def test_patch_other_servers_refuses_one_that_would_stay_open(off, flags, environ, named):
    given = argparse.Namespace(**dict(api_key=None) | flags)
    # An engine in this process has made vLLM cache its variables.
    vllm.envs.disable_envs_cache()
    with mock.patch.dict(os.environ, environ):
        with pytest.raises(UnsupportedError, match=named):
            AsyncEngineArgs.from_cli_args(given)
        with off():
            AsyncEngineArgs.from_cli_args(given)


def test_patch_server_socket_keeps_the_port_from_a_forked_engine(off):
    def is_inherited():
        with socket.create_server(("127.0.0.1", 0)) as own:
            AsyncEngineArgs.from_cli_args(argparse.Namespace(port=own.getsockname()[1]))
            if not (child := os.fork()):
                os._exit(stat.S_ISSOCK(os.fstat(own.fileno()).st_mode))
            return bool(os.waitpid(child, 0)[1])

    assert not is_inherited()
    with off():
        assert is_inherited()


def test_patch_round_trip_lets_engine_arguments_take_their_own_dict(off, model):
    configs = dict(
        kv_transfer_config=KVTransferConfig(kv_connector="QaicConnector", kv_role="kv_both"),
        structured_outputs_config=StructuredOutputsConfig(backend="guidance"),
        compilation_config=dict(cudagraph_capture_sizes=[1]),
        pooler_config=PoolerConfig(use_activation=False),
    )
    for kind, more in ((EngineArgs, {}), (AsyncEngineArgs, {}), (EngineArgs, configs)):
        given = kind(model, **TINY_ENGINE | more)
        assert kind(**dataclasses.asdict(given)) == given
    plain = dataclasses.asdict(EngineArgs(model, **TINY_ENGINE))
    EngineArgs(**plain).create_engine_config()
    with off(), pytest.raises(ValueError):
        EngineArgs(**plain).create_engine_config()


# LLM


def test_patch_round_trip_takes_a_dict_of_engine_arguments(off, model):
    arguments = dataclasses.asdict(EngineArgs(model, **TINY_ENGINE))
    with off(), pytest.raises(ValueError), engine(**arguments):
        pass
    with engine(**arguments):
        pass


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a host with no accelerator")
def test_patch_mem_utils_lets_the_worker_load(off, model):
    with (
        off(),
        pytest.raises((RuntimeError, ValueError), match="accelerator"),
        engine(model, ONE_PROCESS),
    ):
        pass


def test_patch_parallel_state_lets_a_connector_start(off, model):
    transfer = dict(kv_connector="QaicConnector", kv_role="kv_both")
    with (
        off(),
        pytest.raises(RuntimeError, match="device string: qaic"),
        engine(model, ONE_PROCESS, kv_transfer_config=transfer),
    ):
        pass
    torch.distributed.destroy_process_group()


def test_patch_parallel_state_lets_an_engine_shut_down(off, model, monkeypatch):
    def as_in_a_cpu_build_of_torch():
        raise RuntimeError("no accelerator")

    monkeypatch.setattr(torch.accelerator, "empty_cache", as_in_a_cpu_build_of_torch)
    with (
        engine(model, ONE_PROCESS) as llm,
        off(),
        pytest.raises(RuntimeError, match="no accelerator"),
    ):
        llm.llm_engine.engine_core.shutdown()


@needs_no_triton
def test_patch_block_table_copies_a_prefix(off, model):
    with engine(model, ONE_PROCESS) as llm:
        # Two requests share a prefix, so it is copied from one's slot to the other's.
        _, second = generate(llm, [random_tokens(40, seed=1)] * 2, max_tokens=6, logprobs=2)
        assert second.num_cached_tokens
        assert_logprobs_match(second, load_oracle(model))
        with off(), pytest.raises(TypeError, match="not subscriptable"):
            generate(llm, [random_tokens(40, seed=2)] * 2, max_tokens=6)


@needs_no_triton
def test_patch_rejection_sampler_verifies_drafts(off, model):
    settings = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=1)
    settings |= dict(rejection_sample_method="synthetic", synthetic_acceptance_length=2)
    with engine(model, ONE_PROCESS, speculative_config=settings, **ALWAYS_DRAFT) as llm:
        generate(llm, [[5, 6, 5]], allowed_token_ids=[5, 6], max_tokens=8)
        with off(), pytest.raises(TypeError, match="not subscriptable"):
            generate(llm, [[5, 6, 5]], allowed_token_ids=[5, 6], max_tokens=8)


@pytest.fixture(scope="module")
def llm(model, byte_tokenizer):
    settings = dict(tokenizer=byte_tokenizer, skip_tokenizer_init=False, enable_lora=True)
    with engine(
        model, ONE_PROCESS, structured_outputs_config=dict(backend="xgrammar"), **settings
    ) as llm:
        yield llm


def constrained(llm, **grammar):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**grammar))
    return llm.generate("Hi", params, use_tqdm=False)[0].outputs[0]


def test_patch_choices_takes_a_line_break(off, llm):
    assert constrained(llm, choice=["a\nb"]).text == "a\nb"
    needs_the_pinned_release(MENDED)
    with off(), pytest.raises(Exception, match="grammar"):
        constrained(llm, choice=["a\nb"])


def test_patch_input_processor_applies_an_adapter(off, llm, model, tmp_path):
    lora = make_adapter(tmp_path, model)
    (adapted,) = generate(llm, [[5, 6]], loras=lora, max_tokens=2, logprobs=2)
    assert_logprobs_match(adapted, adapted_oracle(model, lora))
    with off():
        (ignored,) = generate(llm, [[5, 6]], loras=lora, max_tokens=2, logprobs=2)
    assert_logprobs_match(ignored, load_oracle(model))


def remove_adapter(lora, cache_root):
    """Delete an adapter's own matrices, and those of its snapshot."""
    Path(lora.lora_path, "adapter_model.safetensors").unlink()
    for manifest in cache_root.glob("qaic/adapters/*/manifest.json"):
        # Another test may have damaged a manifest.
        if json.dumps(lora.lora_path) in manifest.read_text():
            manifest.with_name("matrices.safetensors").unlink()


def test_patch_failed_requests_ends_a_request(off, llm, model, tmp_path, cache_root):
    core, lora = llm.llm_engine, make_adapter(tmp_path, model, 2)
    core.add_request("a", {"prompt_token_ids": [5]}, SamplingParams(max_tokens=2), None, lora)
    remove_adapter(lora, cache_root)
    with off():
        assert not any(core.step() for _ in range(20))
    assert core.has_unfinished_requests()
    core.abort_request(["a"])


def test_patch_guidance_fails_a_text_that_is_cut_short(off, tmp_path):
    settings = dict(skip_tokenizer_init=False, structured_outputs_config=dict(backend="guidance"))
    with engine(make_chat_model(tmp_path), ONE_PROCESS, **settings) as llm:
        # The tokenizer has no token for this byte.
        assert not llm.get_tokenizer().encode("\x04")
        assert constrained(llm, regex="[ab]c").finish_reason == "stop"
        assert constrained(llm, regex=r"[ab]\x04").finish_reason == "error"
        needs_the_pinned_release(MENDED)
        with off():
            assert constrained(llm, regex=r"[ab]\x04").finish_reason == "stop"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, byte_tokenizer):
    return vision.make_vision_model(tmp_path_factory.mktemp("qwen"), "qwen3_vl", byte_tokenizer)


@pytest.fixture(scope="module")
def describe(qwen):
    """Sends an image as the vendor's scripts do: as embeddings, with -1 for its grid."""
    image = dict(image_embeds=torch.ones(18, 3 * 64), image_grid_thw=torch.full((1, 3), -1))
    prompt = vision.prompt("qwen3_vl", vision.picture(24, 48))
    prompt["multi_modal_data"] = {"image": image}
    settings = dict(skip_tokenizer_init=False, additional_config=ONE_IMAGE_SIZE)
    with engine(qwen, enable_mm_embeds=True, **settings) as llm:
        yield lambda: llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)


def test_patch_media_inputs_finds_an_images_grid(off, describe):
    assert describe()
    with off(), pytest.raises(Exception, match=r"image|grid|size"):
        describe()


def test_patch_embeddings_only_takes_a_prompt_with_no_pixels(off, describe):
    assert describe()
    with off(), pytest.raises(ValueError, match="Qwen3VLProcessor"):
        describe()


@pytest.fixture(scope="module")
def watch(tmp_path_factory, byte_tokenizer):
    """Sends SmolVLM2 a `video_url`, and gives the text of the prompt."""
    folder = tmp_path_factory.mktemp("smolvlm")
    model = vision.make_vision_model(folder, "smolvlm", byte_tokenizer)
    branch = "{% elif line['type'] == 'video' %}{{ '<video>' }}"
    (folder / "chat_template.jinja").write_text(DEFAULT_CHAT_TEMPLATE.replace(branch, ""))
    file = io.BytesIO()
    vision.picture(16, 24).save(file, "JPEG")
    frame = base64.b64encode(file.getvalue()).decode()
    url = f"data:video/jpeg;base64,{frame},{frame}"
    chat = [dict(role="user", content=[{"type": "video_url", "video_url": {"url": url}}])]
    with engine(model, skip_tokenizer_init=False, max_model_len=vision.LONG_CONTEXT) as llm:
        yield lambda: llm.get_tokenizer().decode(
            llm.chat(chat, SamplingParams(max_tokens=1), use_tqdm=False)[0].prompt_token_ids
        )


def test_patch_video_template_keeps_the_video_in_the_prompt(off, watch):
    assert "series of two frames" in watch()
    with off(), pytest.raises(ValueError, match="chat template"):
        watch()


def test_patch_video_loader_finds_the_processor(off, watch):
    assert watch()
    with off(), pytest.raises(TypeError, match="dict"):
        watch()


# The server's routes


def serve_with_switches(model, flags, environ, *always_off):
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-m", switch.__name__, " ".join(always_off)]
    flags = [*flags, "--max-num-seqs=2", f"--middleware={switch.__name__}.by_header"]
    return serve(model, flags, environ | FORK | {"PYTHONPATH": path}, command=command)


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    return stand_in.install(tmp_path_factory.mktemp("sdk"))


@pytest.fixture(scope="module")
def server(qwen, card):
    flags = ["--max-model-len=64", "--long-prefill-token-threshold=16", "--enable-lora"]
    flags += [f"--additional-config={json.dumps(ONE_IMAGE_SIZE)}", "--enable-log-requests"]
    flags += ['--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}']
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=pythonic"]
    flags += ["--chat-template={{ messages[0].content }}"]
    flags += ["--shutdown-timeout=0"]
    environ = card.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    always_off = ("patch_request_bodies", "patch_shutdown")
    with serve_with_switches(qwen, flags, environ, *always_off) as server:
        yield server


@pytest.fixture
def http(server):
    with server.client() as client:
        yield client


def on_and_off(http, name, route, method="POST", **body):
    """The replies to one request, with the patch on and with it off."""
    return [http.request(method, route, headers=h, **body) for h in ({}, {switch.HEADER: name})]


def statuses(*arguments, **body):
    return [reply.status_code for reply in on_and_off(*arguments, **body)]


def test_patch_beam_search_refuses_what_would_be_ignored(http):
    body = dict(prompt="Hi", max_tokens=2, use_beam_search=True, logit_bias={5: 9})
    assert statuses(http, "patch_beam_search", "/v1/completions", json=body) == [400, 200]


@pytest.mark.parametrize("status", [400, 500], ids=["on", "off"])
def test_patch_request_errors_blames_a_lost_adapter(
    http, server, qwen, tmp_path, cache_root, status
):
    lost, other = (
        make_adapter(
            tmp_path / str(n), vision.Oracle(qwen).lm, n, r=4, target_modules=["down_proj"]
        )
        for n in (status, status + 1)
    )
    # The second takes the first one's LoRA index.
    for lora in (lost, other):
        body = dict(lora_name=lora.lora_name, lora_path=lora.lora_path)
        http.post("/v1/load_lora_adapter", json=body).raise_for_status()
    http.post("/pause?mode=keep").raise_for_status()
    with ThreadPoolExecutor(1) as pool:
        body = dict(model=lost.lora_name, prompt="Hi", request_id=f"lost{status}")
        headers = {switch.HEADER: "patch_request_errors"} if status == 500 else {}
        reply = pool.submit(http.post, "/v1/completions", json=body, headers=headers)
        while f"Added request cmpl-lost{status}" not in server.log.read_text() and not reply.done():
            time.sleep(0.05)
        remove_adapter(lost, cache_root)
        http.post("/resume").raise_for_status()
    assert reply.result().status_code == status
    assert ("is damaged" in reply.result().text) == (status == 400)
    assert http.post("/v1/completions", json=dict(model=other.lora_name, prompt="Hi")).is_success


@pytest.mark.parametrize("stream", [False, True])
def test_patch_tool_use_ends_a_forced_call(http, stream):
    schema = dict(
        type="object", properties={"a": {"const": 1}}, required=["a"], additionalProperties=False
    )
    body = dict(
        model=http.get("/v1/models").json()["data"][0]["id"],
        max_tokens=40,
        temperature=0,
        stream=stream,
    )
    body |= dict(
        messages=[dict(role="user", content="Hi")], tools=[dict(name="f", input_schema=schema)]
    )
    body |= dict(tool_choice=dict(type="tool", name="f"))

    def stop_reason(**headers):
        reply = http.post("/v1/messages", json=body, headers=headers).raise_for_status()
        return re.findall(r'"stop_reason":"(\w+)"', reply.text)

    assert stop_reason() == ["tool_use"]
    needs_the_pinned_release(MENDED)
    assert stop_reason(**{switch.HEADER: "patch_tool_use"}) == ["end_turn"]


def test_patch_tool_use_keeps_the_reason_of_an_error():
    needs_the_pinned_release(MENDED)
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages as Serving

    async def chunks():
        yield 'data: {"error": {"message": "The output is NaN.", "code": 400}}\n\n'

    async def events():
        return [event async for event in Serving.message_stream_converter(None, chunks())]

    (event,) = asyncio.run(events())
    assert '{"type": "invalid_request_error", "message": "The output is NaN."}' in event


def test_patch_lora_routes_blames_the_adapter(http, tmp_path):
    body = dict(lora_name="empty", lora_path=str(tmp_path))
    assert statuses(http, "patch_lora_routes", "/v1/load_lora_adapter", json=body) == [400, 500]


def test_patch_huge_images_blames_the_image(http):
    file = io.BytesIO()
    Image.new("1", (14_000, 14_000)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    message = dict(role="user", content=[{"type": "image_url", "image_url": {"url": url}}])
    body = dict(messages=[message])
    on, off = statuses(http, "patch_huge_images", "/v1/chat/completions", json=body)
    assert on == 400
    needs_the_pinned_release(MENDED)
    assert off == 500


def test_patch_request_bodies_blames_the_body(http):
    """tests/server has the 400 that it gets with the patch on."""
    body = "[" * 2000 + "]" * 2000
    reply = http.post("/invocations", content=body, headers={"content-type": "application/json"})
    assert reply.status_code == 500


def test_patch_health_sees_a_chip_that_was_lost_while_idle(http, card):
    with card.fault("device_lost", after_runs=0):
        assert statuses(http, "patch_health", "/health", "GET") == [503, 200]


def test_patch_shutdown_lets_the_worker_close_its_program(http, server, card):
    """It stops the server, so it comes last. tests/server has the same with the patch on."""
    card.configure(run_ms=1000)
    body = dict(prompt="Hi", max_tokens=30, ignore_eos=True, stream=True)
    with http.stream("POST", "/v1/completions", json=body) as reply:
        lines = reply.iter_lines()
        next(lines)
        server.process.terminate()
        while card.held():
            time.sleep(0.05)
    assert card.events()[-1]["event"] != "deactivate"


@pytest.mark.parametrize("always_off", [(), ("patch_late_interaction",)], ids=["on", "off"])
def test_patch_late_interaction_scores_and_ranks(always_off, tmp_path, byte_tokenizer):
    model, max_sim = heads.colbert(tmp_path, byte_tokenizer)
    texts = ["x", "A cat sleeps."]
    flags = ["--max-model-len=16"]
    with serve_with_switches(model, flags, {}, *always_off) as server, server.client() as http:
        scored = http.post("/score", json=dict(text_1="Who?", text_2=texts))
        # Cohere's client sends null for what is unset.
        unset = dict(max_tokens_per_doc=None, top_n=None)
        ranked = http.post("/rerank", json=dict(query="Who?", documents=texts, **unset))
    if always_off:
        assert scored.status_code == ranked.status_code == 400
        return
    expected = pytest.approx([max_sim("Who?", text) for text in texts], abs=1e-3)
    assert [entry["score"] for entry in scored.json()["data"]] == expected
    by_index = sorted(ranked.json()["results"], key=lambda entry: entry["index"])
    assert [entry["relevance_score"] for entry in by_index] == expected


def test_patch_transcription_keeps_the_text_after_the_last_timestamp():
    fields = dict(language="en", temperature=0, max_completion_tokens=3)
    body = dict(
        files={"file": as_file(speak("The weather is very nice today."))},
        data=fields | dict(response_format="verbose_json"),
    )
    with serve_with_switches(WHISPER, [], {}) as server, server.client() as http:
        on, off = on_and_off(http, "patch_transcription", "/v1/audio/transcriptions", **body)
    assert on.json()["text"].strip() and not off.json()["text"]


def test_patch_lora_calls_makes_a_replaced_adapter_take_effect(off, model, tmp_path):
    def assert_serves(number):
        renewed = make_adapter(tmp_path, model, number)
        llm.llm_engine.add_lora(lora)
        (result,) = generate(llm, [random_tokens(9)], loras=lora, max_tokens=2, logprobs=5)
        assert_logprobs_match(result, adapted_oracle(model, renewed))

    lora = make_adapter(tmp_path, model)
    with engine(model, enable_lora=True) as llm:
        assert_serves(1)
        assert_serves(2)
        with off(), pytest.raises(AssertionError):
            assert_serves(3)


def test_patch_whole_requests_keeps_the_embeddings_of_a_cached_prefix(off, model):
    if not hasattr(vllm.v1.core.sched.output, "strip_covered_mm_data"):
        pytest.skip("this vLLM sends whole requests")
    embeds = torch.randn(40, 64, generator=torch.manual_seed(0)) / 5
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    with engine(model, ONE_PROCESS, enable_prompt_embeds=True) as llm:

        def answer():
            return llm.generate({"prompt_embeds": embeds}, params)[0].outputs[0].token_ids

        first = answer()
        assert answer() == first
        with off(), pytest.raises(Exception):  # noqa: B017
            assert answer() == first


@needs_no_triton
def test_patch_block_drafts_lets_dspark_start_with_no_triton(off, tiny, tmp_path):
    draft = block_draft(tiny("llama"), tmp_path, "deepseek").settings

    def configure():
        return EngineArgs(
            tiny("llama"), **TINY_ENGINE, speculative_config=draft
        ).create_engine_config()

    assert configure().qaic_plan.draft
    needs_the_pinned_release(MENDED)
    with off(), pytest.raises(ValueError, match="requires Triton"):
        configure()
