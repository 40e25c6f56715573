"""The planner's end of its talk with a native thread (kernels/host/weight_mover.cpp)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.runtime import host
from workbench.runtime.group import Group

Copy = tuple[Tensor, Tensor]  # to, from

# The words of `struct Mailbox`.
_FIELDS = (
    *("ranks", "interval", "signals", "survey", "job"),
    *("announced", "notice", "posted", "due", "copies"),
    *("iteration", "windows", "done", "noted", "limit"),
)
_PLACE = {name: place for place, name in enumerate(_FIELDS)}


class Mailbox:
    """For one layer on one device. `mailbox[field]` acquires a word, and setting it releases."""

    def __init__(
        self,
        group: Group,
        signals: Sequence[Tensor],
        survey: Sequence[Copy],
        most_copies: int,
        interval: int,
    ) -> None:
        lengths = [len(_FIELDS), len(signals), 3 * len(survey), 3 * most_copies]
        memory = host.pinned(group, sum(lengths), name="mailbox")
        self.words, addresses, survey_words, self._job = memory.split(lengths)
        addresses.copy_(torch.tensor([signal.data_ptr() for signal in signals]))
        _write(survey_words, survey)
        self["ranks"], self["interval"] = len(signals), interval
        self["signals"], self["survey"] = addresses.data_ptr(), survey_words.data_ptr()
        self["job"] = self._job.data_ptr()

    def __getitem__(self, field: str) -> int:
        return host.load_word(self.words, _PLACE[field])

    def __setitem__(self, field: str, value: int) -> None:
        host.store_word(self.words, _PLACE[field], value)

    def announce(self, notice: int) -> None:
        """Have the thread name a `limit`, `notice` steps on, where it waits for a job."""
        self["notice"] = notice
        self["announced"] = self["posted"] + 1

    def post(self, copies: Sequence[Copy], due: int) -> None:
        """The copies are made before iteration `due`, or at the next chance if that has begun."""
        _write(self._job, copies)
        self["copies"], self["due"] = len(copies), due
        self["posted"] += 1

    def clear(self) -> None:
        """Start again from iteration 0. The thread must not be running."""
        self.words[_PLACE["announced"] :] = 0


def _write(words: Tensor, copies: Sequence[Copy]) -> None:
    flat = [word for to, source in copies for word in (to.data_ptr(), source.data_ptr(), to.nbytes)]
    words.numpy()[: len(flat)] = flat
