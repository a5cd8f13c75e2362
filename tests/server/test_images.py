"""`image_url` in the chat API."""

import base64
import io

import pytest
from PIL import Image

from tests.models.vision import Oracle, make_vision_model, picture
from tests.servers import FORK, serve

TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
)


def encoded(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def test_images_are_answered_and_bad_ones_refused(tmp_path, byte_tokenizer):
    model, image = make_vision_model(tmp_path, "llava", byte_tokenizer), picture(30, 50)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    oracle, good = Oracle(model), encoded(image)
    inputs = oracle.processor(text="Well?<image>", images=image, return_tensors="pt")
    expected = oracle.lm(**inputs).logits[0, -1].log_softmax(-1).max().item()

    flags = ["--max-num-seqs=2", "--chat-template-content-format=openai"]
    with serve(model, flags, FORK) as server, server.client() as http:

        def chat(*files):
            urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
            content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            message = {"role": "user", "content": [{"type": "text", "text": "Well?"}, *content]}
            body = dict(messages=[message], temperature=0, max_tokens=1, logprobs=True)
            return http.post("/v1/chat/completions", json=body)

        huge = encoded(Image.new("1", (20_000, 20_000)))
        for files in ([b""], [good[:60]], [b"no image"], [huge], [good] * 33):
            assert (reply := chat(*files)).status_code == 400, reply.text
        (token,) = chat(good).json()["choices"][0]["logprobs"]["content"]
    assert token["logprob"] == pytest.approx(expected, abs=2e-3)
