"""Writes small real data sets, in the formats that the scripts of in_half.toml read.

python benchmarks/public/make_learnable_data.py SOURCES DATA

The pictures are scikit-learn's handwritten digits, and the text is Python's own reference manual.
"""

import json
import struct
import sys
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

SOURCES, DATA = (Path(argument).absolute() for argument in sys.argv[1:3])
LIGHTNING = SOURCES / "pytorch-lightning/examples"
# Stands in for the metric that nlp_example.py would download. Only its validation uses it.
METRIC = """import datasets
import evaluate
class Glue(evaluate.Metric):
    def _info(self):
        features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value("int64")))
        return evaluate.MetricInfo("", "", features)
    def _compute(self, predictions, references):
        return {}
"""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_rows(path, rows):
    write(path, "\n".join(map(json.dumps, rows)))


def digits():
    found = load_digits()
    pictures = [Image.fromarray(np.uint8(15 * each)).resize((28, 28), Image.BICUBIC) for each in found.images]
    for number, (picture, label) in enumerate(zip(pictures, found.target, strict=True)):
        for split in ("train", "val")[: 1 + (number < 50)]:
            (folder := DATA / "digits" / split / str(label)).mkdir(parents=True, exist_ok=True)
            picture.convert("RGB").save(folder / f"{number}.png")
    for split, count in (("train", 60_000), ("t10k", 10_000)):
        chosen = np.arange(count) % len(pictures)
        images = struct.pack(">4i", 2051, count, 28, 28) + np.stack(pictures)[chosen].tobytes()
        labels = struct.pack(">2i", 2049, count) + np.uint8(found.target[chosen]).tobytes()
        for root in (LIGHTNING / "Datasets", LIGHTNING.parent / "Datasets", DATA / "data"):
            write(root / f"MNIST/raw/{split}-images-idx3-ubyte", images)
            write(root / f"MNIST/raw/{split}-labels-idx1-ubyte", labels)


def prose():
    text = "\n".join(topics.values())
    write(DATA / "data/wikitext-2.txt", text)
    sentences = [each for each in " ".join(text.split()).split(". ") if 30 < len(each) < 120]
    write_rows(DATA / "sentences/train.jsonl", [{"instruction": a, "output": b} for a, b in pairwise(sentences)])
    pairs = [
        {"sentence1": first, "sentence2": first if number % 2 else second, "label": number % 2, "idx": number}
        for number, (first, second) in enumerate(pairwise(sentences))
    ]
    write_rows(DATA / "nyu-mll/glue/train.jsonl", pairs)
    write_rows(DATA / "nyu-mll/glue/validation.jsonl", pairs[:32])
    write(DATA / "nyu-mll/glue/README.md", "---\nconfigs:\n- config_name: mrpc\n---\n")
    write(DATA / "glue/glue.py", METRIC)


if __name__ == "__main__":
    digits()
    prose()
