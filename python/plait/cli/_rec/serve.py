"""`plait rec serve`."""

import signal
from queue import SimpleQueue
from threading import Thread
from typing import Annotated

import typer

from plait._sizes import parse_size
from plait.cli import _flags, _serving
from plait.cli._rec.common import Disk, Folder, Memory, prepare, scratch_storage
from plait.cli._terminal import report


def serve(
    context: typer.Context,
    folder: Folder,
    *,
    host: _serving.Host = "127.0.0.1",
    port: _serving.Port = 8000,
    api_key: _serving.ApiKey = None,
    allow_origin: _serving.AllowOrigin = None,
    kv_memory: Annotated[str, _flags.flag(None, "SIZE", "The budget for visitors' cached histories.")] = "1GiB",
    memory: Memory = None,
    disk: Disk = None,
    threads: _flags.Threads = None,
) -> None:
    """Serve suggestions over HTTP. SIGHUP loads the folder, or what its link now leads to, again."""
    from plait.serve._listener import listen, url_of

    hangups: SimpleQueue[None] = SimpleQueue()
    signal.signal(signal.SIGHUP, lambda *_: hangups.put(None))
    _serving.check_api_key(context, api_key)
    cache_bytes = parse_size(kv_memory, "--kv-memory")
    listener = context.with_resource(listen(host, port))
    prepare(threads)
    from plait.serve._recommending.app import make_app
    from plait.serve._recommending.service import Service
    from plait.serve._server import run

    service = Service(folder, context.with_resource(scratch_storage(memory, disk)), cache_bytes)

    def reload_on_hangups() -> None:
        while True:
            hangups.get()
            while not hangups.empty():
                hangups.get()
            try:
                service.reload()
                report(f"Loaded {folder} again")
            except Exception as error:
                report(f"plait: warning: still serving the earlier model, since {folder} did not load: {error}")

    Thread(target=reload_on_hangups, daemon=True).start()
    app = make_app(service, _serving.access_to(listener, host, api_key, allow_origin))
    run(app, listener, on_ready=lambda: report(f"Serving {folder} at {url_of(listener)}"))
