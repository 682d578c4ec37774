"""What the commands that serve share: where they listen, and who may use them."""

import socket
from typing import TYPE_CHECKING, Annotated

import typer

from plait.cli._flags import flag
from plait.cli._terminal import report

if TYPE_CHECKING:
    from plait.serve._guard import Access

Host = Annotated[str, flag(None, "ADDRESS", "Where to listen; 0.0.0.0 is everywhere.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any that is free.")]
ApiKey = Annotated[str | None, typer.Option(metavar="KEY", envvar="PLAIT_API_KEY", help="What clients must send.")]
AllowOrigin = Annotated[
    list[str] | None, flag(None, "URL", "Let this site's pages call the server (CORS); repeatable.")
]


def check_api_key(context: typer.Context, api_key: str | None) -> None:
    if api_key is not None and not api_key.strip():
        context.fail("--api-key must not be empty")


def access_to(listener: socket.socket, host: str, api_key: str | None, origins: list[str] | None) -> "Access":
    from plait.serve._guard import Access, is_loopback

    is_local = is_loopback(listener.getsockname()[0])
    if not is_local and api_key is None:
        report(f"plait: warning: anyone who can reach {host} may use the model; set --api-key or PLAIT_API_KEY")
    return Access(api_key, [origin.rstrip("/") for origin in origins or ()], is_local)
