"""Indexes a folder's text files at the `flex` tier, and answers your questions meanwhile.

camshaft start sentence-transformers/all-MiniLM-L6-v2
python examples/search_while_indexing.py docs

It needs the `openai` package. Type a question and press Enter, or Ctrl-D to end.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from openai import OpenAI

PARAGRAPHS_IN_REQUEST = 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()
client = OpenAI(base_url=arguments.url, api_key="none")
model = client.models.list().data[0].id

paragraphs = [
    (path, " ".join(paragraph.split()))
    for path in sorted(arguments.folder.rglob("*"))
    if path.suffix in (".md", ".txt", ".rst") and path.is_file()
    for paragraph in path.read_text(errors="replace").split("\n\n")
    if paragraph.strip()
]
index: list[np.ndarray] = []  # grows while questions are answered


def embed(texts: list[str], tier: str) -> np.ndarray:
    options = {"service_tier": tier, "truncate_prompt_tokens": -1}
    answer = client.embeddings.create(model=model, input=texts, extra_body=options)
    return np.array([each.embedding for each in answer.data], np.float32)


def build_index() -> None:
    for start in range(0, len(paragraphs), PARAGRAPHS_IN_REQUEST):
        texts = [text for _, text in paragraphs[start : start + PARAGRAPHS_IN_REQUEST]]
        index.append(embed(texts, "flex"))


def answer(question: str) -> None:
    began = time.perf_counter()
    [query] = embed([question], "default")
    took = time.perf_counter() - began
    similarities = np.concatenate([[], *(vectors @ query for vectors in index)])
    print(question)
    print(f"{1000 * took:.0f} ms, {len(similarities)}/{len(paragraphs)} paragraphs indexed")
    for best in np.argsort(-similarities)[:3]:
        path, text = paragraphs[best]
        print(f"  {similarities[best]:.2f} {path}\n       {text[:100]!r}")


with ThreadPoolExecutor() as threads:
    indexing, question = threads.submit(build_index), ""
    for question in filter(None, map(str.strip, sys.stdin)):
        answer(question)
    indexing.result()
if question:
    print("\nThe last question again, on the whole index:")
    answer(question)
