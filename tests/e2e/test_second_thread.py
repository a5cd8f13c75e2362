import gc
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.shared import FACTS, PROMPTS, complete, start_engine, tokens


def test_a_thread_goes_on_after_the_main_one_drops_the_engine():
    dropped = threading.Event()

    def work(llm):
        try:
            dropped.wait()
            return complete(llm, PROMPTS)
        finally:
            llm.llm_engine.engine_core.shutdown()

    llm = start_engine()
    expected = complete(llm, PROMPTS)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work, llm)
        del llm
        gc.collect()
        dropped.set()
        outputs = future.result()
    assert tokens(outputs) == tokens(expected)
    assert all(word in output.text for output, word in zip(outputs, FACTS.values(), strict=True))
