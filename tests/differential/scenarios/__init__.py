"""The requests to send. A scenario states no expectation, because Kafka's responses are that."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
