"""`mlxspec convert` and `mlxspec add-head`."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from .._errors import MlxspecError, log
from .._quantization import Quantization
from . import terminal

HeadBits = Annotated[
    int | None, Option(help="Bits for the draft head; 16 leaves it unquantized. By default, as the target.")
]


def convert(
    hf_path: Annotated[str, Option("--hf-path", "--model", help="Short name, Hub id or folder of a model or a head.")],
    mlx_path: Annotated[Path, Option(help="Folder to write. It must not exist.")] = Path("mlx_model"),
    quantize: Annotated[bool, Option("--quantize", "-q", help="Quantize the weights.")] = False,
    q_bits: Annotated[int | None, Option(help="Bits per weight: 4 unless the mode has its own.")] = None,
    q_group_size: Annotated[int | None, Option(help="Weights per scale: 64 unless the mode has its own.")] = None,
    q_mode: Annotated[str, Option(help="affine, mxfp4, nvfp4 or mxfp8.")] = "affine",
    quant_predicate: Annotated[
        str | None, Option(help="A mixed-bit recipe for -q: mixed_2_6, mixed_3_4, mixed_3_6 or mixed_4_6.")
    ] = None,
    dequantize: Annotated[bool, Option("--dequantize", "-d", help="Turn a quantized model back into floats.")] = False,
    head_bits: HeadBits = None,
    dtype: Annotated[str | None, Option(help="float16, bfloat16 or float32. By default, the source's.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Allow code that comes with the checkpoint to run.")
    ] = False,
    upload_repo: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Convert a Hugging Face checkpoint to MLX, keeping its draft head."""
    destination = Path(os.path.expanduser(mlx_path))
    if upload_repo is not None:
        upload = shlex.join(["hf", "upload", upload_repo, str(destination)])
        raise MlxspecError(f"mlxspec publishes nothing. Leave out --upload-repo, and afterwards run: {upload}")
    quantization = Quantization.checked(q_group_size, q_bits, q_mode)
    if not quantize and (q_bits or q_group_size or q_mode != "affine"):
        raise MlxspecError("--q-bits, --q-group-size and --q-mode only apply with -q. Add it, or leave them out.")
    if quant_predicate and q_bits:
        log.info(f"--quant-predicate chooses the model's bits, so --q-bits {q_bits} applies only to a draft head.")
    from .._resolve import catalogue
    from .._resolve.convert.convert import convert as run

    with terminal.progress_bar("Converting", in_bytes=True) as progress:
        run(
            catalogue.original(hf_path),
            destination,
            quantization if quantize else None,
            head_bits,
            dtype,
            trust_remote_code,
            progress,
            recipe=quant_predicate,
            dequantize=dequantize,
        )
    _say_what_next(destination)


def _say_what_next(folder: Path) -> None:
    from .._checkpoint import files
    from .._resolve import conversions, inventory, listing

    with suppress(OSError):  # `list` then leaves it out, and nothing else changes.
        conversions.remember(folder)
    copy = inventory.Copy(str(folder), folder, inventory.OWN_FOLDER, files.read_config(folder, str(folder)))
    words = [str(folder)] if inventory.is_model(copy) else ["MODEL", "--draft-model", str(folder)]
    log.info(f"It takes {decimal(listing.size(folder))}. To use it: {shlex.join(['mlxspec', 'run', *words])}")


def add_head(
    model: Annotated[str, Option(help="Short name, Hub id or folder of a conversion that lost its MTP head.")],
    hf_path: Annotated[str | None, Option(help="Hub id or folder of the original. By default it is looked up.")] = None,
    head_bits: HeadBits = None,
) -> None:
    """Give a conversion its MTP head back, downloading only the head."""
    from .._config import LoadConfig
    from .._resolve import catalogue
    from .._resolve.convert.add_head import add_head as run
    from .._resolve.route import resolve

    name = str(resolve(LoadConfig(model).without_drafter()).folder) if catalogue.by_short_name(model) else model
    with terminal.progress_bar("Fetching the head", in_bytes=True) as progress:
        run(name, hf_path and catalogue.original(hf_path), head_bits, progress)
