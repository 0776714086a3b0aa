"""Fails a test of the transformers host that uses what transformers has deprecated."""

import logging
import warnings

import pytest


class _Refusal(logging.Handler):
    """transformers announces some deprecations only in its log."""

    def emit(self, record):
        message = record.getMessage()
        # Whisper's `generate` causes the second message itself.
        if "deprecated" in message and not message.startswith("Passing `generation_config` together"):
            warnings.warn(message, FutureWarning, stacklevel=1)


@pytest.fixture(autouse=True)
def deprecations_refused(request):
    if not request.path.name.startswith(("test_transformers_", "test_pretrained", "test_cache_released")):
        yield
        return
    logger, refusal = logging.getLogger("transformers"), _Refusal()
    logger.addHandler(refusal)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        yield
    logger.removeHandler(refusal)


@pytest.fixture
def deprecations_allowed(deprecations_refused):
    warnings.simplefilter("ignore", FutureWarning)
