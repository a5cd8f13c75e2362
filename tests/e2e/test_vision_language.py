"""SmolVLM, with images and plain text in one batch."""

from PIL import Image, ImageDraw

from tests.e2e.shared import params

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def chat(question, colour=None):
    content = [{"type": "text", "text": question}]
    if colour:
        picture = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(picture).ellipse((96, 96, 416, 416), fill=colour)
        content.insert(0, {"type": "image_pil", "image_pil": picture})
    return [{"role": "user", "content": content}]


def test_each_request_sees_its_own_image():
    from vllm import LLM

    llm = LLM(
        MODEL,
        max_model_len=512,
        max_num_seqs=4,
        mm_processor_kwargs={"size": {"longest_edge": 512}},
    )
    chats = {colour: chat("What color is the circle?", colour) for colour in ("red", "blue")}
    chats["paris"] = chat("What is the capital of France?")
    for word, result in zip(chats, llm.chat(list(chats.values()), params()), strict=True):
        assert word in result.outputs[0].text.lower()
    llm.llm_engine.engine_core.shutdown()
