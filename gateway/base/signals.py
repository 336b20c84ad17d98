"""Tells those who are interested that something has happened, without knowing who they are."""

from collections.abc import Callable
from typing import Generic, ParamSpec

P = ParamSpec("P")


class Signal(Generic[P]):
    def __init__(self) -> None:
        self.count = 0  # compare it before and after a wait, to learn whether one was sent meanwhile
        self._listeners: list[Callable[P, object]] = []

    def connect(self, listener: Callable[P, object]) -> None:
        self._listeners.append(listener)

    def disconnect(self, listener: Callable[P, object]) -> None:
        self._listeners = [each for each in self._listeners if each != listener]

    def send(self, *arguments: P.args, **options: P.kwargs) -> None:
        self.count += 1
        for listener in self._listeners:
            listener(*arguments, **options)
