"""From a config's fields and its type's rule to the values of a `ModelShape`."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from workbench.models.fields import NAMES, Fields, class_defaults
from workbench.models.rules import ACTIVATIONS, RULES, SCORINGS, Rule, known_type
from workbench.runtime.errors import InvalidArgument

_METHODS = ("greedy", "group_limited_greedy", "noaux_tc")
_LAYER_LISTS = ("layers_block_type", "layer_types", "hybrid_override_pattern")


class Reader:
    """A value comes from the type's code, the file, or the type's defaults, in that order.

    Whatever had to be assumed or overruled is in `fields.notes`.
    """

    def __init__(self, config: Mapping[Any, Any], name: str) -> None:
        self.fields = fields = Fields(config, name)
        listed = fields.values.get("architectures")
        classes = [str(each) for each in listed] if isinstance(listed, list) else []
        self._type = known_type(fields.types, classes)
        self._rule = RULES[self._type] if self._type else _guessed_rule(fields)

    def values(self) -> dict[str, Any]:
        fields, name = self.fields, self.fields.name
        if not (hidden := self._size("hidden")):
            raise InvalidArgument(
                f"{name} has no hidden size: none of {', '.join(NAMES['hidden'])}."
            )
        heads = self._size("heads")
        values: dict[str, Any] = {
            "hidden": hidden,
            "layers": self._layers(),
            "head_dim": self._size("head_dim") or (hidden // heads if heads else 0),
        }
        if sizes := self._expert_counts():
            values |= sizes | self._gate() | self._experts()
            self._note_the_rule(values)
        else:
            activation = self._given("activation") or "silu"
            values |= {"intermediate": self._size("ffn_width"), "activation": activation}
        if unknown := fields.not_understood():
            verb = "is" if len(unknown) == 1 else "are"
            fields.note(f"{', '.join(unknown):.500} {verb} not understood, and left out")
        return values

    def _layers(self) -> int:
        lists = (self.fields.values.get(key) for key in _LAYER_LISTS)
        listed = next((len(each) for each in lists if isinstance(each, list | str)), 0)
        return self.fields.get("layers") or listed or self._size("layers")

    def _expert_counts(self) -> dict[str, int]:
        """Nothing for a dense model."""
        fields = self.fields
        stated = fields.key("experts") or fields.key("top_k")
        if not (stated or self._rule.values["always_moe"]):
            return {}
        experts, top_k = self._size("experts"), self._size("top_k")
        is_off = fields.key("experts") and not experts and self._type
        if self._given("is_moe") is False or is_off or experts == 1:
            return {}
        if experts == top_k == 0 and (stated or not self._type):
            return {}
        if not 0 < top_k <= experts:
            raise InvalidArgument(
                f"{fields.name} has {experts} experts ({', '.join(NAMES['experts'])}) and takes "
                f"{top_k} for a token ({', '.join(NAMES['top_k'])})."
            )
        return {"experts": experts, "top_k": top_k}

    def _gate(self) -> dict[str, Any]:
        scoring = self._setting("scoring") or self._rule.values["scoring"]
        if scoring not in SCORINGS and self.fields.get("scoring") == scoring:
            self._note_value("scoring", "the gate refuses it")
        method = self._setting("method") if "groups" in self._rule.reads else "noaux_tc"
        if method not in (*_METHODS, None):
            self._note_value("method", "the gate takes the best scores")
        groups = 1 if method == "greedy" else self._setting("groups") or 1
        sums_to_one = scoring == "softmax" and self._rule.values["softmax_after_top_k"]
        scale = self._setting("scale")
        return {
            "scoring": scoring,
            "groups": groups,
            "top_groups": min(self._setting("top_groups") or groups, groups) if groups > 1 else 1,
            "group_score": "max" if method in _METHODS[:2] else "top2",
            "normalize": bool(self._setting("normalize")) or sums_to_one,
            "scale": 1.0 if scale is None else scale,
            "weights_inputs": bool(self._setting("weights_inputs")),
            "identity_experts": self._setting("identity_experts") or 0,
        }

    def _experts(self) -> dict[str, Any]:
        rule = self._rule
        has_own_width = "expert_width" in rule.reads
        width = (has_own_width and self._size("expert_width")) or self._size("ffn_width")
        if has_own_width and self._type and not self._size("expert_width"):
            self._note_missing("expert_width", width)
        elif self.fields.get("expert_width") not in (None, width):
            self._note_overruled("expert_width", width)
        activation = self._setting("activation") or rule.values["activation"]
        activation = "silu" if activation == "swigluoai" else activation
        if activation not in ACTIVATIONS:
            self._note_value("activation", "the layer refuses it")
        limit, shared_limit = self._setting("swiglu_limit"), self._setting("shared_swiglu_limit")
        if rule.values["swiglu_clamp"] == "activated" and limit:  # each has its own, and 0 is none
            shared_limit = shared_limit or math.inf
        return {
            "intermediate": width,
            "shared_intermediate": self._shared_width(width),
            "activation": activation,
            "gated": rule.values["gated"],
            "swiglu_limit": limit or None,
            "shared_swiglu_limit": shared_limit or None,
            "swiglu_slope": self._setting("swiglu_slope") or rule.values["swiglu_slope"],
            "swiglu_clamp": rule.values["swiglu_clamp"],
            "latent": self._setting("latent") or 0,
        }

    def _shared_width(self, expert_width: int) -> int:
        """Of all shared experts together."""
        reads, stated = self._rule.reads, self.fields.get("shared_width")
        if "shared_width" not in reads:
            total: int = (self._setting("shared_experts") or 0) * expert_width
            if stated not in (None, total, total and expert_width):
                self._note_overruled("shared_width", total)
        elif "shared_experts" in reads:
            total = (self._setting("shared_experts") or 0) * (self._setting("shared_width") or 0)
        else:
            total = self._setting("shared_width") or 0
            if (count := self.fields.get("shared_experts")) not in (None, int(total > 0)):
                key = self.fields.key("shared_experts")
                self.fields.note(
                    f"{key}={count} is left out, and {total} is the whole shared width"
                )
        if total and (mix := self._setting("shared_mix")) != "sum":
            self.fields.note(f"{NAMES['shared_mix'][0]} is {mix!r}, but the layer adds them")
        return total

    def _setting(self, setting: str) -> Any:
        """None where the file says null, which turns the setting off."""
        fields, usual = self.fields, self._rule.values.get(setting)
        if setting not in self._rule.reads:
            stated = fields.get(setting)
            is_alias = (stated, usual) == ("swigluoai", "silu")
            if stated is not None and (stated or None) != (usual or None) and not is_alias:
                self._note_overruled(setting, usual)
            return usual
        if fields.key(setting):
            return fields.get(setting)
        if self._defaults.key(setting):
            return self._defaults.get(setting)
        if self._type and not self._defaults.values and setting not in self._rule.optional:
            self._note_missing(setting, usual)
        return usual

    def _given(self, setting: str) -> Any:
        return (self.fields if self.fields.key(setting) else self._defaults).get(setting)

    def _size(self, setting: str) -> int:
        return self._given(setting) or 0

    @cached_property
    def _defaults(self) -> Fields:
        types = [*self.fields.types, self._type] if self._type else self.fields.types[:1]
        found = (class_defaults(name) or {} for name in types)
        sized = (own for own in found if Fields(own, "").key("hidden"))  # not a wrapper's
        return Fields(next(sized, {}), self.fields.name)

    def _note_the_rule(self, values: Mapping[str, Any]) -> None:
        fields = self.fields
        if self._rule.beyond:
            fields.note(f"model_type {self._type} {self._rule.beyond}, and the layer does not")
        if self._type:
            return
        assumed = [name for name in ("scoring", "normalize") if self._given(name) is None]
        assumed += ["swiglu_clamp"] if values["swiglu_limit"] else []
        assumed += [] if values["gated"] else ["gated"]
        assumed += ["weights_inputs"] if values["weights_inputs"] else []
        if assumed:
            cause = f"model_type {fields.types[0]:.80} is not known" if fields.types else None
            listed = ", ".join(f"{name}={values[name]!r}" for name in assumed)
            fields.note(f"{cause or 'there is no model_type'}, so this is assumed: {listed}")

    def _note_value(self, setting: str, effect: str) -> None:
        key = self.fields.key(setting) or setting
        self.fields.note(f"{key}={self._given(setting)!r:.80} is not understood, and {effect}")

    def _note_overruled(self, setting: str, used: object) -> None:
        self.fields.note(
            f"{self.fields.key(setting)}={self.fields.get(setting)!r:.80} is left out, since the "
            f"code of {self._type} in transformers ignores it and uses {used!r}"
        )

    def _note_missing(self, setting: str, used: object) -> None:
        self.fields.note(
            f"{NAMES[setting][0]} is missing, and no installed transformers gives its default for "
            f"{self._type}, so {used!r} is assumed"
        )


def _guessed_rule(fields: Fields) -> Rule:
    """For a type without a rule: every field counts, and the likeliest family fills the gaps."""
    has, method = fields.values.__contains__, fields.get("method")
    rule = Rule()
    if has("interleave_moe_layer_step"):
        rule = RULES["llama4"]
    elif method not in _METHODS[:2] and has("n_routed_experts") and has("routed_scaling_factor"):
        rule = rule.fixing(scoring="sigmoid")
    if fields.get("activation") == "relu2":
        rule = rule.fixing(gated=False)
    like_gpt_oss = has("swiglu_alpha") or fields.get("activation") == "swigluoai"
    if fields.get("swiglu_limit") and not like_gpt_oss:
        rule = rule.fixing(swiglu_clamp="inputs")
    unread = "shared_experts" if fields.get("shared_width") is not None else "shared_width"
    return rule.reading(*NAMES.keys() - {unread})
