import pytest

from lazygguf.encode import encoder


@pytest.fixture
def batches(monkeypatch):
    """The token ids of each batch that runs."""
    seen, run = [], encoder.hidden_states_of_batch

    def recording(model, all_ids, layer):
        seen.append(all_ids)
        return run(model, all_ids, layer)

    monkeypatch.setattr(encoder, "hidden_states_of_batch", recording)
    return seen
