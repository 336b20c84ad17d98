"""Local sentence embeddings, from the `semantic` extra. Nothing here may run on the event loop."""

import hashlib
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MAX_TOKENS = 256
MAX_CHARACTERS = 16 * MAX_TOKENS
# Below this cosine a document is taken to be unrelated, or every query would find something.
MIN_SIMILARITY = 0.15


class Embedder:
    def __init__(self, model: str) -> None:
        """`model` is a folder, or a name on the Hugging Face hub. Raises ValueError."""
        try:
            weights, vocabulary = (_file(model, name) for name in ("onnx/model.onnx", "tokenizer.json"))
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1  # the other cores are for calls
            self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
            self._tokenizer = Tokenizer.from_file(str(vocabulary)).compile()
            self._inputs = [each.name for each in self._session.get_inputs()]
            self.embed("Does it work?")
        except Exception as error:  # three libraries, each with exceptions of its own
            cause = str(error).strip().partition("\n")[0][:200]
            raise ValueError(f"cannot load {model}: {cause}") from None
        with weights.open("rb") as file:
            self.name = hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def embed(self, text: str) -> bytes:
        """Never in batches: padding would make a text's vector depend on its neighbours."""
        tokens = self._tokenizer.encode(text[:MAX_CHARACTERS], padding=None, truncation=None).ids
        ids = np.array([tokens[:-1][: MAX_TOKENS - 1] + tokens[-1:]], dtype=np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = self._session.run(None, {name: given[name] for name in self._inputs})[0][0].mean(axis=0)
        return bytes((mean / max(np.linalg.norm(mean), 1e-9)).astype("<f2").tobytes())


class Vectors:
    """One space's vectors, as the rows of a matrix."""

    def __init__(self) -> None:
        self._ids: list[str] = []
        self._rows: dict[str, int] = {}
        self._matrix = np.zeros((0, 0), np.float32)

    def put(self, name: str, vector: bytes) -> None:
        values = np.frombuffer(vector, "<f2")
        if (row := self._rows.setdefault(name, len(self._ids))) == len(self._ids):
            self._ids.append(name)
        if row == len(self._matrix):
            self._matrix = np.resize(self._matrix, (row + row // 4 + 16, len(values)))
        self._matrix[row] = values

    def remove(self, name: str) -> None:
        if (row := self._rows.pop(name, None)) is not None:
            last = self._ids.pop()
            if last != name:
                self._ids[row], self._rows[last], self._matrix[row] = last, row, self._matrix[len(self._ids)]
            self._matrix[len(self._ids)] = 0

    def nearest(self, vector: bytes, limit: int) -> list[tuple[str, float]]:
        if not self._ids:
            return []
        similar = np.round(
            self._matrix[: len(self._ids)] @ np.frombuffer(vector, "<f2").astype(np.float32), 5
        )
        least = max(float(np.sort(similar)[-limit:][0]), MIN_SIMILARITY)
        return [(self._ids[row], float(similar[row])) for row in np.flatnonzero(similar >= least)]


def _file(model: str, name: str) -> Path:
    if not Path(model).is_absolute():
        return Path(hf_hub_download(model, name))
    beside = Path(model, Path(name).name)
    return beside if beside.exists() else Path(model, name)
