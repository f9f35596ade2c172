"""The private names of Python that floodmark uses. tests/frontends/test_harmless.py holds them to their purpose."""

import concurrent.futures.thread
import threading


def end_idle_pools() -> None:
    """Does what Python does before it waits for the threads at its end. New pools of threads work afterwards."""
    for end in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        end()
    concurrent.futures.thread._shutdown = False
