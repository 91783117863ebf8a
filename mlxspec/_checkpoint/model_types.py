"""Whether a config is of a model that runs here, told without the seconds that importing mlx-lm takes."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from .._model.config import Config

# These have no file of their name in mlx-lm. It runs them with another family's code, or we do.
BORROWERS = {
    *("deepseek_v41_text", "falcon_mamba", "gemma4_unified", "iquestcoder", "joyai_llm_flash", "kimi_k2", "llava"),
    *("minimax_m2", "mistral", "phi-msft", "qwen2_5_vl", "xverse", "idefics3", "smolvlm"),
}


@cache
def _known() -> set[str]:
    package = find_spec("mlx_lm")
    assert package is not None and package.origin is not None
    return BORROWERS | {path.stem for path in Path(package.origin).parent.glob("models/*.py")}


def is_runnable(config: Config) -> bool:
    return config.get("model_file") is not None or str(config.get("model_type")) in _known()
