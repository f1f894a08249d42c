"""Records the calls of an integer product."""


def recording(product_class, monkeypatch):
    """Each call adds its tokens, rows and width to the list. The checks at first use do too."""
    calls, linear = [], product_class.linear

    def recorded(self, x, packed, bias):
        calls.append((len(x), len(packed), x.shape[1]))
        return linear(self, x, packed, bias)

    monkeypatch.setattr(product_class, "linear", recorded)
    return calls
