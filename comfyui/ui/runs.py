"""Follows each run, files lazygguf's warnings under their nodes, and sends them to the editor.

The editor gets all the messages of a run whenever one changes. `web/messages.js` keeps them.
"""

from __future__ import annotations

import logging
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from .. import host
from .editor import for_the_editor
from .messages import MessageStore, NodeMessages, Run

_EVENT = "lazygguf.messages"
# As many runs as ComfyUI's history holds. Those without a warning take no room.
_MOST_RUNS = 10_000

_store = MessageStore()
# By prompt id. The executor's thread only puts in whole lists, so the server's may read them.
warnings_of_runs: dict[str, list[dict[str, str]]] = {}


def server() -> Any:
    """Return ComfyUI's server, or None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _executing_context() -> Any:
    return pkgutil.resolve_name("comfy_execution.utils:get_executing_context")()


class _FollowedRun:
    """The run in progress. ComfyUI's progress registry tells it when a node starts or ends."""

    current: _FollowedRun | None = None

    def __init__(self, registry: Any, run: Run) -> None:
        self.registry, self.run = registry, run
        self.latest: NodeMessages | None = None
        self._sent: dict[str, dict[str, Any]] | None = None
        handler = pkgutil.resolve_name("comfy_execution.progress:ProgressHandler")(__name__)
        attempt = host.NODE_WARNINGS.attempt
        handler.start_handler = lambda node_id, *_, **__: attempt(self._start, node_id)
        handler.finish_handler = lambda *_, **__: attempt(self._finish)
        registry.register_handler(handler)
        for node_id in list(registry.nodes):  # With --cache-none, no IS_CHANGED has come before.
            self.latest = _store.start(self.run, self.shown_id(node_id))

    def shown_id(self, node_id: str) -> str:
        """Return a node's id, or for one that another node has added, that node's."""
        return self.registry.dynprompt.get_display_node_id(node_id)

    def _start(self, node_id: str) -> None:
        if node_id in self.run.prompt:
            self.latest = _store.start(self.run, node_id)
            if self._sent is None or node_id in self._sent:  # Else it has nothing to take back.
                self.publish()

    def _finish(self) -> None:
        if self._sent is None:  # Every node so far was cached.
            self.publish()

    def publish(self, even_if_the_same: bool = False) -> None:
        nodes, prompt_id = _store.holding_in(self.run), self.run.prompt_id
        if nodes == self._sent and not even_if_the_same:
            return
        self._sent = nodes
        warnings = [
            {"node": node_id, "type": node["type"], "message": message}
            for node_id, node in nodes.items()
            for message in node["warnings"]
        ]
        if warnings or prompt_id in warnings_of_runs:
            warnings_of_runs[prompt_id] = warnings
        if len(warnings_of_runs) > _MOST_RUNS:
            del warnings_of_runs[next(iter(warnings_of_runs))]
        # Without a client, ComfyUI would send it to every editor.
        if client := server().client_id:
            server().send_sync(_EVENT, {"prompt_id": prompt_id, "nodes": nodes}, client)


def _followed() -> _FollowedRun | None:
    """Return the run that this thread works for, and follow it from now on."""
    registry = pkgutil.resolve_name("comfy_execution.progress:get_progress_state")()
    prompt = registry.dynprompt.get_original_prompt()
    if server() is None or _executing_context() is None:
        return None
    if _FollowedRun.current is None or _FollowedRun.current.registry is not registry:
        _FollowedRun.current = _FollowedRun(registry, Run(registry.prompt_id, prompt))
    return _FollowedRun.current


def follow() -> None:
    """Follow the run in progress, so that its cached nodes repeat their messages.

    A node's `IS_CHANGED` must call this, since ComfyUI calls nothing else of a cached node.
    """
    host.NODE_WARNINGS.attempt(_followed)


def node_id() -> str | None:
    """Return the id of the node that ComfyUI is asking or running, or None outside a run."""
    return host.NODE_WARNINGS.attempt(lambda: (now := _executing_context()) and now.node_id)


def _own_messages(followed: _FollowedRun) -> NodeMessages | None:
    """Return the messages of the node whose context this code runs in.

    That may be a loader of an earlier run, whose file is checked only as it is read. If that
    is unknown, the node that started last stands in.
    """
    context = _executing_context()
    is_of_this_run = context.prompt_id == followed.run.prompt_id
    shown_id = followed.shown_id(context.node_id) if is_of_this_run else context.node_id
    return _store.started_as(context.prompt_id, shown_id) or followed.latest


def prompt_id() -> str | None:
    return host.NODE_WARNINGS.attempt(lambda: (now := _executing_context()) and now.prompt_id)


def status_setter() -> Callable[[str], None]:
    """Return a function that sets the running node's status, in this run or a later one."""
    own = host.NODE_WARNINGS.attempt(lambda: (run := _followed()) and _own_messages(run))

    def set_status(text: str) -> None:
        if own and (followed := _followed()):
            own.status = text
            followed.publish(even_if_the_same=True)

    return lambda text: host.NODE_WARNINGS.attempt(set_status, text)


class WarningHandler(logging.Handler):
    """Files each warning of lazygguf's under the node that gave it, be that another pack's."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        host.NODE_WARNINGS.attempt(self._file, record)

    def _file(self, record: logging.LogRecord) -> None:
        if (followed := _followed()) is None or (own := _own_messages(followed)) is None:
            return
        warnings = own.warnings
        if vars(record).get("is_said_once"):
            warnings = _store.until_restart(followed.run, own.started_as[1])
        if (text := for_the_editor(record)) not in warnings:
            warnings.append(text)
            followed.publish()
