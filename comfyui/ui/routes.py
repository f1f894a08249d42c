"""The routes that lazygguf adds to ComfyUI's server."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from aiohttp import web

from ...storage.cache import EncodingCache
from ...storage.sizes import size_text
from ..caching import default_folder
from . import runs


def _cache_contents(to_empty: bool) -> dict[str, Any]:
    cache = EncodingCache(default_folder())
    if to_empty:
        cache.empty()
    entries = cache.entries()
    size = sum(entry.size for entry in entries)
    counts = {"entries": len(entries), "bytes": size, "size": size_text(size)}
    return counts | {"folder": str(cache.folder)}


def register(startup_warnings: list[str]) -> None:
    """Start filing warnings under their nodes, and add the routes.

    Start-up warnings belong to no node, so the editor asks for them when it opens. A headless
    caller asks for those of a run, because ComfyUI's history has no place for them.
    """
    if (server := runs.server()) is None:
        return
    logging.getLogger("lazygguf").addHandler(runs.WarningHandler())

    async def of_the_start(request: web.Request) -> web.Response:
        return web.json_response(startup_warnings)

    async def of_a_run(request: web.Request) -> web.Response:
        prompt_id = request.match_info["prompt_id"]
        if not server.prompt_queue.get_history(prompt_id=prompt_id):
            return web.json_response({"error": "No run of this id has finished."}, status=404)
        return web.json_response(runs.warnings_of_runs.get(prompt_id, []))

    async def of_the_cache(request: web.Request) -> web.Response:
        try:
            contents = await asyncio.to_thread(_cache_contents, request.method == "DELETE")
        except OSError as error:
            found = f"{default_folder()} cannot be read ({error.strerror})."
            return web.json_response({"error": found}, status=500)
        return web.json_response(contents)

    # A second copy of the pack must not add a route again, or the server would not start.
    taken = {getattr(route, "path", None) for route in server.routes}
    for add, path, answer in (
        (server.routes.get, "/lazygguf/startup_warnings", of_the_start),
        (server.routes.get, "/lazygguf/warnings/{prompt_id}", of_a_run),
        (server.routes.get, "/lazygguf/cache", of_the_cache),
        # Unlike a POST, no form on another site can send this.
        (server.routes.delete, "/lazygguf/cache", of_the_cache),
    ):
        if path not in taken:
            add(path)(answer)
