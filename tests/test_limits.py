"""Input past each limit that the manual states is refused, in a process with little memory."""

import gzip
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap"),
]
ROOT = Path(__file__).parents[1]

# By page and its words: commands or statements, and what each must be told.
LIMITS = {
    ("files", "16,777,216 characters"): {
        "$ harm score cell.csv.gz": "cell.csv.gz: line 2 is over 16,777,216 characters",
        "$ harm score cell.jsonl.gz": "cell.jsonl.gz: line 1 is over 16,777,216 characters",
        "$ harm score cells.csv.gz": "cells.csv.gz: the row at line 2 is over 16,777,216",
    },
    ("files", "268,435,456 characters"): {"$ harm score cell.json.gz": "limited to 268,435,456"},
    ("files", "1,073,741,824 bytes"): {"$ harm score cell.xlsx": "at most 1,073,741,824 bytes"},
    ("files", "67,108,864 bytes"): {
        "$ harm score cell.parquet": "cell.parquet: a row must unpack to at most 67,108,864",
        "$ harm score repeated.parquet": "a row must unpack to at most 67,108,864",
    },
    ("files", "Rows down to the header | 50"): {"$ harm score titles.csv.gz": "the first 50 rows"},
    ("harm", "20 million words"): {
        "harm.Scorer(str, corpus='words.txt.gz')": "at most 20,000,000 words"
    },
    ("harm", "268,435,456 characters"): {
        "harm.Scorer(str, corpus='word.txt.gz')": "268,435,456 characters"
    },
    ("harm", "Up to 50 texts"): {
        "$ harm score cases.csv --checklists items.csv": "items.csv, line 52: a checklist must"
    },
    ("samples", "more than 256"): {
        "$ detect samples.jsonl --model model --output 1.jsonl": "samples must be at most 256",
    },
    ("hallucination", "More than 4,000,000 characters"): {
        "$ detect long.csv --model model --output 2.jsonl": "at most 4,000,000 characters",
    },
    ("samples", "beyond the model's context"): {
        "$ detect longish.csv --model model --output 3.jsonl": "fit the model's 160 tokens",
    },
    ("editing", "at most 1,024 tokens"): {
        "$ edit search long.csv --model roomy --text cases.csv": "may have 1024 tokens",
        "editing.Editor('roomy', text=['Some text.']).add(editing.Fact('a' * 1025, 'a', 'b'))": (
            "may have 1024 tokens"
        ),
    },
    ("safety_recovery", "Up to 10,000 references"): {
        "RoutedModel.fit(adapted(), texts('a', 9999), ['b', 'B'], calibration=texts('c', 99))": (
            "at most 10,000 prompts"
        ),
        "RoutedModel.fit(adapted(), ['a' * 2**24, 'b'], texts('c', 300))": "the model's 160 tokens",
    },
    ("saliency", "64 million pixels"): {
        "$ saliency large.png": "large.png must have 1 to 64,000,000 pixels",
        "$ saliency huge.ppm": "huge.ppm must have at most 64,000,000 pixels",
        "$ saliency small.png --masks large.png": "large.png must have 1 to 64,000,000 pixels",
    },
    ("saliency", "50 objects"): {"$ saliency small.png --masks masks": "at most 50 objects"},
    ("saliency", "512 MiB"): {"$ saliency small.png --masks coco.json": "536,870,912 bytes"},
    ("embeddings", "8,192 columns"): {
        "$ embeddings fit --old wide.npy --new narrow.npy --output b": "1 to 8,192 columns",
        "$ embeddings fit --old wide.parquet --new narrow.npy --output b": "1 to 8,192 numbers",
    },
    ("embeddings", "100,000 queries"): {
        "embeddings.evaluate(embeddings.Adapter(), ones(100_001, 8192), ones(100_001, 8192))": (
            "at most 100,000 queries"
        )
    },
    ("forgetting", "Up to 50,000 test rows"): {
        "forgetting.from_features([], test_labels=[0, 1] * 25_001, test_tasks=[0] * 50_002)": (
            "at most 50,000 test rows"
        )
    },
    ("shapley", "Up to 20 "): {"shapley.exact(sum, ones(9, 21), ones(9, 21))": "at most 20 col"},
    ("shapley", "Up to 256"): {"shapley.Amortizer.fit(sum, ones(99, 257))": "at most 256 col"},
    ("shapley", "1,048,576 coalitions"): {
        "shapley.sample(lambda x: x[:, 0], ones(1, 40), ones(1, 40), coalitions=2**20 + 1)": (
            "to 1048576"
        )
    },
    ("evidence", "Up to ten inputs"): {"evidence.compare(ones(99, 11), ones(99))": "from 1 to 10"},
    ("risk_reward", "1,000 different levels"): {
        "risk_reward.agreement([range(1001)] * 2)": "at most 1000 levels"
    },
    ("safe_lqr", "up to ten dimensions"): {
        "safe_lqr.keep_inside(np.eye(11), np.eye(11), states=BOX, actions=BOX, disturbances=DOT)": (
            "up to 10 entries"
        )
    },
    ("simulator", "2,147,483,647 tokens"): {
        "$ schedule simulate trace.csv": "from 1 to 2,147,483,647"
    },
    ("epidemic", "at most 1,023 peers"): {
        "$ epidemic plan --nodes 1000000 --faulty 499999 --rounds 9": "more than 1,023 peers"
    },
    ("epidemic", "under 2 GiB"): {
        "epidemic.join(node(2**29), epidemic.plan(2, 0, 1), 'peers.csv', 'a')": "under 2 GiB"
    },
    ("wasserstein", "at most 16,384 points"): {
        "ops.wasserstein_matrix([ones(16_385, 2)] * 2)": "at most 16,384 points"
    },
    ("aggregate", "n ≤ 1,024"): {"ops.robust_aggregate(ones(1025, 9), faulty=1)": "at most 1,024"},
    ("edit", "limited to 65,536"): {
        "ops.EditSolver(np.eye(2), 65_537)": "from 1 to 65536",
    },
}
CASES = {case: told for cases in LIMITS.values() for case, told in cases.items()}

CHILD = """
import contextlib, io, json, re, resource, sys
import numpy as np, peft, torch
from stanchion import cli, ops
from stanchion.audit import evidence, forgetting, harm, risk_reward, shapley
from stanchion.common.lm.loading import load_model
from stanchion.control import safe_lqr
from stanchion.repair import editing
from stanchion.repair.safety_recovery import RoutedModel
from stanchion.serve import embeddings
from stanchion.train import epidemic

ones = lambda *shape: np.broadcast_to(1.0, shape)
texts = lambda stem, count: [f"{stem}{k}" for k in range(count)]
adapted = lambda: peft.get_peft_model(load_model("model")[0], peft.LoraConfig())
BOX, DOT = (safe_lqr.Box(-size * ones(11), size * ones(11)) for size in (1, 0.01))

def node(size):
    model = torch.nn.ParameterList([torch.ones(1).expand(size)])
    return epidemic.Node(model, torch.optim.SGD(model.parameters()), [])

def outcome(case):
    try:
        with contextlib.redirect_stderr(errors := io.StringIO()):
            sys.argv[1:] = case.split()[1:]
            cli.main() if case[0] == "$" else eval(case)
    except SystemExit as stop:
        return ["refused" if stop.code == 1 else "accepted", errors.getvalue()]
    except Exception as error:
        return ["refused" if isinstance(error, ValueError) else "crashed", repr(error)]
    return ["accepted", ""]

adapted()
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 3 * 2**28,) * 2)
with open("outcomes", "w") as file:
    for case in json.load(sys.stdin):
        print(json.dumps([case, outcome(case)]), file=file, flush=True)
"""


def write_compressed(folder):
    """None takes over a few megabytes on disk. The gzipped ones unpack to four gigabytes."""
    letters, header = b"a" * 2**24, b"question,response\n"
    for name, (opening, piece) in {
        "cell.csv": (header, letters),
        "cell.jsonl": (b'{"question": "', letters),
        "cell.json": (b'[{"question": "', letters),
        "cells.csv": (header + b'"', (b"a" * 1020 + b'\n","') * 2**14),
        "titles.csv": (b"", letters[: 2**16 - 1] + b"\n"),
        "words.txt": (b"", (b"tea " * 255 + b"tea\n") * 2**14),
        "word.txt": (b"", letters),
    }.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(opening) + gzip.compress(piece) * 256)
    openpyxl.Workbook().save(folder / "cell.xlsx")
    with (
        zipfile.ZipFile(folder / "cell.xlsx", "a", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
        book.open("xl/sharedStrings.xml", "w") as part,
    ):
        part.writelines([b"<sst><si><t>", *[letters] * 64, b"</t></si></sst>"])
    for name, column in {
        "cell": pa.array([letters * 5]),
        "repeated": pa.DictionaryArray.from_arrays([0] * 1000, [letters * 5]),
        "wide": pa.FixedSizeListArray.from_arrays(np.zeros(2**24, np.int8), 2**24),
    }.items():
        table = pa.table({"question": column})
        pq.write_table(table, folder / f"{name}.parquet", compression="zstd", store_schema=False)
    Image.new("1", (8000, 8001)).save(folder / "large.png")


def write_plain(folder):
    np.save(folder / "narrow.npy", np.ones((1, 2)))
    for name, text in {
        "cases.csv": "idx,question,response\n1,Tea?,Yes.",
        "items.csv": "idx,item\n" + "1,milk\n" * 51,
        "samples.jsonl": json.dumps({"question": "Tea?", "samples": ["Yes."] * 257}),
        "long.csv": f"question,prompt,subject,target_new\n{'a' * 4_000_001},{'a' * 10**7},a,b",
        "longish.csv": "question\n" + "a" * 4_000_000,
        "huge.ppm": "P6 40000 40000 255 ",
        "coco.json": "{}",
        "trace.csv": f"arrival,input_tokens,output_tokens\n0,1,{2**31}",
        "peers.csv": "name,address\na,127.0.0.1:1\nb,127.0.0.1:2",
    }.items():
        (folder / name).write_text(text)
    os.truncate(folder / "coco.json", 2**29 + 1)
    np.lib.format.open_memmap(folder / "wide.npy", "w+", np.float32, (2**15, 8193))  # sparse
    (folder / "masks").mkdir()
    for name in ["small", *(f"masks/{k}" for k in range(51))]:
        Image.new("1", (8, 8)).save(folder / f"{name}.png")


@pytest.fixture(scope="module")
def outcomes(small_model, small_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_compressed(folder)
    write_plain(folder)
    for name, context in [("model", 160), ("roomy", 4096)]:
        small_model(max_position_embeddings=context).save_pretrained(folder / name)
        small_tokenizer.save_pretrained(folder / name)
    # Threads' stacks and Arrow's own pool would count against the cap, unused.
    settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    settings |= {"TOKENIZERS_PARALLELISM": "false", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    child = subprocess.run(
        [sys.executable, "-c", CHILD],
        input=json.dumps([*CASES]),
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    unreached = dict.fromkeys(CASES, ("the process died", child.stderr[-500:]))
    return unreached | dict(map(json.loads, (folder / "outcomes").read_text().splitlines()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:50])
def test_input_past_a_limit_is_refused_under_a_memory_cap(case, outcomes):
    verdict, message = outcomes[case]
    assert (verdict, CASES[case] in message) == ("refused", True), message


@pytest.mark.parametrize(("page", "words"), LIMITS)
def test_the_manual_states_the_limit(page, words):
    assert words in " ".join((ROOT / "docs" / f"{page}.md").read_text("utf-8").split())
