"""Precision and recall of the guards' detectors on public labelled text, and their false alarms elsewhere.

    .venv/bin/python -m benchmarks.detection FOLDER

FOLDER has a clone of each of these, under its own name. No data is kept here.

| Repository | Licence | File | Labels |
|---|---|---|---|
| microsoft/presidio-research | MIT | data/synth_dataset_v2.json | spans, from the templates that made it |
| dataiku/kiji-proxy | Apache-2.0 | tests/e2e/dataset/samples.jsonl | likewise |
| praetorian-inc/noseyparker | Apache-2.0 | the examples in its rules | by the rules' authors |

A labelled span counts as found only if all of it is masked, and a find is right if it overlaps one.
"""

import argparse
import base64
import hashlib
import json
import random
import sysconfig
import uuid
from collections import Counter
from pathlib import Path

from ruamel.yaml import YAML

from gateway.base.detectors.kinds import DETECTORS, merged

KINDS = {
    **dict.fromkeys(("CREDIT_CARD", "CREDITCARDNUMBER"), "card"),
    **dict.fromkeys(("IBAN_CODE", "IBAN"), "iban"),
    **dict.fromkeys(("US_SSN", "SSN"), "us_ssn"),
    **dict.fromkeys(("EMAIL_ADDRESS", "EMAIL"), "email"),
    **dict.fromkeys(("PASSWORD", "SECURITYTOKEN"), "secrets"),
}
IDS = 100_000  # of each sort


def finds_in(text: bytes, kind):
    spans = (found for detector in DETECTORS[kind] for _, found in detector.candidates(text) if found)
    return merged((*span, kind) for span in spans)


def presidio(folder):
    for each in json.loads((folder / "presidio-research/data/synth_dataset_v2.json").read_bytes()):
        yield (
            each["full_text"],
            [(s["start_position"], s["end_position"], s["entity_type"]) for s in each["spans"]],
        )


def kiji(folder):
    for line in (folder / "kiji-proxy/tests/e2e/dataset/samples.jsonl").read_bytes().splitlines():
        each = json.loads(line)
        yield each["text"], [(s["start"], s["end"], s["label"]) for s in each["entities"]]


def score_spans(name, samples):
    counts = Counter()
    for text, spans in samples:
        for kind in DETECTORS:
            offsets = [(start, end) for start, end, label in spans if KINDS.get(label) == kind]
            labelled = [[len(text[:offset].encode()) for offset in span] for span in offsets]
            finds = finds_in(text.encode(), kind)
            counts[kind, "labelled"] += len(labelled)
            counts[kind, "found"] += sum(any(a <= s and e <= b for a, b, _ in finds) for s, e in labelled)
            counts[kind, "finds"] += len(finds)
            counts[kind, "right"] += sum(any(a < e and s < b for s, e in labelled) for a, b, _ in finds)
    for kind in DETECTORS:
        labelled, found, finds, right = (counts[kind, key] for key in ("labelled", "found", "finds", "right"))
        print(f"{name:18}{kind:8} recall {found}/{labelled}, precision {right}/{finds}")


def score_examples(folder):
    """They have no spans, so an example counts as found if anything in it is."""
    files = (folder / "noseyparker/crates/noseyparker/data/default/builtin/rules").glob("*.yml")
    rules = [rule for file in files for rule in YAML(typ="safe").load(file)["rules"]]
    secret = [rule for rule in rules if "secret" in (rule.get("categories") or ())]
    for key in ("examples", "negative_examples"):
        texts = [text for rule in secret for text in rule.get(key) or ()]
        found = sum(bool(finds_in(text.encode(), "secrets")) for text in texts)
        print(f"{'noseyparker':18}secrets  a find in {found}/{len(texts)} {key.replace('_', ' ')}")


def standard_library():
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "test", "tests", "idle_test"}
    return [
        file.read_bytes() for file in root.rglob("*.py") if skipped.isdisjoint(file.relative_to(root).parts)
    ]


def ids():
    generator = random.Random(1)
    sorts = {
        "UUIDs": lambda: str(uuid.UUID(int=generator.getrandbits(128), version=4)),
        "SHA-1 hashes": lambda: hashlib.sha1(generator.randbytes(8)).hexdigest(),
        "SHA-256 hashes": lambda: hashlib.sha256(generator.randbytes(8)).hexdigest(),
        "base64 ids": lambda: base64.urlsafe_b64encode(generator.randbytes(24)).decode(),
        "times in ms": lambda: generator.randrange(16 * 10**11, 19 * 10**11),
        "64-bit ids": lambda: generator.getrandbits(63),
        "16-digit ids": lambda: generator.randrange(10**15, 10**16),
        "fractions": generator.random,
    }
    return {name: [json.dumps({"id": make()}).encode() for _ in range(IDS)] for name, make in sorts.items()}


def count_alarms(name, texts):
    joined = b"\n".join(texts)
    counts = {kind: len(finds_in(joined, kind)) for kind in DETECTORS}
    print(f"{name:18}{len(joined.splitlines()):8} lines: {counts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--code", type=Path, help="also count the finds in the .js files under this folder")
    options = parser.parse_args()
    score_spans("presidio-research", presidio(options.folder))
    score_spans("kiji-proxy", kiji(options.folder))
    score_examples(options.folder)
    count_alarms("Python's library", standard_library())
    if options.code:
        count_alarms(
            "JavaScript", [file.read_bytes() for file in options.code.rglob("*.js") if file.is_file()]
        )
    for name, texts in ids().items():
        count_alarms(name, texts)


if __name__ == "__main__":
    main()
