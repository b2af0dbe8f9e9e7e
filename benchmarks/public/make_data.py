"""Writes synthetic data, of the real sets' shapes, for the scripts in scripts.toml.

python benchmarks/public/make_data.py SOURCES DATA
"""

import json
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

SOURCES, DATA = (Path(argument).absolute() for argument in sys.argv[1:3])
random = np.random.default_rng(0)
WORDS = 33_278  # WikiText-2's vocabulary


def folder(*parts, under=DATA):
    path = under.joinpath(*parts)
    path.mkdir(parents=True, exist_ok=True)
    return path


def photos(count, size):
    from PIL import Image

    paths = [folder("photos", str(size[0])) / f"{number}.jpg" for number in range(count)]
    for path in paths:
        coarse = random.integers(0, 255, (size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size, Image.BICUBIC).save(path, quality=90)
    return paths


def words(count, vocabulary):
    return " ".join(f"w{number}" for number in random.zipf(1.1, count) % vocabulary)


def images():
    originals = photos(100, (500, 375))
    for split, count in (("train", 60_000), ("val", 1000)):
        classes = [folder("images", split, str(label)) for label in range(100)]
        for number in range(count):
            os.link(originals[number % 100], classes[number // 7 % 100] / f"{number}.jpg")


def objects():
    originals = photos(50, (640, 480))
    for split, count in (("train", 6000), ("val", 64)):
        pictures, labels = folder("objects/images", split), folder("objects/labels", split)
        for number in range(count):
            os.link(originals[number % 50], pictures / f"{number}.jpg")
            boxes = [
                [random.integers(80), *random.uniform(0.3, 0.7, 2), *random.uniform(0.05, 0.5, 2)] for _ in range(7)
            ]
            (labels / f"{number}.txt").write_text("\n".join(" ".join(map(str, box)) for box in boxes))
    (DATA / "objects/data.yaml").write_text(f"path: {DATA}/objects\ntrain: images/train\nval: images/val\nnc: 80\n")
    (DATA / "objects/train.py").write_text(
        "import sys\n\nfrom ultralytics import YOLO\n\nbatch = int(sys.argv[1]) if sys.argv[1:] else 16\n"
        'YOLO("yolo11n.yaml").train(data="data.yaml", epochs=100, batch=batch, plots=False)\n'
    )


def text():
    (folder("text") / "input.txt").write_text("O God, O God! " + words(200_000, 3000))
    characters = folder("nanoGPT/data/shakespeare_char", under=SOURCES)
    for split in ("train", "val"):
        random.integers(0, 65, 10**6).astype(np.uint16).tofile(characters / f"{split}.bin")
    (characters / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65}))
    every = " ".join(f"w{number}" for number in range(WORDS - 1))
    for split, lines in (("train", 1000), ("valid", 50), ("test", 50)):
        (folder("words") / f"{split}.txt").write_text(
            "\n".join([every, *(words(1000, WORDS - 1) for _ in range(lines))])
        )


def instructions():
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, OPTConfig, PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<u>", "<p>", "<e>", *(f"w{n}" for n in range(5000))])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<u>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<p>", eos_token="<e>").save_pretrained(folder("opt"))
    AutoModelForCausalLM.from_config(OPTConfig(), dtype=torch.float16).save_pretrained(DATA / "opt")
    rows = [{"instruction": words(12, 5000), "output": words(random.integers(5, 220), 5000)} for _ in range(8000)]
    (folder("instructions") / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))


def proteins():
    """Twenty graphs of 600 to 3,500 nodes, with 28 edges a node."""
    raw, processed = (folder("pytorch_geometric/data/PPI", name, under=SOURCES) for name in ("raw", "processed"))
    import torch
    from torch_geometric.data import Data, InMemoryDataset

    for split, count in (("train", 20), ("val", 2), ("test", 2)):
        graphs = [
            Data(torch.randn(n, 50), torch.randint(n, (2, 28 * n)), y=(torch.rand(n, 121) < 0.3).float())
            for n in random.integers(600, 3500, count).tolist()
        ]
        InMemoryDataset.save(graphs, str(processed / f"{split}.pt"))
        for name in ("feats.npy", "graph_id.npy", "graph.json", "labels.npy"):
            (raw / f"{split.replace('val', 'valid')}_{name}").touch()


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        for made in [pool.submit(each) for each in (images, objects, text, instructions, proteins)]:
            made.result()
