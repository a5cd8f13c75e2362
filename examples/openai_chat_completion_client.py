"""Ask a running server one question with the openai client. Start the server first:

vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1
"""

import argparse
import sys

import openai


def ask(client: openai.OpenAI, question: str, max_tokens: int, stream: bool) -> None:
    """Print the answer of the first model that the server lists."""
    answer = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": question}],
        max_completion_tokens=max_tokens,
        temperature=0,
        stream=stream,
    )
    if stream:
        for chunk in answer:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        print()
    else:
        print(answer.choices[0].message.content)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="none", help="if the server was started with one")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--stream", action="store_true", help="print the answer as it comes")
    args = parser.parse_args()
    client = openai.OpenAI(base_url=args.base_url, api_key=args.api_key)
    try:
        ask(client, args.question, args.max_tokens, args.stream)
    except openai.APIError as error:
        sys.exit(f"{args.base_url}: {error}")


if __name__ == "__main__":
    main()
