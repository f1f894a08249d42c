"""What each node has said, and which of that holds in a run.

A message belongs to a node's output. So it is kept under the node's signature, which changes
when ComfyUI's own cache key does, and it is repeated for as long as ComfyUI does not run the node.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A prompt in the API's format.
Prompt = dict[str, dict[str, Any]]

_MOST_NODES = 10_000


@dataclass
class NodeMessages:
    """What a node has said since it last started.

    started_as: the prompt id and the node id under which it did.
    status: the text of a node that reports on what its output does later, as the cache's does.
    """

    started_as: tuple[str, str]
    warnings: list[str] = field(default_factory=list)
    status: str = ""


class _Identity(NamedTuple):
    """A node's signature, and the kind, `matmul` and `device` of each GGUF node that feeds it."""

    signature: str
    setup: frozenset[str]


class Run:
    """One prompt, whose nodes' `IS_CHANGED` must have been asked before any is identified."""

    def __init__(self, prompt_id: str, prompt: Prompt) -> None:
        self.prompt_id, self.prompt = prompt_id, prompt
        self._identities: dict[str, _Identity] = {}

    def _is_link(self, value: object) -> bool:
        return isinstance(value, list) and len(value) == 2 and str(value[0]) in self.prompt

    def identify(self, node_id: str) -> _Identity:
        if node_id in self._identities:
            return self._identities[node_id]
        self._identities[node_id] = _Identity("", frozenset())  # Unused nodes may form a loop.
        node = self.prompt[node_id]
        kind, inputs, setup = node["class_type"], dict(node.get("inputs", {})), set()
        if "GGUF" in kind:
            setup.add(f"{kind} {inputs.get('matmul')} {inputs.get('device')}")
        for name, value in list(inputs.items()):
            if self._is_link(value):
                source = self.identify(str(value[0]))
                inputs[name] = [source.signature, value[1]]
                setup |= source.setup
        text = json.dumps(
            [kind, repr(node.get("is_changed")), inputs], sort_keys=True, default=repr
        )
        signature = hashlib.sha256(text.encode()).hexdigest()
        self._identities[node_id] = _Identity(signature, frozenset(setup))
        return self._identities[node_id]


class MessageStore:
    """The messages of the nodes that have run, with those unused for longest first."""

    def __init__(self) -> None:
        self._by_signature: dict[str, NodeMessages] = {}
        self._until_restart: dict[tuple[object, ...], list[str]] = {}

    def _use(self, signature: str) -> NodeMessages | None:
        if found := self._by_signature.pop(signature, None):
            self._by_signature[signature] = found
        return found

    def start(self, run: Run, node_id: str) -> NodeMessages:
        """Take back what a node said when it last ran, because it runs again."""
        signature, started_as = run.identify(node_id).signature, (run.prompt_id, node_id)
        messages = self._by_signature.setdefault(signature, NodeMessages(started_as))
        messages.started_as, messages.warnings, messages.status = started_as, [], ""
        self._use(signature)
        if len(self._by_signature) > _MOST_NODES:
            del self._by_signature[next(iter(self._by_signature))]
        return messages

    def started_as(self, prompt_id: str, node_id: str) -> NodeMessages | None:
        """Return the messages of a node that started in this or an earlier prompt."""
        latest_first = reversed(self._by_signature.values())
        return next((m for m in latest_first if m.started_as == (prompt_id, node_id)), None)

    def until_restart(self, run: Run, node_id: str) -> list[str]:
        """Return the list for a node's warnings about the installation, which are given once.

        They hold with any prompt and file, as long as the same loaders feed the node.
        """
        return self._until_restart.setdefault(self._place(run, node_id), [])

    @staticmethod
    def _place(run: Run, node_id: str) -> tuple[object, ...]:
        return node_id, run.prompt[node_id]["class_type"], run.identify(node_id).setup

    def holding_in(self, run: Run) -> dict[str, dict[str, Any]]:
        """Return the type, the warnings and the status of each node of a run that has any."""
        nodes = {}
        for node_id, node in run.prompt.items():
            said = self._use(run.identify(node_id).signature) or NodeMessages(("", ""))
            warnings = [*said.warnings, *self._until_restart.get(self._place(run, node_id), [])]
            if warnings or said.status:
                kind = node["class_type"]
                nodes[node_id] = {"type": kind, "warnings": warnings, "status": said.status}
        return nodes
