"""Arguments that several commands share."""

from typing import Annotated, Any

import typer

_PANEL = "Model"

_MODEL_HELP = (
    "A Hugging Face Hub name, a folder of safetensors or a GGUF file. A tag such as :Q4_K_M picks a GGUF file."
)
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]


def flag(panel: str | None, metavar: str | None, help: str, *names: str) -> Any:
    """An option that `--help` lists under `panel`."""
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel)


def flag_of(option: str) -> str:
    """As in --top-k for top_k."""
    return f"--{option.replace('_', '-')}"


Revision = Annotated[str | None, flag(_PANEL, "NAME", "The branch, tag or commit on the Hub.")]
Adapter = Annotated[list[str] | None, flag(_PANEL, "PATH", "A LoRA adapter to merge: a folder or a Hub name.")]
DraftModel = Annotated[
    str | None,
    flag(_PANEL, "MODEL", "A smaller model whose guesses speed decoding up, or mtp for the model's own head."),
]
WeightDtype = Annotated[str, flag(_PANEL, "TYPE", "auto (as stored), f32, bf16, f16, int8 or int4.")]
KvDtype = Annotated[str, flag(_PANEL, "TYPE", "auto, f32, bf16, f16 or int8.")]
KvMemory = Annotated[str | None, flag(_PANEL, "SIZE", "The KV cache's budget, such as 2GiB.")]
Device = Annotated[str, flag(_PANEL, "NAME", "Where the model runs: cpu, cuda or cuda:N. See `plait info`.")]
Threads = Annotated[int | None, flag(_PANEL, "N", "By default, the physical cores available.")]
Ranks = Annotated[
    int | None,
    typer.Option(min=1, max=1024, metavar="N", help="Split the model among N processes.", rich_help_panel=_PANEL),
]
MaxBatchSize = Annotated[int, flag(_PANEL, "N", "The most sequences decoded together; each beam is one.")]
PrefillChunk = Annotated[int, flag(_PANEL, "N", "The most prompt tokens computed in one step.")]
Encoding = Annotated[str | None, flag(None, "NAME", "The input's, such as cp1252 or utf-16. By default, UTF-8.")]
Json = Annotated[bool, flag(None, None, "Write JSON.", "--json")]
