"""Uses this package's clients inside a pod, which reaches brokers that the test process cannot.

Calls and results travel as pickles over the standard streams of `kubectl exec`.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence


class Remote(contextlib.AbstractContextManager):
    """Stands for `factory(*arguments)`, made at the far end of `prefix`. Errors fail the test."""

    def __init__(self, prefix: Sequence[str], factory: Callable, *arguments):
        command = [*prefix, "python3", "-m", __name__]
        # kubectl's WebSocket does not outlive a minute of silence; its older transport does.
        environment = os.environ | {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": "false"}
        self._pipe = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        try:
            self._call(factory, *arguments)
        except BaseException:
            self.__exit__()
            raise

    def __getattr__(self, method: str) -> Callable:
        return functools.partial(self._call, method)

    def __exit__(self, *_) -> None:
        try:
            self._pipe.communicate(timeout=30)
        finally:
            self._pipe.kill()

    def _call(self, target: Callable | str, *arguments, **keywords):
        pickle.dump((target, arguments, keywords), self._pipe.stdin)
        self._pipe.stdin.flush()
        error, result = pickle.load(self._pipe.stdout)
        if error:
            raise AssertionError(f"in the client's pod: {error}")
        return result


def _serve() -> None:
    subject = None
    with contextlib.ExitStack() as stack:
        while sys.stdin.buffer.peek(1):
            target, arguments, keywords = pickle.load(sys.stdin.buffer)
            error = result = None
            try:
                if isinstance(target, str):
                    result = getattr(subject, target)(*arguments, **keywords)
                else:
                    subject = target(*arguments, **keywords)
                    if isinstance(subject, contextlib.AbstractContextManager):
                        stack.enter_context(subject)
            except Exception:
                error = traceback.format_exc()
            pickle.dump((error, result), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
