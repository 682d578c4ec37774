"""Loading the model that a command's flags describe, on one rank or several."""

from functools import cached_property
from typing import Any

import typer

from plait import _native
from plait.cli._ranks import ranks_of_command
from plait.cli._terminal import progress_bar
from plait.generate import Generator
from plait.generate._checkpoint.locate import Located, locate
from plait.generate._draft import locate_draft

_GENERATOR_FLAGS = ("weight_dtype", "kv_dtype", "kv_memory", "device", "threads", "max_batch_size", "prefill_chunk")


def only_adapter(given: list[str] | None) -> str | None:
    """The value of --adapter, which must not be repeated."""
    if given and len(given) > 1:
        raise ValueError("only one --adapter can be merged; `plait serve --lora` runs several side by side")
    return given[0] if given else None


class Loader:
    """Making one starts the other ranks. They call `follow`, while rank 0 makes its quick checks and then calls `load`.

    The command's MODEL, --revision, --ranks and other loading flags come from `context`. `settings` are further
    arguments of `Generator`.
    """

    def __init__(self, context: typer.Context, **settings: Any) -> None:
        self._flags = flags = context.params
        self._settings = {name: flags[name] for name in _GENERATOR_FLAGS if name in flags} | settings
        if ranks := flags["ranks"]:
            if ranks > 1 and (device := flags.get("device", "")).startswith("cuda:"):
                raise ValueError(f"--ranks needs a GPU for each rank, so give --device cuda in place of {device}")
            _ = self.located  # One download, before the other ranks start.
        is_split = (ranks or 1) > 1 or _native.Launch().size > 1
        self._comm = context.with_resource(ranks_of_command(ranks, default=1)) if is_split else None

    @cached_property
    def located(self) -> Located:
        """The checkpoint and its adapter, which are downloaded if need be."""
        return locate(self._flags["model"], self._flags["revision"], only_adapter(self._flags["adapter"]))

    @property
    def is_follower(self) -> bool:
        return self._comm is not None and self._comm.rank > 0

    def follow(self) -> None:
        """Compute this rank's share until rank 0 ends."""
        folder, adapter = self.located
        Generator(folder, adapter=adapter, comm=self._comm, **self._settings).follow()

    def load(self) -> Generator:
        folder, adapter = self.located
        draft = self._flags.get("draft_model")
        draft = locate_draft(draft) or draft  # A download shows its own progress.
        with progress_bar("Loading") as show:
            generator = Generator(
                folder, adapter=adapter, draft_model=draft, comm=self._comm, on_progress=show, **self._settings
            )
        generator._in_lockstep = False  # Other ranks only follow, so input may come at any time.
        return generator
