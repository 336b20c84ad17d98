"""A process that applies guards to large content until its input ends. A frame is a length and a pickle."""

import pickle
import signal
import struct
import sys

LENGTH = struct.Struct("!Q")
MAX_SECONDS = 60  # for one message


def main() -> None:
    while head := sys.stdin.buffer.read(LENGTH.size):
        guard, inspection = pickle.loads(sys.stdin.buffer.read(*LENGTH.unpack(head)))
        signal.alarm(MAX_SECONDS + 5)  # in case the gateway is no longer there to end it
        inspection.apply(guard)
        signal.alarm(0)
        answer = pickle.dumps(inspection)
        sys.stdout.buffer.writelines((LENGTH.pack(len(answer)), answer))
        sys.stdout.buffer.flush()
        del inspection, answer


if __name__ == "__main__":
    main()
