"""A detached daemon. Settings come on standard input, which keeps API keys out of `ps`.

Standard output gets one report: null when the model is ready, or the error.
"""

import contextlib
import logging
import os
import sys

import msgspec

from camshaft.errors import CamshaftError, sendable_text
from camshaft.frontend.daemon.control import start_engine_early
from camshaft.frontend.daemon.log import flush_log, log_to_file
from camshaft.frontend.daemon.settings import DaemonSettings
from camshaft.frontend.remote.runtime import RuntimeFiles


def main() -> None:
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=DaemonSettings)
    starter = os.fdopen(os.dup(sys.stdout.fileno()), "wb")

    def report(error: tuple[str, str] | None = None) -> None:
        flush_log()  # the starter shows the log so far
        with contextlib.suppress(OSError, ValueError), starter:  # it has gone, or has been told
            starter.write(msgspec.json.encode(error))

    try:
        settings.is_detached = True
        files = RuntimeFiles(settings.name)
        files.claim()
        log_to_file(files.log)
        start_engine_early(settings)
        from camshaft.frontend.daemon.server import Daemon  # not before its errors would be logged

        Daemon(settings, files).run(on_ready=report)
    except CamshaftError as error:
        logging.error("%s", error)
        report((type(error).__name__, sendable_text(error)))
        sys.exit(1)


if __name__ == "__main__":
    main()
