"""Runs the command as `python -m lazygguf`, or as `python FOLDER` for a pack under any name."""

import importlib.util
import sys
from pathlib import Path

if not __package__:
    spec = importlib.util.spec_from_file_location("lazygguf", Path(__file__).parent / "__init__.py")
    assert spec
    sys.modules["lazygguf"] = importlib.util.module_from_spec(spec)

raise SystemExit(importlib.import_module(f"{__package__ or 'lazygguf'}.cli").main())
