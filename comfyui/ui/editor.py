"""Brings text and warnings to the graph editor, where `web/lazygguf.js` shows them."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import folder_paths
from aiohttp import web

from .. import host
from . import folders
from .run_warnings import RunWarnings

logger = logging.getLogger("lazygguf")

_EVENT, _STARTUP_ROUTE = "lazygguf.warnings", "/lazygguf/startup_warnings"
_RUN_ROUTE = "/lazygguf/warnings/{prompt_id}"
_MOST_REMEMBERED = 500

_of_runs = RunWarnings()


@functools.cache
def _shown_outputs_class() -> type:
    node_output = pkgutil.resolve_name("comfy_api.latest:io.NodeOutput")

    def initialize(self: Any, outputs: tuple[Any, ...]) -> None:
        node_output.__init__(self, *outputs, ui={"text": [outputs[0]]})

    return type("ShownOutputs", (tuple, node_output), {"__init__": initialize})


def shown(outputs: tuple[Any, ...]) -> Any:
    """Return a node's outputs so that it shows the first. To other callers they are a tuple."""
    as_v3 = host.SHOWN_TEXT.attempt(lambda: _shown_outputs_class()(outputs))
    return as_v3 or {"ui": {"text": [outputs[0]]}, "result": outputs}


class _CurrentNode(NamedTuple):
    """The node that ComfyUI is asking or running. `settings` is the same in any workflow."""

    prompt_id: str
    shown_id: str
    shown_type: str
    settings: str


def _current_node() -> _CurrentNode | None:
    """Return the node that ComfyUI is asking or running, or None outside a prompt."""
    context = pkgutil.resolve_name("comfy_execution.utils:get_executing_context")()
    prompt = pkgutil.resolve_name("comfy_execution.progress:get_progress_state")().dynprompt
    if context is None or not prompt.has_node(context.node_id):
        return None
    node, shown_id = prompt.get_node(context.node_id), prompt.get_display_node_id(context.node_id)
    settings = json.dumps([node["class_type"], node["inputs"]], sort_keys=True, default=repr)
    shown_type = prompt.get_node(shown_id)["class_type"]
    return _CurrentNode(context.prompt_id, shown_id, shown_type, settings)


def _server() -> Any:
    """Return ComfyUI's server, or None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _send(node: _CurrentNode, warnings: list[str]) -> None:
    _of_runs.set(node.prompt_id, (node.shown_id, node.shown_type, node.settings), warnings)
    # Without a client, ComfyUI would send it to every editor, whatever workflow each has open.
    if (server := _server()) and server.client_id:
        data = {"node": node.shown_id, "type": node.shown_type, "warnings": list(warnings)}
        server.send_sync(_EVENT, data, server.client_id)


def _for_the_editor(record: logging.LogRecord) -> str:
    """Return a log record's text, with files named as in the nodes' menus."""
    text = record.getMessage().removeprefix("lazygguf: ")
    for key in folders.KEYS:
        for folder in folder_paths.get_folder_paths(key):
            text = text.replace(os.path.join(folder, ""), "")
    return text


class _WarningHandler(logging.Handler):
    """Sends each warning of lazygguf's to the node that is running, be it another pack's."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.running: tuple[_CurrentNode | None, list[str]] = (None, [])
        # By a loader's settings: its files' fingerprint, and what it said when it last ran.
        self.of_loaders: dict[str, tuple[str, list[str]]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        host.NODE_WARNINGS.attempt(self._show, record)

    def _show(self, record: logging.LogRecord) -> None:
        if (node := _current_node()) is None:
            return
        if self.running[0] != node:
            self.running = (node, [])
        said, text = self.running[1], _for_the_editor(record)
        if text not in said:
            said.append(text)
            _send(node, said)
        if node.settings in self.of_loaders:
            self.of_loaders[node.settings][1][:] = said


_warnings = _WarningHandler()


def repeat_warnings(fingerprint: str) -> str:
    """Send a cached loader's warnings to the editor again, and return `fingerprint`.

    This is for `IS_CHANGED`, which is all that ComfyUI calls of a loader whose output it has
    cached. The editor may have been reloaded since the loader ran.
    """
    host.NODE_WARNINGS.attempt(_repeat_warnings, fingerprint)
    return fingerprint


def _repeat_warnings(fingerprint: str) -> None:
    if node := _current_node():
        last, said = _warnings.of_loaders.pop(node.settings, (None, []))
        said = said if last == fingerprint else []
        _warnings.of_loaders[node.settings] = (fingerprint, said)
        # Each prompt that Tokenize gets is another entry. The one unused for longest is first.
        if len(_warnings.of_loaders) > _MOST_REMEMBERED:
            del _warnings.of_loaders[next(iter(_warnings.of_loaders))]
        _send(node, said)


def withdraw_warnings() -> None:
    """Take back what was repeated for the running loader, whose inputs from others have changed."""
    host.NODE_WARNINGS.attempt(_withdraw_warnings)


def _withdraw_warnings() -> None:
    if (node := _current_node()) and node != _warnings.running[0]:
        _warnings.of_loaders.get(node.settings, ("", []))[1].clear()
        _send(node, [])


@contextlib.contextmanager
def collecting_warnings(to_log_too: bool = False) -> Iterator[list[str]]:
    """Yield a list that collects the warnings which this thread logs within the block."""
    collected: list[str] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        collected.append(_for_the_editor(record))
        return to_log_too

    logger.addFilter(collect)
    try:
        yield collected
    finally:
        logger.removeFilter(collect)


def register_routes(startup_warnings: list[str]) -> None:
    """Start sending warnings to their nodes, and add the routes that serve warnings.

    Start-up warnings belong to no node, so the editor asks for them when it opens. A headless
    caller asks for those of a run, because ComfyUI's history has no place for them.
    """
    if (server := _server()) is None:
        return
    logger.addHandler(_warnings)

    async def of_the_start(request: web.Request) -> web.Response:
        return web.json_response(startup_warnings)

    async def of_a_run(request: web.Request) -> web.Response:
        prompt_id = request.match_info["prompt_id"]
        if not server.prompt_queue.get_history(prompt_id=prompt_id):
            return web.json_response({"error": "No run of this id has finished."}, status=404)
        return web.json_response(_of_runs.of(prompt_id))

    # A second copy of the pack must not add a route again, or the server would not start.
    taken = {getattr(route, "path", None) for route in server.routes}
    for path, answer in ((_STARTUP_ROUTE, of_the_start), (_RUN_ROUTE, of_a_run)):
        if path not in taken:
            server.routes.get(path)(answer)
