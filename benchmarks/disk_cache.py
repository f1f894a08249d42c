"""CLIP Disk Cache on a real server that has just been restarted: a hit against a miss."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import ROOT, find_comfyui, import_folder, table

TOKENS = 256

# Its output shows that a hit has the bits of the miss.
DIGEST = """
import hashlib
class Digest:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"conditioning": ("CONDITIONING",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    def run(self, conditioning):
        cond = conditioning[0][0].cpu()
        return {"ui": {"found": [cond.shape[1], hashlib.sha256(cond.numpy()).hexdigest()]}}
class Loaded(Digest):
    INPUT_TYPES = classmethod(lambda cls: {"required": {"clip": ("CLIP",)}})
    def run(self, clip):
        return {"ui": {"found": []}}
NODE_CLASS_MAPPINGS = {"Digest": Digest, "Loaded": Loaded}
"""


def timed(server: Any, word: str | None) -> tuple[float, list[Any]]:
    """Time a run by the server's own clock. Without a word, it only loads the encoder."""
    from support.server import node

    graph = {
        "loader": node("CLIPLoaderGGUF", clip_name="model.gguf", type="lumina2"),
        "cache": node("CLIPCacheGGUF", clip=["loader", 0], max_size_gb=10),
        "result": node("Loaded", clip=["cache", 0]),
    }
    if word:
        text = " ".join([word] * (TOKENS - 1))  # And a BOS.
        graph["text"] = node("CLIPTextEncode", text=text, clip=["cache", 0])
        graph["result"] = node("Digest", conditioning=["text", 0])
    run = server.finish(server.submit(graph))
    times = {kind: details["timestamp"] for kind, details in run["status"]["messages"]}
    seconds = (times["execution_success"] - times["execution_start"]) / 1000
    return seconds, run["outputs"]["result"]["found"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3)
    args = parser.parse_args()
    import_folder("lazygguf", ROOT, run=False)
    os.environ["COMFYUI_PATH"] = str(args.comfyui)
    sys.path.append(str(ROOT / "tests"))
    from models import MODELS, write_model
    from support.server import serving

    options = ["--cpu"] if args.device == "cpu" else []
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        for name in ("custom_nodes", "models/text_encoders"):
            (base / name).mkdir(parents=True)
        (base / "custom_nodes/digest.py").write_text(DIGEST)
        write_model(base / "models/text_encoders/model.gguf", MODELS["gemma2-2b"], "Q4_K_M")
        with serving(base, options) as server:
            timed(server, None)
            first, expected = timed(server, "a")
        for word in "bcdefghij"[: args.repeats]:
            with serving(base, options) as server:
                runs = {"The loader": None, "A hit": "a", "A miss": word, "The next miss": 2 * word}
                for name, prompt in runs.items():
                    seconds, found = timed(server, prompt)
                    times.setdefault(name, []).append(seconds)
                    if name == "A hit" and found != expected:
                        raise SystemExit("The hit differs from the miss.")
    rows = [[name, statistics.median(found)] for name, found in times.items()]
    rows.append(["The first miss ever, which hashes the file", first])
    table(f"Gemma2-2B, Q4_K_M, {expected[0]} tokens, on the {args.device}", ["", "Time, s"], rows)


if __name__ == "__main__":
    main()
