import subprocess
import sys

LOGGING = """
import structlog
from gateway.base.redaction import Redactor
from gateway.telemetry.logs import logging_to_stderr

with logging_to_stderr(Redactor(), debug=False):
    for number in range(3000):  # more than a pipe holds
        structlog.get_logger().info("a line of some length", number=number)
"""


def test_the_last_lines_are_written_before_the_exit():
    done = subprocess.run([sys.executable, "-c", LOGGING], capture_output=True, check=True)
    assert len(done.stderr.splitlines()) == 3000


def test_a_reader_that_has_stalled_does_not_keep_the_process_alive():
    with subprocess.Popen([sys.executable, "-c", LOGGING], stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0
