"""One build of a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from workbench.runtime.errors import InvalidArgument
from workbench.runtime.jit import nvrtc
from workbench.runtime.jit.source import Define, Source

MAX_RANKS = 64
GENERIC_ARGUMENTS = 1024  # the words that a generic build has room for
_GENERIC = {
    "WB_GENERIC": 1,
    "WB_RANKS": MAX_RANKS,
    "WB_WORLD": MAX_RANKS,
    "WB_ARGUMENTS": GENERIC_ARGUMENTS,
}
EMULATED_TARGET = "compute_90"


@dataclass(frozen=True)
class Variant:
    """A kernel with all that is fixed when it is compiled."""

    source: Source
    defines: tuple[tuple[str, Define], ...]
    constants: tuple[tuple[str, int], ...]  # a generic build takes these at run time
    ranks: int
    threads: int
    cluster: int
    shared_bytes: int
    list_words: int = 0  # room for the items of its wb::List parameters

    @staticmethod
    def of(
        source: Source,
        ranks: int,
        threads: int,
        cluster: int,
        defines: Mapping[str, Define],
        constants: Mapping[str, int],
        shared_bytes: int,
        list_words: int,
    ) -> "Variant":
        """`constants` must be just those that the kernel declares."""
        declared = [each.name for each in source.parameters if each.is_constant]
        if wrong := constants.keys() ^ declared:
            problem = "got no value for" if min(wrong) in declared else "has no constant"
            listed = ", ".join(declared) or "none"
            raise InvalidArgument(f"{source.name} {problem} `{min(wrong)}`; it has {listed}.")
        values = ((name, int(value)) for name, value in constants.items())
        fixed = tuple(sorted(defines.items())), tuple(sorted(values))
        return Variant(source, *fixed, ranks, threads, cluster, shared_bytes, list_words)

    @property
    def key(self) -> tuple[object, ...]:
        """The same in every process."""
        shape = self.ranks, self.threads, self.cluster, self.shared_bytes, self.list_words
        return self.source.digest, self.defines, self.constants, shape

    @property
    def declared(self) -> dict[str, Define]:
        """The defines that become constants and type names."""
        return {name: value for name, value in self.defines if not name.startswith("WB_")}

    @property
    def switches(self) -> dict[str, Define]:
        """Defines that specialise the verbs."""
        return {name: value for name, value in self.defines if name.startswith("WB_")}

    @property
    def argument_words(self) -> int:
        return max(len(self.source.parameters) + self.list_words, 1)

    def macros(self, world_size: int, local_ranks: int, timeline: bool) -> dict[str, int]:
        """What kernels/device/ is compiled with, for launches that host `local_ranks` ranks."""
        return {
            "WB_RANKS": self.ranks,
            "WB_WORLD": world_size,
            "WB_LOCAL_RANKS": local_ranks,
            "WB_CLUSTER": self.cluster,
            "WB_ARGUMENTS": self.argument_words,
            **({"WB_TIMELINE": 1} if timeline else {}),
            **{name: value for name, value in self.switches.items() if isinstance(value, int)},
        }

    def ptx(self, world_size: int, *, specialised: bool, timeline: bool = False) -> Path:
        """For the emulator: with assertions, and for launches of one rank.

        A `specialised` build is what a GPU gets. The other serves all rank counts and constants.
        """
        macros = self.macros(world_size, 1, timeline) | {"WB_ASSERTIONS": 1}
        source, constants = self.source, dict(self.constants) if specialised else {}
        macros |= {} if specialised else _GENERIC
        translation = source.translate(macros, self.declared, constants)
        return nvrtc.build(source.name, translation, EMULATED_TARGET, source.compile_error)
