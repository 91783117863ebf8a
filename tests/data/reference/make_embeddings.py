"""Write embeddings.npz with sentence-transformers.

Run it by hand, in an environment of its own, whenever `tests/support/tiny/embedders.py` changes:

    pip install torch==2.13.0 transformers==5.27.1 sentence-transformers==6.3.0 "mlx[cpu]==0.32.5"
    python tests/data/reference/make_embeddings.py

Under the name of each tiny model, and of two published ones, it has the embeddings [texts, width] of `TEXTS`. The
published ones also embed `LONG_TEXT`, which has more tokens than all-MiniLM-L6-v2's tokenizer.json would keep.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from support.tiny import embedders  # noqa: E402

arrays = {}
with tempfile.TemporaryDirectory() as folder:
    for name in embedders.EMBEDDERS:
        model = SentenceTransformer(str(embedders.write(name, Path(folder) / name)), device="cpu")
        arrays[name] = model.encode(embedders.TEXTS, batch_size=1)
for repo in embedders.PUBLISHED:
    model = SentenceTransformer(repo, device="cpu")
    arrays[Path(repo).name] = model.encode([*embedders.TEXTS, embedders.LONG_TEXT])
np.savez_compressed(HERE / "embeddings.npz", **arrays)
