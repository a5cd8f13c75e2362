"""Answer a question from a few documents, with three models at one address. Start them first:

vllm-qaic serve examples/rag.yaml
"""

import argparse
import sys

import numpy as np
import openai

DOCUMENTS = [
    "The office opens at 8:30 and closes at 18:00, from Monday to Friday.",
    "Each employee gets 28 days of paid holiday a year.",
    "Expenses are paid back within 14 days, if they come with a receipt.",
    "The office is closed on public holidays.",
    "Laptops are replaced every three years.",
    "Visitors sign in at the desk on the ground floor.",
]


def nearest(client: openai.OpenAI, question: str, count: int) -> list[str]:
    """The documents whose embeddings are most like the question's."""
    reply = client.embeddings.create(model="embed", input=[question, *DOCUMENTS])
    asked, *vectors = (np.array(item.embedding) for item in reply.data)
    return [DOCUMENTS[at] for at in np.argsort(-np.dot(vectors, asked))[:count]]


def best(client: openai.OpenAI, question: str, documents: list[str]) -> str:
    """The one that the reranker puts first. The client has no method for that route."""
    body = {"model": "rerank", "query": question, "documents": documents, "top_n": 1}
    reply = client.post("/rerank", body=body, cast_to=dict[str, object])
    return documents[reply["results"][0]["index"]]


def answer(client: openai.OpenAI, question: str, document: str) -> str:
    """The chat model's answer, given that document."""
    prompt = f"{document}\n\nAnswer from the text above, in one sentence. {question}"
    reply = client.chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": prompt}],
        max_completion_tokens=48,
        temperature=0,
    )
    return reply.choices[0].message.content


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question", nargs="?", default="How many days of holiday do I get?")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="none", help="if the server was started with one")
    args = parser.parse_args()
    client = openai.OpenAI(base_url=args.base_url, api_key=args.api_key)
    try:
        document = best(client, args.question, nearest(client, args.question, 3))
        print(f"Source: {document}\nAnswer: {answer(client, args.question, document)}")
    except openai.APIError as error:
        sys.exit(f"{args.base_url}: {error}")


if __name__ == "__main__":
    main()
