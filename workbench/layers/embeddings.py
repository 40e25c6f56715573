"""Embedding lookup."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from workbench.layers import options
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument


@options.known_options
@torch.no_grad()
def embedding(
    ids: Tensor,
    table: Tensor,
    *,
    scale: float = 1.0,
    text_mask: Tensor | None = None,
    positions: Tensor | None = None,
    position_table: Tensor | None = None,
    token_types: Tensor | None = None,
    token_type_table: Tensor | None = None,
    features: Sequence[Tensor] = (),
    feature_starts: Sequence[int] | Tensor = (),
) -> Tensor:
    """`table[ids] * scale + position_table[positions] + token_type_table[token_types]`.

    Where `text_mask` is zero the id may be anything, and its word counts as zeros. Then each of
    `features`, [rows, hidden], replaces the rows from its `feature_starts` on.
    """
    ids = tensors.require_shape("ids", ids, "tokens")
    table = tensors.require_shape("table", table, "vocabulary", "hidden")
    if not isinstance(features, Sequence | Tensor):
        raise InvalidArgument(f"features must be a list of tensors, not {features!r}.")
    tokens, hidden = len(ids), table.shape[1]
    starts = options.whole_numbers("feature_starts", feature_starts, len(features))
    for rows, start in zip(features, starts, strict=True):
        if start + len(tensors.require_shape("A feature", rows, "rows", hidden)) > tokens:
            raise InvalidArgument(
                f"{len(rows)} rows from {start} on do not fit in {tokens} tokens."
            )

    def rows_at(name: str, indexes: object, source: object) -> Tensor:
        if indexes is None or source is None:
            raise InvalidArgument(f"Give {name} and their table together.")
        at = tensors.require_shape(name, indexes, tokens)
        rows = tensors.require_shape(f"The table of {name}", source, "rows", hidden)
        tensors.require_choice(f"The dtype of {name}", at.dtype, (torch.int32, torch.int64))
        # On a GPU, looking would make the host wait. torch checks there.
        if at.is_cpu and tokens and not 0 <= at.min() <= at.max() < len(rows):
            raise InvalidArgument(f"{name} must be from 0 to {len(rows) - 1}.")
        return functional.embedding(at.to(rows.device), rows)

    if text_mask is None:
        out = rows_at("ids", ids, table)
    else:
        is_text = tensors.require_shape("text_mask", text_mask, tokens).to(ids.device) != 0
        out = rows_at("ids", ids.where(is_text, 0), table)
        out.masked_fill_(~is_text[:, None].to(out.device), 0)
    if tensors.require_number("scale", scale) != 1:
        tensors.require_implemented("A scaled table's dtype", table.dtype, options.TORCH_FLOATS)
        out *= scale
    for name, indexes, source in (
        ("positions", positions, position_table),
        ("token_types", token_types, token_type_table),
    ):
        if indexes is not None or source is not None:
            out += rows_at(name, indexes, source)
    for rows, start in zip(features, starts, strict=True):
        out[start : start + len(rows)] = rows
    return out
