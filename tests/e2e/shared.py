"""The model and the engine settings of every job, so that one compile serves them all."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS = 4
CHUNK = 128
ENGINE = dict(quantization="mxfp6", kv_cache_dtype="mxint8", max_model_len=512, max_num_seqs=SLOTS)
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]

FILLER = "The river runs past the mill, under the old bridge and on to the sea. " * 9
# Each prompt with a word that its continuation must hold. They outnumber the slots, and the last
# has its answer in an earlier prefill chunk than its question. Without Spain, MXFP6 puts "the"
# within 0.2 of "Paris", and a device's rounding decides.
FACTS = {
    "The capital of Spain is Madrid. The capital of France is": "Paris",
    "Monday, Tuesday, Wednesday,": "Thursday",
    "one, two, three, four,": "five",
    "January, February, March,": "April",
    "The capital of Japan is": "Tokyo",
    f"The miller's name is Marta. {FILLER}The miller's name is": "Marta",
}
PROMPTS = list(FACTS)


def start_engine(**arguments):
    # Imported late, so that collecting the jobs stays quick.
    from vllm import LLM

    return LLM(MODEL, **ENGINE | arguments)


def params(**settings):
    from vllm import SamplingParams

    return SamplingParams(**dict(temperature=0, max_tokens=12, ignore_eos=True) | settings)


def complete(llm, prompts, **settings):
    results = llm.generate(prompts, params(**settings), use_tqdm=False)
    return [result.outputs[0] for result in results]


def tokens(outputs):
    return [list(output.token_ids) for output in outputs]
