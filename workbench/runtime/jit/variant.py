"""One build of a kernel."""

from dataclasses import dataclass

from workbench.runtime.jit.source import Define, Source

MAX_RANKS = 64
GENERIC_ARGUMENTS = 1024  # the words that a generic build has room for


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
