"""What lazygguf has logged."""

import logging


def warnings_in(caplog):
    ours = (record for record in caplog.records if record.name == "lazygguf")
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]
