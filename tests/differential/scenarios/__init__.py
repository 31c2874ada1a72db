"""What is sent. A scenario states no expectation: Kafka's answers are the expectation."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
