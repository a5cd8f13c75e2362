"""Ask a vision-language model about a picture. One engine holds its encoder and its decoder."""

import argparse

from PIL import Image, ImageDraw
from vllm import LLM, SamplingParams


def drawn_picture() -> Image.Image:
    """A red circle on white."""
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((96, 96, 416, 416), fill="red")
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--image", help="a file; by default, a red circle is drawn")
    parser.add_argument("--question", default="What color is the circle?")
    args = parser.parse_args()
    picture = Image.open(args.image) if args.image else drawn_picture()

    # SmolVLM would cut every image into 17 tiles, and each takes the simulator seconds.
    one_tile = {"size": {"longest_edge": 512}} if "SmolVLM" in args.model else None
    llm = LLM(args.model, max_model_len=2048, max_num_seqs=4, mm_processor_kwargs=one_tile)
    content = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": args.question}]
    params = SamplingParams(temperature=0, max_tokens=48)
    (result,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    print(f"\nQ: {args.question}\nA: {result.outputs[0].text.strip()}")


if __name__ == "__main__":
    main()
