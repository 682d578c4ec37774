"""`plait serve`."""

import signal
from typing import Annotated

import typer

from plait.cli import _flags, _serving
from plait.cli._flags import flag
from plait.cli._loading import Loader
from plait.cli._terminal import report

_MAX_PAUSE = 0.15  # seconds that a new prompt may hold up the running streams


def serve(
    context: typer.Context,
    model: _flags.Model,
    *,
    host: _serving.Host = "127.0.0.1",
    port: _serving.Port = 8000,
    api_key: _serving.ApiKey = None,
    served_model_name: Annotated[str | None, flag(None, "NAME", "What clients call it. By default, MODEL.")] = None,
    allow_origin: _serving.AllowOrigin = None,
    lora: Annotated[
        list[str] | None, flag(None, "NAME=PATH", "Also serve the model with this adapter, as NAME; repeatable.")
    ] = None,
    revision: _flags.Revision = None,
    adapter: _flags.Adapter = None,
    draft_model: _flags.DraftModel = None,
    weight_dtype: _flags.WeightDtype = "auto",
    kv_dtype: _flags.KvDtype = "auto",
    kv_memory: _flags.KvMemory = None,
    device: _flags.Device = "cpu",
    threads: _flags.Threads = None,
    ranks: _flags.Ranks = None,
    max_batch_size: _flags.MaxBatchSize = 64,
    prefill_chunk: _flags.PrefillChunk = 512,
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients, and to a browser."""
    from plait.serve._listener import listen, url_of

    _serving.check_api_key(context, api_key)
    name = served_model_name or model
    adapters: dict[str, str] = {}
    for given in lora or ():
        adapter_name, _, place = given.partition("=")
        if not (adapter_name and place) or adapter_name in (name, *adapters):
            context.fail(f"--lora must be NAME=PATH, with a name that no other model has, got {given!r}")
        adapters[adapter_name] = place
    loader = Loader(context, keep_prefixes=True, max_pause=_MAX_PAUSE, adapters=adapters)
    if loader.is_follower:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Rank 0 needs the others to finish its requests.
        return loader.follow()
    listener = context.with_resource(listen(host, port))
    generator = loader.load()

    # Other commands start sooner without FastAPI.
    from plait.serve._app import make_app
    from plait.serve._model import Model
    from plait.serve._server import run

    access = _serving.access_to(listener, host, api_key, allow_origin)
    app = make_app(Model(generator, name, list(adapters)), access)
    run(app, listener, on_ready=lambda: report(f"Serving {name} at {url_of(listener)}"))
